"""DQN's and SAC's updates, against literal ones and on tasks with known answers."""

import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import asyncrl
from asyncrl import DQN, SAC, LearnerError, Model, ReplayBatch, Schedule, SettingsError
from asyncrl.envs.spaces import Spaces
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.replayer import Replayer
from asyncrl.models.checkpoint import acting_weights
from asyncrl.models.config import as_model
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import DICE, Sampler
from asyncrl.wire.segments import Segments
from tests.batches import pack
from tests.flashcards import CASES, Flashcards

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
VECTOR, REALS = Box(-1, 1, (3,)), Box(-2, 4, (2,))


class Pupil:
    """A learner, with the actors' part played by hand."""

    def __init__(self, algorithm, spaces, model=Model(hidden=(32, 32)), device="cpu"):
        self.spaces, self.model = spaces, replace(model, head=algorithm.head)
        config = LearnerConfig(spaces, algorithm, self.model, device, 0, 1, "", b"")
        self.trainee, self.layout = Replayer(config), self.model.layout(spaces)
        self.dice = DICE[algorithm.head](self.layout.actions, Sampler(), 0)

    @property
    def policy(self):
        return Policy(self.spaces, self.model, acting_weights(self.trainee.tensors))

    def act(self, rows):
        policy, fields = self.policy, self.layout.split(rows)
        self.dice.steer(policy.weights, None)
        samples, _, actions = self.dice.decide(
            policy.forward(fields)[0], fields.get("action_mask"), None
        )
        return samples, actions

    def learn(self, rows, samples, rewards, reached=None):
        """Episodes of one step, which terminate, or if they reach something, are truncated."""
        count, ends = len(rows), np.full(len(rows), reached is None)
        ones = np.ones(count, int)
        self.trainee.update(
            Segments(
                *(rows, samples, ones, ones, np.asarray(rewards, float), ends),
                *(np.arange(count), ones, ones, ~ends, rows if reached is None else reached),
            ),
            count,
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", [DQN, SAC])
def test_each_observation_space_is_learned(kind, case, device):
    observation_space, _, model = CASES[case]
    options = {"batch_size": 16, "replay_ratio": 0.5, "warmup_steps": 32, "learning_rate": 2e-3}
    algorithm, action_space = DQN(**options), Discrete(4, start=2)
    if kind is SAC:
        algorithm = SAC(**options, critic_learning_rate=2e-3, initial_temperature=0.01)
        action_space = Dict(turn=Box(-2, 4, (1,)))
    env = Flashcards(observation_space, action_space)
    model = replace(as_model(model), hidden=(32, 32))
    pupil = Pupil(algorithm, Spaces(observation_space, action_space), model, device)

    def score():
        return np.mean([env.mark(pupil.policy.act(front)[0], back) for front, back in env.cards])

    assert score() < 0.8
    fronts, backs = zip(*env.cards * 16, strict=True)
    rows = pack(pupil.layout, fronts)
    for _ in range(30):
        samples, actions = pupil.act(rows)
        pupil.learn(rows, samples, list(map(env.mark, actions, backs)))
        if score() > 0.9:
            return
    pytest.fail(f"it scores {score()}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prioritized", [False, True])
def test_dqn_finds_the_true_values_under_masks_and_noise(prioritized, device):
    """State 0 leads to 1, where the best action is masked; a rare prize tests prioritised bias."""
    algorithm = DQN(
        gamma=0.5,
        warmup_steps=1,
        replay_ratio=0.1,
        target_interval=20,
        batch_size=256,
        dueling=False,
        learning_rate=Schedule({0: 0.05, 6000: 0}),
        prioritized=prioritized,
        importance_exponent=1,
    )
    pupil = Pupil(
        algorithm, Spaces(Discrete(2), Discrete(3), masked=True), Model(hidden=()), device
    )
    actions = np.arange(300) % 3
    start, end = (pack(pupil.layout, [s] * 300, [[1, 1, 1]] * 300) for s in (0, 1))
    masked = pack(pupil.layout, [1] * 300, [[1, 1, 0]] * 300)
    prizes = np.where(actions == 1, 5 * (np.arange(300) % 30 == 1), actions)
    for _ in range(10):
        pupil.learn(end, actions, prizes)
        pupil.learn(start, actions, np.zeros(300), reached=masked)
    values, _ = pupil.policy.forward({"observation": np.array([0, 1])})
    np.testing.assert_allclose(values, [[0.25] * 3, [0, 0.5, 2]], atol=0.08)


def literal(layers, x):
    for depth, layer in enumerate(layers):
        x = (x.relu() if depth else x) @ layer[:, :-1].t() + layer[:, -1]
    return x


def scrambled(algorithm, action_space, actions):
    """A network whose target differs from it, a copy of that, and a weighted batch."""
    torch.manual_seed(0)
    model = Model(hidden=(8, 8), head=algorithm.head)
    network = algorithm.build(Spaces(VECTOR, action_space), model, torch.device("cpu"))
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3)
    batch = ReplayBatch(
        observation={"observation": torch.randn(16, 3)},
        action=actions,
        reward=torch.randn(16),
        discount=0.9 * (torch.rand(16) < 0.7),
        next_observation={"observation": torch.randn(16, 3)},
        trained_steps=0,
        updates=1,
        weight=torch.rand(16),
        error=torch.zeros(16),
    )
    return network, copy.deepcopy(network), batch


