"""The run folder, resuming, and what is logged."""

import asyncio
import json
import random
import signal
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asyncrl import (
    IMPALA,
    PPO,
    CheckpointError,
    Limits,
    Logging,
    Model,
    Schedule,
    SettingsError,
    Trainer,
)
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.run_folder import RunFolder
from tests.toys import Counter, Slow, balances, run_script, start_python, until

QUICK = PPO(batch_size=64, rollout_length=4, epochs=1)
SMALL = {"actors": 4, "processes": 0}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


async def test_a_resumed_run_has_its_weights_optimiser_counters_and_schedule(tmp_path):
    algorithm = IMPALA(batch_size=64, learning_rate=Schedule({0: 0.01, 640: 0}))
    options = {"run_dir": tmp_path, "resume": True, "seed": 0, **SMALL}
    async with Trainer(Counter, algorithm, model=Model(hidden=(7,)), **options) as trainer:
        trainer.metrics.count("calls", 3)
        before = await trainer.run(steps=640)
    saved = Checkpoint.read(tmp_path)
    assert saved.tensors["optimizer.steps"].tolist() == [10, 10]

    async with Trainer(Counter, **options) as trainer:
        assert (trainer.settings.algorithm, trainer.settings.model.hidden) == (algorithm, (7,))
        await trainer.save(tmp_path / "copy")
        np.testing.assert_equal(Checkpoint.read(tmp_path / "copy").tensors, saved.tensors)
        resumed = trainer.stats()
        for name in ("steps", "trained_steps", "updates", "episodes", "mean_return", "seconds"):
            assert getattr(resumed, name) == getattr(before, name)
        assert (resumed.policy_version, resumed.user_metrics) == (10, {"calls": 3})
        assert resumed.lost_steps == before.pending_steps
        after = await trainer.run(steps=128)
    assert (after.trained_steps, balances(after)) == (768, True)
    now = Checkpoint.read(tmp_path).tensors
    assert now["policy.inputs.moments.0.count"] == 768
    name = "policy.actor.layers.0"  # the rate had reached 0, and has not started again
    np.testing.assert_array_equal(now[name], saved.tensors[name])


async def test_a_used_folder_is_only_ever_resumed_and_a_live_one_is_locked(tmp_path):
    folder, other = tmp_path / "run", tmp_path / "other.safetensors"

    async def refused(error, message, env=Counter, **options):
        before = contents(folder)
        with pytest.raises(error, match=message):
            async with Trainer(env, run_dir=folder, **options):
                pass
        assert contents(folder) == before

    async with Trainer(Counter, QUICK, run_dir=folder, **SMALL) as trainer:
        await trainer.save(other)
        await trainer.run(steps=64)
        await refused(SettingsError, "another trainer is using", resume=True)
    await refused(SettingsError, "already holds a run.*resume=True")
    await refused(SettingsError, "already holds a run", resume=other)
    await refused(
        SettingsError, "different model: memory=None", resume=True, model=Model(memory="gru")
    )
    await refused(SettingsError, "is for observations", "CartPole-v1", resume=True)
    with pytest.raises(CheckpointError, match="holds another run"):
        replace(Checkpoint.read(other), about={}).write(folder)
    (folder / "settings.json").write_text('{"format_version": 2}')
    await refused(CheckpointError, "format 2.*upgrade", resume=True)
    (folder / "latest.safetensors").write_bytes(other.read_bytes()[:-9])
    await refused(CheckpointError, "damaged", resume=True)
    (folder / "latest.safetensors").unlink()
    await refused(SettingsError, "no latest.safetensors", resume=True)


def test_a_run_killed_at_any_moment_resumes(tmp_path):
    """Saving never pauses here, and every other kill waits for a file that is half written."""
    folder, rng, trained, mid_save = tmp_path / "run", random.Random(0), 0, 0
    command = ["-m", "asyncrl", "train", "tests.toys:Counter", "--run-dir", folder, "--resume"]
    command += [
        "--hidden",
        "256",
        "256",
        "--batch-size",
        "64",
        "--epochs",
        "1",
        "--actors",
        "2",
        "--processes",
        "0",
    ]
    command += ["--checkpoint-interval", "0.001", "--interval", "0.001", "--evaluate-every", "64"]
    for attempt in range(4):
        with start_python(tmp_path, *command) as process:
            assert f"trained_steps={trained} " in process.stderr.readline()
            time.sleep(rng.uniform(0, 0.6) if attempt else 0)
            while attempt % 2:
                process.send_signal(signal.SIGSTOP)
                while psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                    pass
                if any(folder.glob(".*partial")):
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(rng.uniform(0, 0.005))
            process.kill()
        mid_save += any(folder.glob(".*partial"))
        if (folder / "latest.safetensors").exists():
            earlier, trained = trained, Checkpoint.read(folder).about["trained_steps"]
            assert trained >= earlier
    assert mid_save >= 2
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 12')
    with start_python(tmp_path, *command, "--steps", trained + 64) as process:
        assert process.communicate()[0].startswith(f"Stopped after {trained + 64:,} steps")
    assert len(contents(folder)) == 4
    logged = [row["trained_steps"] for row in RunFolder(folder).read_metrics()]
    assert (logged, logged[-1]) == (sorted(logged), trained + 64)


