"""Training that goes on through faults."""

import asyncio
import itertools
import os
import signal
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch

from asyncrl import PPO, EnvError, Logging, Pool, ProcessError, Supervision, Trainer
from asyncrl.cluster import supervised
from asyncrl.cluster.spawn import LocalChild
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.checkpoint import Checkpoint
from tests.test_failures import QUICK, changed, explode
from tests.toys import Census, Counter, Faulty, Slow, balances, run_script, until


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(Supervision, "backoff", staticmethod(lambda failures: 0.01))


def command(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def children():
    """The learner, and the actor processes, which have a lower priority."""
    me = psutil.Process()
    alive = [child for child in me.children() if "asyncrl.cluster.child" in command(child)]
    return [c for c in alive if c.nice() == me.nice()], [c for c in alive if c.nice() > me.nice()]


@pytest.mark.parametrize(
    ("fault", "cause", "dropped"),
    [(explode, "the simulator broke", 0), (changed(0, np.full(3, np.nan)), "holds nan", 1)],
)
async def test_an_env_that_fails_now_and_then_is_rebuilt_with_a_new_seed(
    fault, cause, dropped, caplog, leftovers
):
    left, census = leftovers(), Census()
    options = {"actors": 4, "processes": 0, "logging": Logging(interval=10)}
    async with Trainer(lambda: Faulty(fault, 23, census), QUICK, **options) as trainer:
        stats = await trainer.run(steps=2000)
        actors = trainer.actor_stats()
    assert stats.restarts > 80
    assert (stats.lost_steps, stats.dropped_steps) == (0, dropped * stats.restarts)
    assert stats.steps == census.steps - (1 - dropped) * stats.restarts
    assert sum(actor.steps for actor in actors) == stats.steps - stats.dropped_steps
    assert stats.restarts - 4 <= sum(actor.restarts for actor in actors) <= stats.restarts
    assert balances(stats)
    assert (len(set(census.seeds)), census.closed) == (len(census.seeds), census.built)
    assert caplog.text.count(cause) == 1
    assert not left()


async def test_a_slot_that_keeps_failing_is_set_aside_until_it_works_or_too_few_do():
    broken = {"c"}

    async def wait(resource):
        await asyncio.sleep(0.001)
        if resource in broken:
            await asyncio.Event().wait() if resource == "c" else explode()

    def aside():
        return [actor for actor in trainer.actor_stats() if actor.set_aside]

    pool = Pool(lambda resource: Slow(Counter(), lambda: wait(resource)), list("abcd"))
    rules = Supervision(step_deadline=0.2, retries=1)
    async with Trainer(pool, QUICK, supervision=rules) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(aside)
        assert ["a call took over 0.2 s" in actor.error for actor in aside()] == [True]
        broken.clear()
        await until(lambda: not any(a.set_aside or a.error for a in trainer.actor_stats()))
        broken.update("abd")
        with pytest.raises(EnvError, match="the simulator broke") as caught:
            await training
        assert "3 of 4 actors have each failed 2 times" in caught.value.__notes__[0]
        broken.clear()
        assert balances(await trainer.run(steps=100))


async def test_a_resource_whose_env_fails_to_close_is_not_used_again():
    class Stuck(Faulty):
        def close(self):
            if self.census.steps:
                raise OSError("still held")

    async with Trainer(Pool(lambda _: Stuck(explode), [1]), processes=0) as trainer:
        with pytest.raises(EnvError, match="the simulator broke"):
            await trainer.run()
        assert trainer.stats().restarts == 0


async def test_a_process_that_keeps_dying_is_given_up(leftovers, monkeypatch):
    monkeypatch.setattr(supervised, "SOUND_SECONDS", 0)  # so only its lack of progress tells
    left, rules = leftovers(), Supervision(retries=2)
    dying = lambda: Faulty(lambda *_: os._exit(7), at=1)  # noqa: E731
    async with Trainer(dying, QUICK, processes=1, supervision=rules) as trainer:
        with pytest.raises(ProcessError, match="exited with status 7"):
            await trainer.run()
        assert (trainer.stats().restarts, balances(trainer.stats())) == (2, True)
    assert not left()


@pytest.mark.cold
async def test_a_run_can_end_while_a_replacement_waits_for_room(monkeypatch):
    room = asyncio.Event()

    @asynccontextmanager
    async def launch_when_there_is_room(site, job, launch=LocalChild.launch):
        await room.wait()
        async with launch(site, job) as child:
            yield child

    monkeypatch.setattr(LocalChild, "launch", launch_when_there_is_room)
    room.set()
    async with Trainer(Counter, QUICK, processes=2) as trainer:
        room.clear()
        children()[1][1].kill()
        async with asyncio.timeout(30):
            assert balances(await trainer.run(steps=100))
            await trainer.evaluate(1)
        room.set()
        await trainer.scale(4)
        assert (trainer.stats().actors, trainer.stats().restarts) == (4, 1)


@pytest.mark.cold
async def test_a_new_actor_process_has_its_actors_and_options_and_is_soon_at_work(leftovers):
    class Configured(Counter):
        def reset(self, *, seed=None, options=None):
            self.level = (options or {}).get("level", 0)
            return super().reset(seed=seed)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, self.level, *rest

    left = leftovers()
    async with Trainer(Configured, QUICK, actors=2, processes=1) as trainer:
        await trainer.scale(3)
        await trainer.configure_envs(level=2)
        before = {actor.id for actor in trainer.actor_stats()}
        children()[1][0].kill()  # between runs
        stats = await trainer.run(steps=1000)
        assert (stats.actors, stats.mean_return, stats.restarts, stats.lost_steps) == (3, 10, 1, 0)
        assert not before & {actor.id for actor in trainer.actor_stats()}
    assert not left()


class Remembering(ActorCritic):
    """Its state lists the steps that it has been trained on, so a rollback undoes that too."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("seen", torch.zeros(1 << 16, 2, dtype=torch.float64))


@dataclass(frozen=True, kw_only=True)
class Bookkeeper(PPO):
    def build(self, *arguments):
        return Remembering(*arguments)

    def update(self, network, batch):
        network.seen[batch.trained_steps :][: len(batch)] = batch.observation[:, :2]
        return super().update(network, batch)


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
@pytest.mark.cold
async def test_through_kills_and_freezes_no_step_is_trained_on_twice(
    transport, tmp_path, leftovers
):
    """A Counter observes its seed and its step's number, which tell each step from any other."""
    left, versions = leftovers(), []
    rules = Supervision(frozen_after=1.5, snapshot_interval=0.3)
    faults = [(0, signal.SIGKILL), (1, signal.SIGSTOP)]
    if transport == "tcp":
        faults = [(1, signal.SIGKILL), (0, signal.SIGSTOP)]
    options = {"actors": 8, "processes": 2, "transport": transport, "supervision": rules}
    slow = lambda: Slow(Counter(), lambda: asyncio.sleep(0.005))  # noqa: E731
    async with Trainer(
        slow, Bookkeeper(batch_size=64, epochs=1, rollout_length=4), **options
    ) as trainer:

        async def progress():
            trained = trainer.stats().trained_steps
            await until(lambda: trainer.stats().trained_steps > trained + 700)
            versions.append((await trainer.policy.action([0, 0, 0])).context.version)

        training = asyncio.create_task(trainer.run())
        for count, (kind, number) in enumerate(faults, 1):
            await progress()
            children()[kind][0].send_signal(number)
            await until(lambda: trainer.stats().restarts >= count)  # noqa: B023
        await progress()
        await until(lambda: trainer.stats().actors == 8)
        trainer.stop()
        stats = await training
        await trainer.save(tmp_path / "end")
    seen = Checkpoint.read(tmp_path / "end").tensors["seen"][: stats.trained_steps]
    assert len(np.unique(seen, axis=0)) == stats.trained_steps
    assert versions == sorted(set(versions))
    assert versions[-1] >= 1_000_000
    assert balances(stats)
    assert 0 <= stats.lost_steps < stats.trained_steps  # a fault just after a snapshot loses none
    assert not left()


@pytest.mark.cold
async def test_what_a_dead_learner_trained_on_since_its_snapshot_is_counted_as_lost():
    census, rules = Census(), Supervision(snapshot_interval=1000)
    async with Trainer(lambda: Counter(census), QUICK, processes=0, supervision=rules) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: trainer.stats().trained_steps > 1000)
        children()[0][0].kill()
        await until(lambda: trainer.stats().policy_version >= 1_000_000)
        trainer.stop()
        stats = await training
    assert stats.lost_steps > 1000
    assert (stats.steps, stats.restarts, balances(stats)) == (census.steps, 1, True)


