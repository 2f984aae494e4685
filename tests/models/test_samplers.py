import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from asyncrl import PolicyError, Sampler, SettingsError
from asyncrl.envs.actions import Actions
from asyncrl.models.samplers import Dice, GreedyDice, SquashedDice

ROWS = 50_000


def roll(space, parameters, sampler, allowed=None, explore=None, kind=Dice, steering=None):
    dice, rows = kind(Actions(space), sampler, seed=0), np.tile(np.float32(parameters), (ROWS, 1))
    dice.steer(*steering or ({}, None))
    masks = None if allowed is None else np.tile(np.array(allowed, bool), (ROWS, 1))
    return dice.decide(rows, masks, explore)[:2]


@pytest.mark.parametrize(
    ("sampler", "allowed", "expected"),
    [
        (Sampler(), None, [0.1, 0.2, 0.6, 0.1]),
        (Sampler(), [1, 1, 0, 1], [0.25, 0.5, 0, 0.25]),
        (Sampler(argmax=True), None, [0, 0, 1, 0]),
        (Sampler(argmax=True, epsilon=0.2), None, [0.05, 0.05, 0.85, 0.05]),
        (Sampler(argmax=True, epsilon=0.3), [1, 1, 0, 1], [0.1, 0.8, 0, 0.1]),
        (Sampler(epsilon=0.4), None, [0.16, 0.22, 0.46, 0.16]),
    ],
)
def test_choices_follow_the_probabilities_that_are_reported(sampler, allowed, expected):
    samples, log_probs = roll(Discrete(4), np.log([0.1, 0.2, 0.6, 0.1]), sampler, allowed)
    np.testing.assert_allclose(np.bincount(samples, minlength=4) / ROWS, expected, atol=0.01)
    np.testing.assert_allclose(np.exp(log_probs), np.take(expected, samples), atol=1e-6)


def test_a_deterministic_request_ignores_the_sampler():
    samples, _ = roll(Discrete(3), [0, 1, 0], Sampler(epsilon=1), explore=np.zeros((ROWS, 1)))
    assert set(samples) == {1}


@pytest.mark.parametrize("noise", [0, 0.1, 1])
def test_noise_scales_the_gaussian(noise):
    samples, log_probs = roll(Box(-9, 9, (1,)), [2, np.log(3)], Sampler(noise=noise))
    assert (samples.mean(), samples.std()) == pytest.approx((2, 3 * noise), abs=0.05)
    if noise:
        assert -log_probs.mean() == pytest.approx(np.log(3 * noise * 4.1327), abs=0.02)


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(argmax=True, epsilon=0.5)])
def test_a_choice_with_nothing_allowed_takes_its_first_value_for_certain(sampler):
    samples, log_probs = roll(MultiDiscrete([3, 3]), [0, 5, 0] * 2, sampler, [0, 0, 0, 0, 0, 1])
    assert (samples == [0, 2]).all()
    np.testing.assert_allclose(log_probs, 0, atol=1e-6)


@pytest.mark.parametrize("field", [{"epsilon": 2}, {"noise": -1}, {"argmax": "yes"}])
def test_an_impossible_sampler_is_refused(field):
    with pytest.raises(SettingsError, match=next(iter(field))):
        Sampler(**field)


def greedily(sampler=Sampler(), spread=0, streams=None, values=(-3, -1e4, 7, 5), **options):
    steering = {"epsilon": 0.4, "epsilon_spread": spread}, streams
    return roll(Discrete(4), values, sampler, kind=GreedyDice, steering=steering, **options)


@pytest.mark.parametrize(
    ("sampler", "allowed", "expected"),
    [
        (Sampler(), None, [0.1, 0.1, 0.7, 0.1]),
        (Sampler(), [0, 1, 0, 1], [0, 0.2, 0, 0.8]),
        (Sampler(argmax=True), None, [0, 0, 1, 0]),
        (Sampler(epsilon=1), [1, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, 0]),
    ],
)
def test_values_are_chosen_from_by_their_epsilon_or_the_samplers(sampler, allowed, expected):
    samples, log_probs = greedily(sampler, allowed=allowed)
    np.testing.assert_allclose(np.bincount(samples, minlength=4) / ROWS, expected, atol=0.01)
    np.testing.assert_allclose(np.exp(log_probs), np.take(expected, samples), atol=1e-6)


def test_deterministic_values_never_wander_and_a_nan_is_an_error():
    assert set(greedily(explore=np.zeros((ROWS, 1)))[0]) == {2}
    with pytest.raises(PolicyError, match="not finite"):
        greedily(values=(0, np.nan, 0, 0))


def test_a_spread_gives_each_env_an_epsilon_of_its_own_over_the_whole_range():
    streams = np.arange(ROWS) % 50
    samples, log_probs = greedily(spread=7, streams=streams, explore=np.zeros((ROWS, 1)))
    epsilons = (1 - np.exp(log_probs[:50])) * 4 / 3
    powers = np.sort(np.log(epsilons) / np.log(0.4))
    np.testing.assert_allclose(powers, np.linspace(1, 8, 50), atol=0.3)
    streams = np.arange(ROWS)
    samples, _ = greedily(spread=7, streams=streams)
    _, log_probs = greedily(spread=7, streams=streams, explore=np.zeros((ROWS, 1)))
    tenths = log_probs.argsort().reshape(10, -1)
    expected = 1 - np.exp(log_probs[tenths]).mean(1)
    np.testing.assert_allclose((samples[tenths] != 2).mean(1), expected, atol=0.025)


def test_an_envs_random_choice_lasts_and_stays_allowed():
    dice, rng = GreedyDice(Actions(Discrete(4)), Sampler(), seed=0), np.random.default_rng(0)
    streams, chosen = np.arange(100), []
    for _ in range(200):
        rng.shuffle(streams)
        dice.steer({"epsilon": 1, "epsilon_spread": 0}, streams)
        allowed = np.tile(np.arange(4) != 1, (100, 1))
        chosen.append(dice.decide(np.zeros((100, 4)), allowed, None)[0][streams.argsort()])
    np.testing.assert_allclose(
        np.bincount(np.ravel(chosen)) / 20_000, np.r_[1, 0, 1, 1] / 3, atol=0.03
    )
    assert (np.diff(chosen, axis=0) == 0).mean() == pytest.approx(2 / 3 + 1 / 9, abs=0.02)


def test_squashed_samples_have_the_density_that_is_reported():
    samples, log_probs = roll(Box(-9, 9, (1,)), [0.5, -0.3], Sampler(), kind=SquashedDice)
    normal = torch.distributions.Normal(0.5, np.exp(-0.3))
    squashed = torch.distributions.TransformedDistribution(
        normal, torch.distributions.TanhTransform()
    )
    np.testing.assert_allclose(log_probs, squashed.log_prob(torch.tensor(samples[:, 0])), atol=0.01)
    assert np.median(samples) == pytest.approx(np.tanh(0.5), abs=0.01)
