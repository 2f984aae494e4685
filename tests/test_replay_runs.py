"""Replay through the whole runtime: the ratio, the accounts, resuming and the agents."""

import asyncio
import gc
import math
import shutil
import time
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import asyncrl
from asyncrl import DQN, SAC, Limits, Model, SettingsError, Trainer
from asyncrl.algorithms.catalog import algorithm_from, describe_algorithm
from asyncrl.envs.spaces import Spaces
from asyncrl.learning.replay import Replay
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.resuming import on_env, starting_point
from asyncrl.run_folder import RunFolder
from tests.toys import Census, Counter, Slow, balances, until

SMALL = Model(hidden=(8,))


def saved_steps(folder, n=1):
    """The windows of a run of Counters."""
    replay = Replay(
        SMALL.layout(Spaces(Counter.observation_space, Counter.action_space)),
        100_000,
        None,
        1 << 30,
        0,
    )
    with np.load(folder / "replay.npz") as arrays:
        replay.load(arrays)
    return replay.windows(np.arange(len(replay)), n)


async def test_the_ratio_holds_and_each_step_is_stored_once_as_actors_come_and_go(tmp_path):
    census, pace, envs = Census(), [0.0], []

    def make():
        envs.append(Counter(census, length=7))
        return Slow(envs[-1], lambda: asyncio.sleep(pace[0]))

    algorithm = DQN(
        replay_ratio=0.3, warmup_steps=150, samples_per_push=3, sync_interval=6, batch_size=8
    )
    async with Trainer(make, algorithm, model=SMALL, actors=2, run_dir=tmp_path) as trainer:
        training = asyncio.create_task(trainer.run())
        # The learner is the slower side, and then the envs are.
        for actors, pace[0], steps in (
            (2, 0, 400),
            (150, 0, 1500),
            (1, 0.002, 800),
            (0, 0, 0),
            (9, 0, 400),
        ):
            await trainer.scale(actors)
            goal = trainer.stats().trained_steps + steps
            await until(lambda: trainer.stats().trained_steps >= goal)  # noqa: B023
            stats = trainer.stats()
            assert stats.updates == pytest.approx(0.3 * (stats.trained_steps - 150), abs=1)
            assert census.steps - stats.trained_steps < 1500  # the actors can't run away
        trainer.stop()
        stats = await training
        assert balances(stats)
        assert (stats.steps, stats.dropped_steps, stats.lost_steps) == (census.steps, 0, 0)

        await trainer.scale(0)
        if whole_rounds := stats.pending_steps // 20 * 20:
            stats = await trainer.run(steps=whole_rounds)
        assert stats.policy_version == stats.trained_steps / 20

    windows = saved_steps(tmp_path, 3)
    held = [(seed, step) for seed, step, _ in windows.observation.tolist()]
    taken = {(env.buffer[0], step) for env in envs for step in range(int(env.buffer[1]))}
    assert len(held) == len(set(held)) == stats.trained_steps
    assert set(held) <= taken
    assert len(taken - set(held)) == stats.pending_steps < 20
    goes_on = ~windows.terminated
    moved = windows.next_observation - windows.observation
    assert (moved[goes_on] == np.outer(windows.length, [0, 1, 1])[goes_on]).all()
    assert (windows.length == np.minimum(7 - windows.observation[:, 2], 3)).mean() > 0.8


async def test_a_resumed_run_keeps_its_buffer_unless_it_crashed(tmp_path):
    first, crashed, foreign = (tmp_path / name for name in ("first", "crashed", "foreign"))
    algorithm = DQN(warmup_steps=512, prioritized=True, sync_interval=64, replay_ratio=0.5)
    async with Trainer(Counter, algorithm, model=SMALL, run_dir=first) as trainer:
        assert (trainer.settings.processes, trainer.settings.batch_size) == (
            1,
            algorithm.batch_size,
        )
        await trainer.run(steps=512)
        shutil.copytree(first, crashed)
        stats = await trainer.run(steps=256 + 64)
        assert (stats.updates, stats.policy_version) == (160, 7)  # each 64 updates, and at the end
        await trainer.save(crashed)  # a later checkpoint, as when a run is killed
    before = saved_steps(first).observation
    replace(Checkpoint.read(first), about={"run_id": "other"}).write(f"{foreign}/")

    for folder, held, updates in ((first, 832 + 128, 160 + 64), (crashed, 128, 160)):
        async with Trainer(Counter, run_dir=folder, resume=True, processes=0) as trainer:
            assert trainer.settings.algorithm == algorithm
            stats = await trainer.run(steps=128)
            with pytest.raises(asyncrl.CheckpointError, match="holds another run"):
                await trainer.save_replay(foreign)
        assert (stats.metrics["replay_steps"], stats.updates) == (held, updates)
    assert np.array_equal(saved_steps(first).observation[:832], before)

    for other, model, message in (
        (asyncrl.PPO(), None, "for DQN, which PPO or IMPALA can't use"),
        (DQN(dueling=False), Model(hidden=(8,), activation="relu"), "has dueling=True"),
    ):
        with pytest.raises(SettingsError, match=message):
            async with Trainer(Counter, other, model=model, resume=first):
                pass