def gradient(*losses_and_modules):
    parts = []
    for loss, parameters in losses_and_modules:
        parts += torch.autograd.grad(loss, list(parameters), retain_graph=True)
    return torch.cat([part.ravel() for part in parts])


@pytest.mark.parametrize("double", [False, True])
def test_dqns_gradient_is_the_literal_one(double):
    algorithm = DQN(double=double, max_grad_norm=1e9)
    network, before, batch = scrambled(algorithm, Discrete(4), torch.arange(16) % 4)
    algorithm.update(network, batch)

    def q(net, x):
        advantages = literal(net.policy.actor.layers, x)
        return literal(net.state_value.layers, x) + advantages - advantages.mean()

    errors = []
    for i in range(16):
        seen, reached = (
            batch.observation["observation"][i],
            batch.next_observation["observation"][i],
        )
        best = q(before if double else before.target, reached).argmax()
        target = batch.reward[i] + batch.discount[i] * q(before.target, reached)[best]
        errors.append(q(before, seen)[batch.action[i]] - target)
    loss = (batch.weight * torch.stack(errors) ** 2).mean()
    trained = (p for p in before.parameters() if p.requires_grad)
    torch.testing.assert_close(network.optimizer._gradient, gradient((loss, trained)))
    torch.testing.assert_close(batch.error, torch.stack(errors).detach().abs())


@pytest.mark.parametrize("threads", [1, 2])
def test_sacs_gradients_and_target_are_the_literal_ones(threads):
    algorithm = SAC(tau=0.25)
    network, before, batch = scrambled(algorithm, REALS, torch.linspace(-1, 1, 32).view(16, 2))
    assert network.use_threads(threads) == 1
    torch.manual_seed(1)
    algorithm.update(network, batch)
    torch.manual_seed(1)

    def draw(x):
        mean, log_std = literal(before.policy.actor.layers, x).chunk(2, 1)
        tanh = TanhTransform(cache_size=1)
        action = tanh(mean + log_std.exp() * torch.randn(2, 16).t())
        squashed = TransformedDistribution(Normal(mean, log_std.exp()), tanh)
        return action, squashed.log_prob(action).sum(1)

    def twins(net, x, action):
        layers = zip(net.critics.weights, net.critics.biases, strict=True)
        both = zip(*(torch.cat(layer, 2) for layer in layers), strict=True)
        return [literal(own, torch.cat([x, action], 1))[:, 0] for own in both]

    seen, reached = batch.observation["observation"], batch.next_observation["observation"]
    alpha = before.log_temperature.exp()
    action, log_prob = draw(reached)
    soft = torch.minimum(*twins(before.target, reached, action)) - alpha * log_prob
    target = (batch.reward + batch.discount * soft).detach()
    value_loss = (
        sum((batch.weight * (q - target) ** 2).mean() for q in twins(before, seen, batch.action))
        / 2
    )
    action, log_prob = draw(seen)
    policy_loss = (alpha * log_prob - torch.minimum(*twins(before, seen, action))).mean()
    temperature_loss = -(before.log_temperature * (log_prob - 2)).mean()
    expected = gradient(
        (policy_loss, before.policy.parameters()),
        (value_loss, before.critics.parameters()),
        (temperature_loss, [before.log_temperature]),
    )
    torch.testing.assert_close(network.optimizer._gradient, expected)
    layers = (net.critics.weights[1] for net in (network.target, before.target, before))
    torch.testing.assert_close(next(layers), 0.75 * next(layers) + 0.25 * next(layers))


