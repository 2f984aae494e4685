"""That PPO learns, through the whole runtime and with default hyperparameters."""

import asyncio
import random
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl import IMPALA, PPO, Model, Trainer
from tests.batches import batch_of
from tests.toys import Slow


class Aim(gymnasium.Env):
    """One step: name the observed target. Every quantity is in awkward units."""

    observation_space = Box(1e9, 1e9 + 1e-2, (1,), np.float64)
    action_space = Box(1000, 3000, (1,), np.float32)

    def __init__(self, reward_scale):
        self.reward_scale = reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.random(1)
        return 1e9 + 1e-2 * self.target, {}

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs((action[0] - 1000) / 2000 - self.target[0])
        return self.observation_space.low, -miss * self.reward_scale, True, False, {}


class Echo(gymnasium.Env):
    """One step: repeat the observation. Neither space starts at zero."""

    observation_space = Discrete(4, start=-2)
    action_space = Discrete(4, start=10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(-2, 2))
        return self.shown, {}

    def step(self, action):
        assert type(action) is np.int64
        return self.shown, float(action == self.shown + 12), True, False, {}


class Spot(gymnasium.Env):
    """One step: name the quarter of a noisy picture that has a bright spot."""

    observation_space = Box(0, 255, (40, 40), np.uint8)
    action_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(100, size=(40, 40), dtype=np.uint8)
        row, column = self.np_random.choice([2, 6, 10, 22, 26, 30], 2)
        self.picture[row : row + 5, column : column + 5] = 255
        self.quarter = row // 20 * 2 + column // 20
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.quarter), True, False, {}


class Stay(gymnasium.Env):
    """Quitting pays 3. Staying pays 1 and is truncated at once, so it wins only by bootstrapping.

    The final observation differs from the first, which is the only one that is ever acted on, only
    after quitting.
    """

    observation_space = Discrete(2)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return (0, 1.0, False, True, {}) if action else (1, 3.0, True, False, {})


@pytest.mark.parametrize("actors", [1, 64])
async def test_it_solves_cartpole_and_keeps_the_confirmed_snapshot(actors, tmp_path):
    async with Trainer("CartPole-v1", actors=actors, seed=0, run_dir=tmp_path) as trainer:
        stats = await trainer.run(until_return=475, steps=1_000_000)
        assert stats.solved
        assert (await trainer.evaluate(20, seed=1)).mean_return > 400
        observations = np.random.default_rng(0).normal(size=(50, 4))
        served = await trainer.policy.forward(observations)
    saved = await asyncrl.AsyncPolicy(asyncrl.load(tmp_path)).forward(observations)
    np.testing.assert_array_equal(served.parameters, saved.parameters)


async def test_it_solves_cartpole_with_4096_slow_actors():
    rng = random.Random(0)

    def make():
        env = gymnasium.make("CartPole-v1", disable_env_checker=True)
        return Slow(env, lambda: asyncio.sleep(rng.lognormvariate(-5.3, 0.5)))

    async with Trainer(make, actors=4096, seed=0) as trainer:
        stats = await trainer.run(until_return=475, steps=3_000_000)
    assert stats.solved
    assert stats.policy_lag < 3


@pytest.mark.parametrize("reward_scale", [1e-4, 1e6])
async def test_the_units_of_observations_actions_and_rewards_do_not_matter(reward_scale):
    async with Trainer(lambda: Aim(reward_scale), seed=0) as trainer:
        stats = await trainer.run(until_return=-0.04 * reward_scale, steps=200_000)
    assert stats.solved  # the best constant action scores -0.25


async def test_discrete_spaces_keep_their_offsets(tmp_path):
    async with Trainer(Echo, seed=0, run_dir=tmp_path) as trainer:
        await trainer.run(steps=20_000)
    actions, state = asyncrl.load(tmp_path).act([-2, -1, 0, 1])
    assert (actions.tolist(), state) == ([10, 11, 12, 13], None)


async def test_the_nature_cnn_learns():
    async with Trainer(Spot, PPO(batch_size=256), seed=0, processes=0, actors=1) as trainer:
        await trainer.run(steps=3000)
        assert (await trainer.evaluate(100)).mean_return > 0.9


async def test_truncation_bootstraps_and_termination_does_not():
    async with Trainer(Stay, PPO(batch_size=512), seed=0) as trainer:
        await trainer.run(steps=60_000)
        assert (await trainer.policy.action(0, deterministic=True)).action == 1


