"""asyncrl, through its public API."""

import asyncio
import time
from array import array
from functools import partial

import gymnasium
import numpy as np
import uvloop

import asyncrl
from benchmarks.envs import SlowEnv, make_env
from benchmarks.job import Job
from benchmarks.recorder import Recorder

POLL_INTERVAL = 0.025
TIMER_INTERVAL = 0.001
CURVE_POINTS = 100


def scheduled(value: object) -> object:
    """A preset's schedule is a table, whose keys are text."""
    if not isinstance(value, dict):
        return value
    return asyncrl.Schedule({int(steps): rate for steps, rate in value.items()})


def make_trainer(job: Job) -> asyncrl.Trainer:
    names = ("rollout_length", "batch_size", "minibatch_size", "epochs")
    sizes = {name: getattr(job, name) for name in names if getattr(job, name) is not None}
    options = {name: scheduled(value) for name, value in job.options.items()}
    algorithm = getattr(asyncrl, job.algo.upper())(**sizes, **options)
    model = asyncrl.Model(hidden=job.hidden, memory="lstm" if job.lstm else None)
    env = partial(SlowEnv if job.slow else make_env, job.env_id)
    options = {"processes": job.processes, "device": job.device, "seed": job.seed}
    if job.envs is not None:
        actors = job.actors or (job.envs if job.slow else job.processes or 1)
        options |= {"actors": actors, "envs_per_actor": job.envs // actors}
        if job.native:
            env = partial(gymnasium.make_vec, job.env_id, job.envs // actors)
    return asyncrl.Trainer(env, algorithm, model=model, **options)


async def save_snapshot(trainer: asyncrl.Trainer, recorder: Recorder) -> None:
    with recorder.snapshot(".safetensors") as path:
        await trainer.save(path)


async def follow(trainer: asyncrl.Trainer, recorder: Recorder, training: asyncio.Task) -> None:
    due = 0.0
    while not training.done():
        await asyncio.sleep(POLL_INTERVAL)
        stats = trainer.stats()
        if recorder.record(stats.trained_steps if recorder.job.algo == "ppo" else stats.updates):
            await save_snapshot(trainer, recorder)
        if recorder.job.steps and stats.trained_steps >= due:
            recorder.note_return(stats.trained_steps, stats.mean_return)
            due += recorder.job.steps / CURVE_POINTS
        if recorder.should_stop:
            trainer.stop()


async def probe_loop(recorder: Recorder, training: asyncio.Task) -> None:
    """Save when each tick of a timer was set, and how late it fired."""
    ticks = array("d")  # gives the garbage collector nothing to walk
    while not training.done():
        start = time.monotonic()
        await asyncio.sleep(TIMER_INTERVAL)
        ticks.extend((start, time.monotonic() - start - TIMER_INTERVAL))
    np.save(recorder.folder.lateness_file, np.reshape(ticks, (-1, 2)))


async def train(recorder: Recorder) -> None:
    job = recorder.job
    async with make_trainer(job) as trainer, asyncio.TaskGroup() as tasks:
        training = tasks.create_task(trainer.run(steps=job.steps, until_return=job.until_return))
        tasks.create_task(follow(trainer, recorder, training))
        if job.probe_loop:
            tasks.create_task(probe_loop(recorder, training))
        stats = await training
        recorder.note_return(stats.trained_steps, stats.mean_return)
        if stats.solved or job.steps:
            await save_snapshot(trainer, recorder)
        if stats.solved:
            recorder.folder.solved_file.touch()


def main() -> None:
    recorder = Recorder.from_command_line()
    run = uvloop.run if recorder.job.uvloop else asyncio.run
    run(train(recorder))


if __name__ == "__main__":
    main()
