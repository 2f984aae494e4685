import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from gymnasium.vector.utils import batch_space

from asyncrl import Model, ObservationError, Sampler
from asyncrl.envs.actions import Actions
from asyncrl.envs.spaces import Spaces
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.moments import Moments
from asyncrl.models.optimizer import Adam
from asyncrl.models.samplers import Dice
from tests.batches import batch_of, pack
from tests.toys import has_own_form

HUGE = np.finfo(np.float32).max
OBSERVATION_SPACES = [
    Box(-5, 5, (3,)),
    Box(0, 255, (2, 3), np.uint8),
    Box(-1, 1, (), np.float64),
    Discrete(5, start=-2),
    Dict(a=MultiDiscrete([2, 3], start=[1, -1]), b=Tuple([MultiBinary(3), Box(0, 1, (2,))])),
    Box(0, 255, (9, 6, 2), np.uint8),
    Sequence(Dict(x=Box(0, 1, (2,)), kind=Discrete(3, start=1))),
]
ACTION_SPACES = [
    Discrete(3, start=4),
    Box(-2, 2, (2,)),
    Box(0.1, 0.3, (2, 2), np.float64),
    Box(-3, 7, (), np.int16),
    Box(np.float32([0, -np.inf, -HUGE, 5]), np.float32([np.inf, 3, HUGE, 5])),
    MultiDiscrete([[2, 2], [5, 2]], start=[[0, 1], [-2, 3]], dtype=np.int8),
    Dict(aim=Box(-1, 1, (2,)), keys=Tuple([MultiBinary((1, 2)), Discrete(3)])),
]


def reference(actions, parameters, samples):
    """Log-probabilities and entropies, by torch.distributions."""
    parameters, samples = torch.tensor(parameters), torch.tensor(samples).reshape(len(samples), -1)
    sizes = [choices.size for choices in actions.choices for _ in range(choices.width)]
    *logits, mean, log_std = parameters.split([*sizes, actions.reals, actions.reals], 1)
    normal = torch.distributions.Normal(mean, log_std.exp())
    log_probs = normal.log_prob(samples[:, len(sizes) :]).sum(1)
    entropies = normal.entropy().sum(1)
    for column, own in enumerate(logits):
        choice = torch.distributions.Categorical(logits=own)
        log_probs, entropies = (
            log_probs + choice.log_prob(samples[:, column]),
            entropies + choice.entropy(),
        )
    return log_probs, entropies


@pytest.mark.parametrize("action_space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("observation_space", OBSERVATION_SPACES, ids=str)
@pytest.mark.parametrize("options", [{}, {"activation": "relu", "critic": "shared"}], ids=str)
def test_actors_and_the_learner_agree_on_log_probabilities(
    make_checkpoint, observation_space, action_space, options
):
    model = Model(hidden=(16, 8), **options)
    network, checkpoint = make_checkpoint(observation_space, action_space, model)
    layout = network.policy.layout
    rows = pack(layout, [observation_space.sample() for _ in range(40)])
    parameters, _ = checkpoint.policy.forward(layout.split(rows))
    samples, log_probs = Dice(layout.actions, Sampler(), seed=0).roll(parameters, None)

    scores = network.score(batch_of(observation=rows, action=samples))
    expected, entropies = reference(layout.actions, parameters, samples)
    np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    np.testing.assert_allclose(scores.log_prob.detach(), expected, atol=1e-3)
    assert scores.entropy.item() == pytest.approx(entropies.mean().item(), abs=1e-3)


@pytest.mark.parametrize("space", ACTION_SPACES, ids=str)
@pytest.mark.parametrize("scale", [1, 30])
def test_actions_belong_to_their_space(space, scale):
    rng, actions = np.random.default_rng(0), Actions(space)
    dice = Dice(actions, Sampler(), seed=0)
    parameters = rng.uniform(-scale, scale, (200, actions.parameters)).astype(np.float32)
    chosen = actions.from_samples(dice.roll(parameters, None)[0])
    for action in chosen:
        assert has_own_form(space, action)
    assert batch_space(space, 200).contains(actions.batched(chosen))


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
        (MultiDiscrete([2, 3]), [2, 2], "outside"),
        (MultiBinary(2), [0, 2], "outside"),
        (Dict(a=Discrete(2), b=Discrete(2)), {"a": 0}, r"observation\['b'\] is missing"),
        (Dict(a=Discrete(2), b=Discrete(2)), {"a": [0, 1], "b": 1}, r"\['b'\] has shape"),
        (Tuple([Discrete(2), Discrete(2)]), 1, r"observation\[0\] is missing"),
        (Sequence(Discrete(2)), (0,) * 33, "33 items.*max_items"),
        (Sequence(Discrete(2)), 1, "not a sequence"),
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
    spaces = Spaces(Box(-1, 1, (3,)), Discrete(2))
    network = ActorCritic(spaces, Model(), torch.device("cpu"))
    network.critic.mlp.layers[-1].data.normal_()
    batch, returns = batch_of(next_observation=torch.randn(20, 3)), 100 + 7 * torch.randn(500)
    before = network.last_values(batch)
    network.critic.adapt(returns)
    normalised = network.critic.normalize(returns)
    torch.testing.assert_close(network.last_values(batch), before, atol=1e-3, rtol=0)
    assert (normalised.mean().item(), normalised.std().item()) == pytest.approx((0, 1), abs=0.01)


def test_the_flat_optimiser_matches_torchs_adam_with_clipping():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    theirs, x, rates = copy.deepcopy(ours), torch.randn(16, 4), (0.05, 0.01)
    flat = Adam(*(layer.parameters() for layer in ours))
    groups = [{"params": m.parameters(), "lr": lr} for m, lr in zip(theirs, rates, strict=True)]
    reference = torch.optim.Adam(groups, eps=1e-5)
    for _ in range(20):
        flat.step(ours(x).square().mean(), rates, max_grad_norm=0.3)
        reference.zero_grad()
        theirs(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [7, 8, 30, 200])
def test_a_wide_network_answers_a_batch_as_it_does_each_row(make_checkpoint, rows):
    policy = make_checkpoint(Box(-1, 1, (3,)), Discrete(3), Model(hidden=(256, 256)))[1].policy
    observations = np.random.default_rng(0).normal(size=(rows, 3))
    alone = [policy.forward({"observation": row[None]})[0][0] for row in observations]
    np.testing.assert_allclose(policy.forward({"observation": observations})[0], alone, atol=1e-4)