def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path):
    source = """
        import asyncio, resource, asyncrl

        async def main():
            async with asyncrl.Trainer("CartPole-v1", run_dir="run", processes=0) as trainer:
                print((await trainer.run(steps=1)).updates)
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, -1))
                try:
                    await trainer.run(steps=1)
                except asyncrl.CheckpointError as error:
                    print(error)

        asyncio.run(main())
    """
    updates, error = run_script(tmp_path, source).splitlines()
    assert "latest.safetensors: File too large" in error
    assert Checkpoint.read(tmp_path / "run").about["updates"] == int(updates)
    assert not list((tmp_path / "run").glob(".*"))


async def test_rare_faults_among_an_actors_many_envs_do_not_set_it_aside():
    lives = itertools.count()

    def make():  # no episode ends any more after the first envs', as when a policy has learned
        return Faulty(explode, at=30) if next(lives) <= 8 else long_one()

    def long_one():
        env = Faulty(explode, at=30)
        env.length = 1000
        return env

    async with Trainer(make, QUICK, actors=1, envs_per_actor=8, processes=0) as trainer:
        assert (await trainer.run(steps=3000)).restarts > 10


async def test_scaling_a_pool_down_and_evaluating_keep_to_the_resources_that_work():
    def make(resource):
        return Slow(Counter() if resource > 1 else Faulty(explode, at=1))

    async with Trainer(Pool(make, range(8)), QUICK, supervision=Supervision(retries=1)) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: sum(actor.set_aside for actor in trainer.actor_stats()) == 2)
        assert len((await trainer.evaluate(4)).returns) == 4
        await trainer.scale(3)
        assert [actor.error for actor in trainer.actor_stats()] == [None] * 3
        trainer.stop()
        assert balances(await training)


async def test_an_evaluation_that_hangs_is_skipped_by_a_run_and_raised_by_evaluate(caplog):
    hangs = 0

    async def wait():
        nonlocal hangs
        hangs -= 1
        await asyncio.sleep(100 * (hangs >= 0))

    options = {"actors": 0, "supervision": Supervision(step_deadline=0.2)}
    async with Trainer(lambda: Slow(Counter(), wait), QUICK, **options) as trainer:
        hangs = 1
        with pytest.raises(EnvError, match=r"a call took over 0\.2 s"):
            await trainer.evaluate()
        hangs, training = 1, asyncio.create_task(trainer.run(until_return=1))
        await until(lambda: "That evaluation is skipped" in caplog.text)
        await trainer.scale(4)
        assert (await training).solved
