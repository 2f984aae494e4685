import numpy as np
import pytest
import torch

from asyncrl import vtrace
from asyncrl.algorithms.returns import common_error
from tests.batches import batch_of


def literal_vtrace(rewards, discounts, values, ratios, gae_lambda):
    """Equation 1 of the IMPALA paper, for one segment. `values` has one more row than the rest."""
    clipped = np.minimum(ratios, 1)
    targets = values.copy()
    for s in range(len(rewards)):
        for t in range(s, len(rewards)):
            error = clipped[t] * (rewards[t] + discounts[t] * values[t + 1] - values[t])
            targets[s] += np.prod(discounts[s:t] * gae_lambda * clipped[s:t]) * error
    following = gae_lambda * targets[1:] + (1 - gae_lambda) * values[1:]
    return rewards + discounts * following - values[:-1], targets[:-1]


@pytest.mark.parametrize("seed", range(25))
def test_advantages_match_the_literal_formula(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 40, size=rng.integers(1, 6))
    gae_lambda, staleness = rng.choice([0, 0.875, 1]), rng.choice([0, 0.5])
    segments = [
        (
            rng.normal(size=n),
            0.75 * (rng.random(n) > 0.1),
            rng.normal(size=n + 1),
            np.exp(staleness * rng.normal(size=n)),
        )
        for n in lengths
    ]
    rewards, discounts, values, ratios = zip(*segments, strict=True)

    def joined(parts):
        return torch.tensor(np.concatenate(parts))

    batch = batch_of(
        reward=joined(rewards),
        terminated=joined(discounts) == 0,
        last=lengths.cumsum() - 1,
        longest=int(lengths.max()),
    )
    own, following = joined([v[:-1] for v in values]), joined([v[-1:] for v in values])
    advantages, targets = vtrace(batch, own, following, joined(ratios), 0.75, float(gae_lambda))
    expected = [literal_vtrace(*segment, gae_lambda) for segment in segments]
    torch.testing.assert_close(advantages, joined([pair[0] for pair in expected]))
    torch.testing.assert_close(targets, joined([pair[1] for pair in expected]))


@pytest.mark.parametrize("seed", range(10))
def test_the_common_error_leaves_three_standard_errors(seed):
    rng = np.random.default_rng(seed)
    rewards, ratios = rng.normal((-1) ** seed, 0.1, (20, 9)), np.exp(rng.normal(size=(20, 9)))
    terminated, values = rng.random((20, 9)) < seed / 20, rng.normal(0, 0.3, (20, 10))
    batch = batch_of(
        reward=rewards.ravel(), terminated=terminated.ravel(), last=np.arange(8, 180, 9)
    )
    columns = map(torch.tensor, (values[:, :-1].ravel(), values[:, -1], ratios.ravel()))
    shift = common_error(batch, *columns, 0.875).item()
    before, after = (
        np.minimum(ratios, 1) * (rewards + 0.875 * ~terminated * each[:, 1:] - each[:, :-1])
        for each in (values, values + shift)
    )
    assert after.sum() == pytest.approx((-1) ** seed * 3 * np.linalg.norm(before))


STEPS = np.arange(300)
ENDS = STEPS % 30 == 29


@pytest.mark.parametrize(
    ("reward", "terminated", "gamma"),
    [
        pytest.param(np.where(ENDS, 0, -0.1), ENDS, 0.99, id="a goal"),
        pytest.param(np.where(STEPS % 7, -1e6, 5), STEPS % 7 == 0, 0.99, id="goals in segments"),
        pytest.param(np.where(ENDS, -2, -1.0), STEPS < 0, 0.99, id="a penalty at the time limit"),
        pytest.param(np.where(STEPS % 100, 0, -1.0), STEPS < 0, 0.99, id="rare rewards"),
        pytest.param(-1 - STEPS % 2 / 10, STEPS < 0, 1, id="no discount and no end"),
    ],
)
def test_there_is_no_common_error_with(reward, terminated, gamma):
    batch = batch_of(reward=reward, terminated=terminated, last=STEPS[ENDS])
    assert common_error(batch, torch.zeros(300), torch.zeros(10), torch.ones(300), gamma) == 0