@pytest.mark.parametrize("algorithm", [PPO(), IMPALA()])
def test_costs_do_not_make_unvisited_states_look_better(make_checkpoint, algorithm):
    network, _ = make_checkpoint(Discrete(9), Discrete(3))
    steps = torch.arange(500)
    batch = batch_of(
        observation=steps % 5,
        action=steps % 3,
        log_prob=torch.full((500,), -np.log(3)),
        reward=-1 + 0.1 * (steps % 2 * 2 - 1).double(),
        terminated=steps < 0,
        last=steps[24::25],
        next_observation=steps[:20] % 5,
        longest=25,
        trained_steps=0,
    )
    algorithm.update(network, batch)
    values = network.last_values(replace(batch, next_observation=torch.arange(9)))
    assert -100 < values.min() <= values.max() < -60  # all are worth -100, and all began near 0


async def test_a_reward_that_never_varies_leaves_it_curious_enough_for_mountain_car():
    async with Trainer("MountainCar-v0", seed=0) as trainer:
        assert (await trainer.run(until_return=-190, steps=1_000_000)).solved


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_is_that_of_the_literal_clipped_objective(make_checkpoint, seed):
    network, _ = make_checkpoint(Discrete(9), Discrete(3), seed=seed)
    steps, checked = torch.arange(200), []
    batch = batch_of(
        observation=torch.randint(9, (200,)),
        action=torch.randint(3, (200,)),
        reward=torch.randn(200).double(),
        terminated=steps >= 0,
        last=steps,
        next_observation=0 * steps,
        longest=1,
    )
    old = network.assess(batch)
    batch = replace(batch, log_prob=old.log_prob)
    advantage = batch.reward - network.critic.denormalize(old.value)
    advantage = ((advantage - advantage.mean()) / advantage.std()).float()
    step, weights = network.step, list(network.policy.parameters())

    def check(loss, *rates):
        ratio = (network.score(batch).log_prob - old.log_prob).exp()
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        found = torch.autograd.grad(loss, weights, retain_graph=True)
        torch.testing.assert_close(found, torch.autograd.grad(-objective, weights))
        checked.append((ratio - 1).abs().max() > 0.2)
        step(loss, *rates)

    network.step = check
    PPO(learning_rate=0.05, minibatch_size=200).update(network, batch)
    assert any(checked)


@pytest.mark.parametrize(
    ("given", "trained_steps", "joined", "rate"),
    [
        (None, 200_000, 512, 1e-3),
        (None, 600_000, 2048, 6e-4),
        (None, 2_400_000, 8192, 6e-4),
        (None, 10**9, 2048, 2e-4),
        (3e-3, 10**9, 2048, 3e-3),
    ],
)
def test_the_usual_rate_falls_with_the_updates(make_checkpoint, given, trained_steps, joined, rate):
    network, _ = make_checkpoint(Discrete(9), Discrete(3))
    steps, rates = torch.arange(3), set()
    columns = dict.fromkeys(("observation", "action", "last", "next_observation"), steps)
    columns |= {"reward": steps.double(), "log_prob": -steps.float(), "terminated": steps >= 0}
    batch = batch_of(**columns, longest=1, trained_steps=trained_steps, joined=joined)
    network.step = lambda loss, rate, *_: rates.add(rate)
    PPO(learning_rate=given).update(network, batch)
    assert list(rates) == [pytest.approx(rate)]


@pytest.mark.cuda
async def test_the_learner_takes_the_gpu_and_its_checkpoint_needs_none(tmp_path):
    async with Trainer("CartPole-v1", seed=0, run_dir=tmp_path) as trainer:
        assert trainer.settings.device == "cuda"
        assert (await trainer.run(until_return=475, steps=1_000_000)).solved
    assert asyncrl.load(tmp_path).act([0, 0, 0.15, 1.0])[0] == 1  # it pushes under a falling pole


@pytest.mark.parametrize("envs", [1, 3, 64, 1000, 10_000])
def test_the_plan_respects_what_the_user_set(envs):
    assert PPO(batch_size=300).plan(envs, Model()).batch_size == 300
    assert PPO(rollout_length=7).plan(envs, Model()).rollout_length == 7
    assert PPO(minibatch_size=5000).plan(envs, Model()).batch_size >= 5000