def test_a_squashed_policy_acts_alike_in_numpy_torch_and_onnx(tmp_path):
    pupil = Pupil(SAC(), Spaces(VECTOR, REALS))
    weights, rng = pupil.policy.weights, np.random.default_rng(0)
    assert not any(name.startswith(("critic", "target")) for name in weights)
    policy = pupil.policy.with_weights(
        weights | {"actor.layers.2": rng.normal(0, 2, (4, 33)).astype(np.float32)}
    )
    observations = rng.uniform(-1, 1, (50, 3)).astype(np.float32)
    policy.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actions, parameters = session.run(None, {"observation": observations})
    np.testing.assert_allclose(
        parameters, policy.forward({"observation": observations})[0], atol=1e-4
    )
    np.testing.assert_allclose(actions, policy.act(observations)[0], atol=1e-4)
    np.testing.assert_allclose(actions, 1 + 3 * np.tanh(parameters[:, :2]), atol=1e-4)
    assert parameters[:, 2:].max() == 2


def test_a_target_starts_from_a_policy_that_is_loaded_alone():
    trainee = Pupil(DQN(), Spaces(VECTOR, Discrete(2))).trainee
    acting = {name: t + 1 for name, t in trainee.tensors.items() if name.startswith("policy.")}
    trainee.load(acting)
    name = "policy.actor.layers.1"
    np.testing.assert_array_equal(trainee.tensors[f"target.{name}"], acting[name])


def test_epsilon_is_one_while_warming_up_and_then_follows_its_schedule():
    algorithm = DQN(warmup_steps=100, epsilon=Schedule({0: 0.5, 500: 0}))
    pupil, seen = Pupil(algorithm, Spaces(Discrete(2), Discrete(2))), []
    for _ in range(4):
        seen.append(float(pupil.policy.weights["epsilon"]))
        pupil.learn(*[np.zeros(50, int)] * 3)
    assert seen == pytest.approx([1, 1, 0.4, 0.35])


def learn_with(transform):
    algorithm = DQN(
        transform=transform, warmup_steps=1, replay_ratio=1, learning_rate=0.02, dueling=False
    )
    pupil = Pupil(algorithm, Spaces(Dict(a=Discrete(2), b=VECTOR), Discrete(2)), Model(hidden=()))
    rows = pack(pupil.layout, [{"a": 1, "b": [0, 0, 0]}] * 200)
    pupil.learn(rows, np.arange(200) % 2, np.ones(200))
    return pupil.policy.forward(pupil.layout.split(rows[:1]))[0][0]


def test_a_transform_shapes_what_is_replayed():
    def shaped(steps):
        steps.reward[:] += steps.unpack(steps.observation)["a"] * steps.action
        return steps

    np.testing.assert_allclose(learn_with(shaped), [1, 2], atol=0.05)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda steps: None, "must return asyncrl.Trajectories"),
        (lambda steps: replace(steps, reward=steps.reward[:, None]), "reward has shape"),
        (lambda steps: replace(steps, reward=steps.reward * np.nan), "reward is not finite"),
        (lambda steps: replace(steps, start=steps.start + 1), "changed start"),
        (lambda steps: replace(steps, observation=steps.observation + 9), "outside Discrete"),
    ],
)
def test_a_transforms_mistake_is_named(transform, message):
    with pytest.raises(LearnerError, match=message):
        learn_with(transform)


@pytest.mark.parametrize(
    ("algorithm", "action_space", "model", "message"),
    [
        (DQN(), REALS, Model(), "Box.*use SAC or PPO"),
        (DQN(), MultiDiscrete([2, 3]), Model(), "MultiDiscrete.*use PPO"),
        (SAC(), Discrete(3), Model(), "Discrete.*use DQN or PPO"),
        (SAC(), Box(0, np.inf, (1,)), Model(), "finite bounds.*use PPO"),
        (SAC(), Dict(a=REALS, b=Discrete(2)), Model(), "use PPO"),
        (DQN(), Discrete(3), Model(memory="gru"), "memory; use PPO or IMPALA"),
        (SAC(), REALS, Model(critic="separate"), "no separate critic"),
    ],
)
async def test_what_it_cannot_serve_names_an_algorithm_that_can(
    algorithm, action_space, model, message
):
    with pytest.raises(SettingsError, match=message):
        async with asyncrl.Trainer(
            lambda: Flashcards(VECTOR, action_space), algorithm, model=model
        ):
            pass


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        (DQN, {"epsilon": Schedule({0: 2})}),
        (DQN, {"n_step": 10**6}),
        (DQN, {"buffer_size": 0}),
        (DQN, {"transform": "n-step"}),
        (DQN, {"double": 1}),
        (SAC, {"replay_ratio": 1e-320}),
        (SAC, {"tau": 0}),
        (SAC, {"samples_per_push": 0}),
        (SAC, {"importance_exponent": 1.5}),
    ],
)
def test_an_impossible_hyperparameter_is_named(kind, field):
    with pytest.raises(SettingsError, match=next(iter(field))):
        kind(**field)
