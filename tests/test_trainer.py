"""Running, stopping, scaling and watching, and the ledger through all of it."""

import asyncio
import json
import random
import time
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv

import asyncrl
from asyncrl import PPO, Limits, SettingsError, Trainer, UsageError
from asyncrl.models.policy import Policy
from tests.toys import Census, Counter, Slow, balances, until

QUICK = PPO(batch_size=256, epochs=1)


class Tally(Counter):
    """Leaves its step count in a file when it is closed, to be read from another process."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def close(self):
        if self.census.seeds:
            (self.folder / str(self.census.seeds[0])).write_text(str(self.census.steps))


def test_scaling_under_load_counts_what_the_envs_count(run_loop):
    census, rng = Census(), random.Random(0)

    def make():
        return Slow(Counter(census), lambda: asyncio.sleep(rng.uniform(0, 0.02)))

    async def main():
        async with Trainer(make, PPO(epochs=1), actors=1) as trainer:
            training = asyncio.create_task(trainer.run())
            batch_sizes = []
            for actors in (1, 2000, 0, 50):
                await trainer.scale(actors)
                assert census.built - census.closed == trainer.stats().actors == actors
                batch_sizes.append(trainer.settings.batch_size)
                goal = census.steps + 30 * actors
                await until(lambda goal=goal: census.steps >= goal)
            trainer.stop()
            stats = await training
            assert stats.steps == census.steps
            assert balances(stats)
            assert (stats.dropped_steps, stats.lost_steps) == (0, 0)
            assert stats.trained_steps > 50_000
            assert batch_sizes[1] > batch_sizes[3]

    run_loop(main())
    assert census.built == census.closed
    assert len(set(census.seeds)) == len(census.seeds) == 2050


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
async def test_scaling_across_processes_counts_what_the_envs_count(tmp_path, transport):
    options = {"actors": 1, "envs_per_actor": 2, "processes": 2, "transport": transport}
    async with Trainer(partial(Tally, tmp_path), QUICK, **options) as trainer:
        training = asyncio.create_task(trainer.run())
        for actors in (41, 0, 5):
            await trainer.scale(actors)
            goal = trainer.stats().trained_steps + 200 * actors
            await until(lambda goal=goal: trainer.stats().trained_steps >= goal)
        trainer.stop()
        stats = await training
    counts = [int(file.read_text()) for file in tmp_path.iterdir()]
    assert (len(counts), sum(counts)) == (2 * 46, stats.steps)
    assert balances(stats)


async def test_limits_count_from_each_call_and_envs_pause_between_calls():
    census = Census()
    async with Trainer(lambda: Counter(census, 10**9), QUICK, actors=4, processes=0) as trainer:
        trained = 0
        for steps in (1, 256, 1000):
            stats = await trainer.run(steps=steps)
            assert steps <= stats.trained_steps - trained < steps + 256
            assert balances(stats)
            trained = stats.trained_steps
            await asyncio.sleep(0.05)
            assert census.steps == stats.steps
            assert (await trainer.policy.action([0, 0, 0])).context.version == stats.updates
        assert census.resets == 4 + 1  # one env was reset to see whether its info has a mask

        timed = await trainer.run(seconds=0.3)
        assert timed.seconds - stats.seconds >= 0.3
        assert timed.pending_steps <= 2 * 256 + 2 * 4 * trainer.settings.rollout_length
        assert timed.mean_return is None
        assert timed.update_seconds > 0
        assert set(timed.metrics) >= {"entropy", "value_loss"}


async def test_envs_whose_actions_are_being_computed_as_a_run_ends_are_waited_for(monkeypatch):
    census, forward = Census(), Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda *given: time.sleep(0.2) or forward(*given))
    async with Trainer(lambda: Slow(Counter(census)), QUICK, actors=4) as trainer:
        stats = await trainer.run(seconds=0.3)
        await asyncio.sleep(0.3)
        assert stats.steps == census.steps > 0


async def test_a_step_that_outlasts_its_run_is_counted_in_the_next():
    census, gate = Census(), asyncio.Event()
    limits = Limits(grace=0.01)
    async with Trainer(lambda: Slow(Counter(census), gate.wait), QUICK, limits=limits) as trainer:
        assert (await trainer.run(seconds=0.2)).steps == 0
        gate.set()
        await until(lambda: census.steps == 64)
        stats = await trainer.run(steps=1)
        assert stats.steps == census.steps
        assert balances(stats)


async def test_mean_return_is_of_raw_rewards_and_evaluation_is_not_training():
    class Fixed(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 1000.0, *rest

    async with Trainer(Fixed, QUICK) as trainer:
        stats = await trainer.run(steps=2000, until_return=5001)
        assert (stats.mean_return, stats.solved) == (5000, False)
        assert stats.steps // 5 - 64 <= stats.episodes <= stats.steps // 5
        assert (await trainer.evaluate(7)).returns == [5000] * 7
        assert (await trainer.evaluate(2, env=lambda: Slow(Fixed(length=2)))).returns == [2000] * 2
        assert (await trainer.run(steps=1)).steps < stats.steps + 2000


async def test_the_snapshot_that_was_confirmed_is_the_one_kept():
    gate, census = asyncio.Event(), Census()

    def make():  # the first env is probed, the next four train, and the rest evaluate
        return Slow(Counter(census), gate.wait if census.built > 5 else partial(asyncio.sleep, 0))

    async with Trainer(make, QUICK, actors=4) as trainer:
        training = asyncio.create_task(trainer.run(until_return=0))
        await until(lambda: trainer.stats().updates >= 10)
        gate.set()
        stats = await training
        after = await trainer.policy.state()
    assert stats.solved
    assert after.version == stats.updates + 1
    assert after.weights["inputs.moments.0.count"] < 5 * 256  # the steps that it had seen


async def test_watch_follows_this_run_or_else_the_next():
    async def watched():
        return [stats async for stats in trainer.watch(interval=0.05)]

    async with Trainer(Counter, QUICK) as trainer:
        early = asyncio.create_task(watched())
        await asyncio.sleep(0)
        training = asyncio.create_task(trainer.run(seconds=0.5))
        await asyncio.sleep(0)
        with pytest.raises(UsageError, match="already running"):
            await trainer.run()
        for seen in (await watched(), await early):
            assert len(seen) > 2
            assert seen[-1] == await training
            assert [s.steps for s in seen] == sorted(s.steps for s in seen)
        unserved = asyncio.create_task(watched())
        await asyncio.sleep(0)
    assert await unserved == []


async def test_a_run_can_be_stopped_before_its_task_has_started():
    async with Trainer(Counter, QUICK) as trainer:
        training = asyncio.create_task(trainer.run())
        trainer.stop()
        assert balances(await training)
        stats = await trainer.run(steps=1e3)
    assert json.loads(json.dumps(asdict(stats)))["trained_steps"] >= 1000


async def test_a_run_ends_after_the_update_that_is_under_way():
    class Ponderous(PPO):
        def update(self, network, batch):
            time.sleep(1)
            return {}

    async with Trainer(Counter, Ponderous(batch_size=64)) as trainer:
        assert (await trainer.run(seconds=0.5)).updates <= 1


async def test_two_trainers_share_a_loop():
    async def train(factory, census):
        async with Trainer(factory, QUICK, actors=8, processes=0) as trainer:
            stats = await trainer.run(steps=3000)
            return stats.steps == census.steps and balances(stats)

    one, two = Census(), Census()
    assert await asyncio.gather(
        train(lambda: Counter(one), one), train(lambda: Slow(Counter(two)), two)
    ) == [True, True]


@pytest.mark.parametrize(("env", "envs"), [("CartPole-v1", 64), ("Pendulum-v1", 16)])
async def test_real_actions_get_fewer_envs_by_default(env, envs):
    async with Trainer(env, processes=2) as trainer:
        assert trainer.settings.actors * trainer.settings.envs_per_actor == envs


async def test_a_vector_env_with_workers_of_its_own_trains_and_is_cleaned_up(leftovers):
    left = leftovers()
    async with Trainer(lambda: AsyncVectorEnv([Counter] * 2), QUICK) as trainer:
        assert (trainer.settings.actors, trainer.settings.envs_per_actor) == (1, 2)
        assert balances(await trainer.run(steps=500))
    assert not left()


async def test_a_run_folder_gets_a_checkpoint_and_is_never_overwritten(tmp_path):
    folder = tmp_path / "new" / "run"
    async with Trainer(Counter, QUICK, run_dir=folder) as trainer:
        with pytest.raises(SettingsError, match="another trainer"):
            await Trainer(Counter, run_dir=folder).__aenter__()
        await trainer.run(steps=500)
        await trainer.save(tmp_path / "copy.safetensors")
        weights = (await trainer.policy.state()).weights
        with pytest.raises(UsageError, match="only the learner"):
            await trainer.policy.load_record(folder)
    for path in (folder, tmp_path / "copy.safetensors"):
        np.testing.assert_equal(dict(asyncrl.load(path).weights), weights)
    with pytest.raises(SettingsError, match="already holds a run"):
        await Trainer(Counter, run_dir=folder).__aenter__()
