import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from asyncrl import Model, ObservationError
from asyncrl.models.network import Critic, Moments
from asyncrl.models.optimizer import Adam
from asyncrl.models.samplers import sampler_for

HUGE = np.finfo(np.float32).max
OBSERVATION_SPACES = [
    Box(-5, 5, (3,)),
    Box(0, 255, (2, 3), np.uint8),
    Box(-1, 1, (), np.float64),
    Discrete(5, start=-2),
]
ACTION_SPACES = [
    Discrete(3, start=4),
    Box(-2, 2, (2,)),
    Box(0.1, 0.3, (2, 2), np.float64),
    Box(-3, 7, (), np.int16),
    Box(np.float32([0, -np.inf, -HUGE, 5]), np.float32([np.inf, 3, HUGE, 5])),
]


@pytest.mark.parametrize("action_space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("observation_space", OBSERVATION_SPACES, ids=str)
@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_actors_and_the_learner_agree_on_log_probabilities(
    make_checkpoint, observation_space, action_space, activation
):
    model = Model(hidden=(16, 8), activation=activation)
    network, checkpoint = make_checkpoint(observation_space, action_space, model)
    observations = np.stack([observation_space.sample() for _ in range(40)])
    parameters, _ = checkpoint.policy.forward(observations, None)
    sampler = sampler_for(action_space, seed=0)
    samples, log_probs = sampler.sample(parameters, 1.0)

    features = network.policy.features(torch.tensor(observations))
    scored, entropy = network.policy.score(features, torch.tensor(samples), entropy=True)
    if isinstance(action_space, Discrete):
        reference = torch.distributions.Categorical(logits=torch.tensor(parameters))
    else:
        mean, log_std = torch.tensor(parameters).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.exp())
        reference = torch.distributions.Independent(normal, 1)
    expected = reference.log_prob(torch.tensor(samples))
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    np.testing.assert_allclose(scored.detach(), expected, atol=1e-4)
    assert entropy.item() == pytest.approx(reference.entropy().mean().item(), abs=1e-4)


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("scale", [1, 30])
def test_actions_belong_to_their_space(space, scale):
    rng, sampler = np.random.default_rng(0), sampler_for(space, seed=0)
    parameters = rng.uniform(-scale, scale, (200, sampler.size)).astype(np.float32)
    for action in sampler.to_actions(sampler.sample(parameters, 1.0)[0]):
        assert action.dtype == space.dtype
        assert space.contains(np.asarray(action))


def test_samples_follow_their_probabilities():
    probabilities = [0.1, 0.0001, 0.6, 0.2999]
    logits = np.tile(np.log(probabilities), (50_000, 1))
    samples, _ = sampler_for(Discrete(4), seed=0).sample(logits, 1.0)
    np.testing.assert_allclose(np.bincount(samples) / 50_000, probabilities, atol=0.01)


@pytest.mark.parametrize(
    ("space", "observation", "cause"),
    [
        (Box(-1, 1, (3,)), [0, 0], "shape"),
        (Box(-1, 1, (3,)), 0.5, "shape"),
        (Box(-1, 1, (3,)), np.zeros((0, 3)), "non-empty"),
        (Box(-1, 1, (3,)), [0, np.nan, 0], "not finite"),
        (Box(-1, 1, (3,)), [0, 1e300, 0], "not finite"),
        (Box(-1, 1, (3,)), ["0", "0", "0"], "numbers"),
        (Box(-1, 1, (3,)), [0, [0], 0], "not an array"),
        (Box(0, 255, (1,), np.uint8), [0.5], "dtype"),
        (Box(0, 255, (1,), np.uint8), [256], "dtype"),
        (Discrete(3), -1, "outside"),
    ],
)
def test_a_bad_observation_is_refused_with_its_cause(make_checkpoint, space, observation, cause):
    with pytest.raises(ObservationError, match=cause):
        make_checkpoint(space, Discrete(2))[1].policy.act(observation)


def test_moments_match_those_of_all_rows_at_once():
    rows = 1e6 + torch.randn(1000, 3, dtype=torch.float64, generator=torch.manual_seed(0))
    moments = Moments(3)
    for part in rows.split([2, 500, 1, 497]):
        moments.update(part)
    torch.testing.assert_close(moments.mean, rows.mean(0), rtol=1e-12, atol=0)
    torch.testing.assert_close(moments.variance, rows.var(0, correction=0))


def test_adapting_the_critic_leaves_its_values_alone():
    torch.manual_seed(0)
    critic, features = Critic(Box(-1, 1, (3,)), Model()), torch.randn(20, 3)
    critic.mlp.weights[-1].data.normal_()
    before = critic.values(features)
    normalised = critic.adapt(100 + 7 * torch.randn(500))
    torch.testing.assert_close(critic.values(features), before, atol=1e-3, rtol=0)
    assert (normalised.mean().item(), normalised.std().item()) == pytest.approx((0, 1), abs=0.01)


def test_the_flat_optimiser_matches_torchs_adam_with_clipping():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    theirs, x, rates = copy.deepcopy(ours), torch.randn(16, 4), (0.05, 0.01)
    flat = Adam(*ours)
    groups = [{"params": m.parameters(), "lr": lr} for m, lr in zip(theirs, rates, strict=True)]
    reference = torch.optim.Adam(groups, eps=1e-5)
    for _ in range(20):
        flat.step(ours(x).square().mean(), rates, max_grad_norm=0.3)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
