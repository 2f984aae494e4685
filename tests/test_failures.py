"""Whatever goes wrong gives one clear error, no hang, and keeps what was learned."""

import asyncio
import os
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Dict, Discrete, Text

import asyncrl
from asyncrl import (
    PPO,
    EnvError,
    LearnerError,
    Limits,
    Model,
    ProcessError,
    SettingsError,
    Trainer,
)
from tests.toys import Counter, Faulty, Slow, balances, until

QUICK = PPO(batch_size=64, rollout_length=4, epochs=1)
UNSUPERVISED = {"supervision": asyncrl.Supervision(retries=0)}


def explode(*_):
    raise KeyError("the simulator broke")


async def cancelled_elsewhere():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


def changed(position, value):
    return lambda *result: (*result[:position], value, *result[position + 1 :])


@pytest.mark.parametrize(
    ("fault", "processes", "cause"),
    [
        (explode, 0, " raised KeyError: 'the simulator broke'"),
        (explode, 1, " raised KeyError: 'the simulator broke'"),
        (changed(0, np.array([0, np.nan, 0])), 1, ": observation holds nan"),
        (changed(1, float("inf")), 0, ": a reward is inf"),
        (changed(0, np.zeros(1)), 0, r": observation has shape \(1,\)"),
    ],
)
async def test_an_env_fault_names_the_env_and_keeps_the_policy(
    fault, processes, cause, tmp_path, leftovers
):
    left = leftovers()
    options = {"actors": 4, "processes": processes, "run_dir": tmp_path, **UNSUPERVISED}
    async with Trainer(lambda: Faulty(fault, at=203), QUICK, **options) as trainer:
        for _ in range(2):
            with pytest.raises(EnvError, match=f"^env Faulty{cause}") as caught:
                await trainer.run()
            assert balances(trainer.stats())
        if fault is explode:
            assert "in explode" in "".join(traceback.format_exception(caught.value))
        assert len((await trainer.evaluate(2)).returns) == 2
    weights = asyncrl.load(tmp_path).weights
    assert weights["inputs.moments.0.count"] == trainer.stats().trained_steps > 500
    assert not left()


async def test_a_fault_in_a_runs_last_step_is_still_raised():
    async def stop_the_run():
        trainer.stop()
        await asyncio.sleep(0.2)

    async with Trainer(lambda: Slow(Faulty(explode, at=1), stop_the_run), actors=1) as trainer:
        with pytest.raises(EnvError, match="the simulator broke"):
            await trainer.run()


class NanAtReset(Counter):
    def reset(self, **arguments):
        return np.full(3, np.nan), {}


class Wordy(Counter):
    observation_space = Dict(mission=Text(10), place=Discrete(3))


class OldSeeding(Counter):
    def reset(self):
        return np.zeros(3)


class OldSpaces(Counter):
    action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete", "n": 2})()


class OldReset(Counter):
    def reset(self, **arguments):
        return np.zeros(3)


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        ("CartPol-v1", {}, EnvError, "CartPol-v1.*Did you mean: `CartPole`"),
        (Wordy, {}, EnvError, r"Wordy.*observation_space\['mission'\] is Text.*FilterObservation"),
        (OldSeeding, {}, EnvError, "OldSeeding: its reset takes no seed, as in the old gym"),
        (OldSpaces, {}, EnvError, "OldSpaces: its action_space comes from the old gym.*shimmy"),
        (Counter, {"model": Model(critic="central")}, EnvError, "needs a PettingZoo env"),
        (Counter, {"model": torch.nn.Linear(5, 2)}, SettingsError, "encoder must map.*raised"),
        (explode, {}, EnvError, "env explode raised KeyError"),
        (lambda: None, {}, EnvError, "returned None, which has no observation_space"),
        (Counter(), {}, SettingsError, "a function that makes an env"),
        (lambda env=Counter(): env, {}, EnvError, "already in use"),
        (NanAtReset, {}, EnvError, "NanAtReset: observation holds nan"),
        (OldReset, {}, EnvError, r"OldReset.*must return \(observation, info\)"),
        (lambda: Slow(Counter(), cancelled_elsewhere), {}, EnvError, "Slow.*had been cancelled"),
        (lambda: Slow(Counter()), {"envs_per_actor": 2}, SettingsError, "Slow is async"),
        (lambda lock=threading.Lock(): Counter(), {}, SettingsError, "lock.*processes=0"),
        (Counter, {"device": "cuda:99"}, SettingsError, "torch sees"),
        (Counter, {"run_dir": __file__}, SettingsError, "as run_dir"),
    ],
)
async def test_what_cannot_start_says_why(env, options, error, message, leftovers):
    left = leftovers()
    with pytest.raises(error, match=message):
        async with Trainer(env, **options) as trainer:
            await trainer.run(steps=1)
    assert not left()


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (PPO, {"learning_rate": 0}),
        (PPO, {"learning_rate": "3e-4"}),
        (PPO, {"gamma": 1.01}),
        (PPO, {"gae_lambda": float("nan")}),
        (PPO, {"epochs": 1.5}),
        (PPO, {"rollout_length": 0}),
        (PPO, {"minibatch_size": 64, "batch_size": 32}),
        (Model, {"hidden": 64}),
        (Model, {"hidden": (64, 0)}),
        (Model, {"activation": "sigmoid"}),
        (Limits, {"grace": -1}),
        (Trainer, {"actors": -1}),
        (Trainer, {"actors": 10**9}),
        (Trainer, {"processes": True}),
        (Trainer, {"algorithm": PPO}),
        (Trainer, {"device": "gpu"}),
        (Trainer, {"seed": -1}),
        (Trainer, {"transport": "udp"}),
    ],
)
def test_an_impossible_setting_is_named(make, settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        make(*(["CartPole-v1"] if make is Trainer else []), **settings)


async def test_an_update_that_diverges_is_undone(tmp_path):
    def make():
        return Faulty(changed(1, 1e300), at=203)

    async with Trainer(make, QUICK, actors=4, processes=1, run_dir=tmp_path) as trainer:
        with pytest.raises(LearnerError, match="non-finite, and was undone"):
            await trainer.run()
        stats = trainer.stats()
    assert balances(stats)
    assert stats.drop_reasons == {"failed_update": 64}
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] == stats.trained_steps > 500