def test_a_buffer_is_looked_for_in_the_run_folder_and_left_behind_for_another_env(
    make_checkpoint, tmp_path
):
    about = {"run_id": "a", "trained_steps": 5, "env_id": "A-v0"}
    checkpoint = replace(make_checkpoint(Box(0, 1, (1,)), Box(0, 1, (1,)))[1], about=about)
    checkpoint.write(tmp_path)
    start = starting_point(checkpoint, RunFolder(tmp_path), None)
    assert on_env(start, "A-v0", False).folder == on_env(start, None, False).folder == tmp_path
    assert on_env(start, "B-v0", False).folder is None


def test_a_transform_must_be_passed_again_to_resume():
    with pytest.raises(SettingsError, match=r"as in DQN\(transform="):
        algorithm_from(describe_algorithm(DQN(transform=lambda steps: steps)))


async def test_a_buffer_that_cannot_fit_is_refused_at_the_start():
    with pytest.raises(SettingsError, match="lower buffer_size"):
        async with Trainer(Counter, DQN(buffer_size=10**12), processes=0):
            pass


async def test_dqn_learns_cartpole():
    async with Trainer("CartPole-v1", DQN(), seed=0) as trainer:
        assert (await trainer.run(until_return=120, steps=200_000)).solved


class Steer(gymnasium.Env):
    """Only the last of three steps is paid, for being near the origin."""

    observation_space, action_space = Box(-9, 9, (2,)), Box(-0.5, 0.5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32([self.np_random.choice([-1.2, 1.2]), 0])
        return self.state, {}

    def step(self, action):
        self.state += [action[0], 1]
        ended = self.state[1] == 3
        return self.state, -abs(self.state[0]) * ended, bool(ended), False, {}


def test_a_sac_agent_learns_over_several_calls_and_keeps_its_buffer_between_them(tmp_path):
    algorithm = SAC(
        learning_rate=3e-3, warmup_steps=256, batch_size=64, tau=0.05, initial_temperature=0.05
    )
    agent = asyncrl.SACAgent(Model(hidden=(32, 32)), Steer, algorithm=algorithm, seed=0)
    assert agent.train(256, progress=False).updates == 0
    stats = agent.train(768, progress=False)
    assert (stats.updates, stats.metrics["replay_steps"]) == (768, 1024)
    (left, right), _ = agent.act([[1.2, 0], [-1.2, 0]])  # whose worth only bootstrapping can tell
    assert left < -0.2 < 0.2 < right

    agent.set_env(Steer)
    assert agent.train(32, progress=False).metrics["replay_steps"] == 32

    agent.save(tmp_path / "agent")
    with pytest.raises(SettingsError, match="for SAC, which DQN can't use"):
        asyncrl.DQNAgent().load(tmp_path / "agent")
    scratch, agent = agent._scratch, None
    gc.collect()
    assert not scratch.exists()


class Touchy(Counter):
    """Can't be built while another is."""

    def __init__(self, lock):

        lock.mkdir()
        time.sleep(0.02)
        lock.rmdir()
        super().__init__()


async def test_envs_are_built_one_at_a_time_and_each_actor_has_live_figures(tmp_path):
    make = asyncrl.threaded(partial(Touchy, tmp_path / "building"))
    options = {"limits": Limits(serial_builds=True), "actors": 6, "processes": 2, "model": SMALL}
    async with Trainer(make, DQN(), **options) as trainer:
        assert [actor.steps for actor in trainer.actor_stats()] == [0] * 6
        training = asyncio.create_task(trainer.run())
        await asyncio.gather(trainer.scale(8), trainer.evaluate(4, env=lambda: make()))
        await until(lambda: all(actor.episodes for actor in trainer.actor_stats()))
        trainer.stop()
        stats, actors = await training, trainer.actor_stats()
        await trainer.scale(3)
        assert {actor.id for actor in trainer.actor_stats()} < {actor.id for actor in actors}

    assert sorted(actor.process for actor in actors) == [1] * 4 + [2] * 4
    assert len({actor.id for actor in actors}) == 8
    assert sum(actor.steps for actor in actors) == stats.steps
    for actor in actors:
        assert actor.episodes == actor.steps // 5
        # A Counter's rewards number its steps.
        assert actor.mean_return * actor.episodes == pytest.approx(
            math.comb(5 * actor.episodes + 1, 2)
        )
        assert 0 < actor.seconds <= stats.seconds
        assert actor.steps_per_second == actor.steps / actor.seconds