class Moody(Counter):
    """Pays what the options say."""

    def reset(self, *, seed=None, options=None):
        self.pay = (options or {}).get("pay", 0)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


async def test_the_best_checkpoint_is_the_best_evaluated_also_across_a_resume(tmp_path):
    options = {"run_dir": tmp_path, "resume": True, "logging": Logging(evaluate_every=64), **SMALL}
    for pays in ((1, 3, 2), (1,)):
        async with Trainer(Moody, QUICK, **options) as trainer:
            for pay in pays:
                await trainer.configure_envs(pay=pay)
                training = asyncio.create_task(trainer.run())
                while trainer.stats().evaluation_return != 5 * pay:
                    await asyncio.sleep(0)  # so that it stops before the checkpoint is written
                trainer.stop()
                await training
        best = Checkpoint.read(tmp_path / "best.safetensors")
        assert best.about["score"] == {"evaluated": True, "mean_return": 15}
        assert best.version < Checkpoint.read(tmp_path).version


async def test_a_run_that_reaches_its_limit_ends_with_an_evaluation(tmp_path):
    options = {"run_dir": tmp_path, "logging": Logging(evaluate_every=10**6), **SMALL}
    async with Trainer(Moody, QUICK, **options) as trainer:
        for pay in (1, 2):
            await trainer.configure_envs(pay=pay)
            assert (await trainer.run(steps=64)).evaluation_return == 5 * pay
    assert Checkpoint.read(tmp_path / "best.safetensors").about["trained_steps"] == 128


async def test_a_stuck_callback_cannot_hold_up_a_cancellation():
    logging = Logging(interval=0.01, callbacks=[lambda stats: asyncio.sleep(1000)])
    async with Trainer(Counter, logging=logging, limits=Limits(grace=0.1), **SMALL) as trainer:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(trainer.run(), 0.2)


async def test_learning_goes_on_during_a_periodic_evaluation():
    built = []

    def make():
        built.append(None)
        is_evaluating = len(built) > 1 + 4
        return Slow(Counter(), lambda: asyncio.sleep(1000 * is_evaluating))

    async with Trainer(make, QUICK, logging=Logging(evaluate_every=1), **SMALL) as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: len(built) == 1 + 4 + 10)
        updates = trainer.stats().updates
        await until(lambda: trainer.stats().updates > updates + 20)
        trainer.stop()
        assert (await training).evaluation_return is None


async def test_metrics_reach_the_folder_tensorboard_and_callbacks(tmp_path):
    seen = []

    async def slow(stats):
        with trainer.metrics.timer("nap"):
            await asyncio.sleep(0.01)
        trainer.metrics.count("calls")
        trainer.metrics.event("three", np.float32(3))
        return np.int64(stats.updates) < 5  # False ends the run

    logging = Logging(interval=0.02, tensorboard=True, callbacks=[slow, seen.append])
    async with Trainer(Counter, QUICK, run_dir=tmp_path, logging=logging, **SMALL) as trainer:
        stats = await trainer.run()
    assert seen[-1].trained_steps == stats.trained_steps
    last = RunFolder(tmp_path).read_metrics()[-1]
    assert (last["user/calls"], last["user/three"]) == (len(seen) - 1, 3)
    assert (last["user/nap"] > 0.009, last["train/entropy"]) == (True, stats.metrics["entropy"])
    event = EventAccumulator(str(tmp_path)).Reload().Scalars("mean_return")[-1]
    assert (event.step, event.value) == (stats.trained_steps, pytest.approx(stats.mean_return))
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert (settings["format_version"], settings["algorithm"]["batch_size"]) == (1, 64)


async def test_a_callback_that_raises_ends_the_run_with_its_checkpoint(tmp_path):
    logging = Logging(interval=0.02, callbacks=[lambda stats: (stats.updates and 1 / 0) or None])
    async with Trainer(Counter, QUICK, run_dir=tmp_path, logging=logging, **SMALL) as trainer:
        with pytest.raises(ZeroDivisionError):
            await trainer.run()
    assert Checkpoint.read(tmp_path).about["trained_steps"] == trainer.stats().trained_steps


def test_weights_and_biases_gets_the_metrics_offline(tmp_path):
    source = """
        import asyncrl
        from tests.toys import Counter

        agent = asyncrl.PPOAgent(env=Counter(), run_dir="run", use_wandb=True)
        agent.train(600, progress=False)
    """
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    run_script(tmp_path, source, env=offline | folders)
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(name in log.read_bytes() for name in (b"train/entropy", b"gae_lambda", b"1024"))


async def test_an_endless_episode_takes_no_more_memory_as_it_goes_on():
    def make():
        wide = Box(0, np.inf, (255,), np.float64)
        return TransformObservation(Counter(length=10**9), lambda x: x.repeat(85), wide)

    me, model = psutil.Process(), Model(memory="gru", memory_size=8, hidden=())
    before, algorithm = set(me.children(recursive=True)), IMPALA(rollout_length=4, batch_size=256)
    options = {"model": model, "processes": 1, "envs_per_actor": 64}
    async with Trainer(make, algorithm, **options) as trainer:
        sizes = []
        for steps in (10_000, 30_000):  # the second brings 60 MB of observations
            await trainer.run(steps=steps)
            sizes.append(
                sum(child.memory_info().rss for child in set(me.children(recursive=True)) - before)
            )
    assert sizes[1] - sizes[0] < 20e6