@pytest.mark.cold
async def test_a_dead_actor_process_is_an_error(tmp_path, leftovers):
    left = leftovers()

    def make():
        return Faulty(lambda *_: os._exit(7), at=2003)

    options = {"actors": 4, "processes": 1, "run_dir": tmp_path, **UNSUPERVISED}
    async with Trainer(make, QUICK, **options) as trainer:
        with pytest.raises(ProcessError, match=r"\(env Faulty\) exited with status 7"):
            await trainer.run()
        assert balances(trainer.stats())
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] > 7000
    assert not left()


@pytest.mark.cold
async def test_a_dead_learner_is_an_error_and_its_last_weights_are_saved(tmp_path, leftovers):
    left = leftovers()
    async with Trainer(lambda: Slow(Counter()), QUICK, run_dir=tmp_path, **UNSUPERVISED) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: trainer.stats().updates > 5)
        (learner,) = (thing for thing in left() if isinstance(thing, psutil.Process))
        learner.kill()
        with pytest.raises(ProcessError, match="learner process was killed by signal 9"):
            await training
        assert balances(trainer.stats())
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] > 5 * 64
    assert not left()


@pytest.mark.cold
async def test_an_env_call_that_hangs_is_an_error_that_shows_where(tmp_path, leftovers):
    left = leftovers()
    options = {"limits": Limits(unresponsive=0.5), "run_dir": tmp_path, "actors": 4, **UNSUPERVISED}

    def hang(*_):
        time.sleep(1000)

    async with Trainer(lambda: Faulty(hang, at=203), QUICK, processes=1, **options) as trainer:
        with pytest.raises(ProcessError, match=r"(?s)Faulty.*step had blocked for 0.5 s.*in hang"):
            await trainer.run()
        assert balances(trainer.stats())
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] > 500
    assert not left()


async def test_many_slow_calls_in_a_row_are_not_a_hang():
    def make():
        return Faulty(lambda *result: time.sleep(0.05) or result, at=1)

    options = {"limits": Limits(unresponsive=0.5), "envs_per_actor": 24, "processes": 1}
    async with Trainer(make, QUICK, **options) as trainer:
        assert (await trainer.run(steps=1)).updates == 1


@pytest.mark.cold
async def test_a_run_can_be_cancelled_although_its_learner_is_frozen(tmp_path, leftovers):
    left = leftovers()
    options = {"limits": Limits(grace=0, unresponsive=0.5), "run_dir": tmp_path}
    async with Trainer(lambda: Slow(Counter()), QUICK, **options) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: trainer.stats().updates > 5)
        (learner,) = (thing for thing in left() if isinstance(thing, psutil.Process))
        learner.suspend()
        training.cancel()
        with pytest.raises(asyncio.CancelledError):
            await training
    assert asyncrl.load(tmp_path).weights["inputs.moments.0.count"] > 5 * 64
    assert not left()


async def test_a_failing_close_does_not_hide_the_cause_and_no_folder_is_used_up(tmp_path):
    class Dropped(Faulty):
        def close(self):
            if self.census.steps:
                raise OSError("already closed")

    options = {"actors": 1, "run_dir": tmp_path / "new" / "run"}
    async with Trainer(lambda: Dropped(explode, at=1), **options) as trainer:
        training = asyncio.create_task(trainer.run())
        await asyncio.wait([training])
        assert len([stats async for stats in trainer.watch()]) == 1  # it doesn't wait for another
        with pytest.raises(EnvError, match="the simulator broke") as caught:
            await training
    assert "already closed" in str(caught.value.__cause__)
    assert not list(tmp_path.iterdir())
