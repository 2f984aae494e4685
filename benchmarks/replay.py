"""The replay buffer alone: its time to take in and to sample, and its memory, as it grows.

Run it as `python -m benchmarks.replay`. Each row is measured in a fresh process.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from statistics import median

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete
from numpy.lib.stride_tricks import sliding_window_view

from asyncrl import Model
from asyncrl.cluster.process import KEEP_ALL_MEMORY
from asyncrl.envs.spaces import Spaces
from asyncrl.learning.memory import free_bytes
from asyncrl.learning.replay import Replay
from asyncrl.learning.transitions import n_step_transitions
from asyncrl.wire.segments import Segments

ENVS, PUSH, EPISODE = 8, 32, 31 * 32
BATCH, N_STEP, DRAWS = 256, 3, 200
SPACES = {"17 floats": Box(-1, 1, (17,)), "4x84x84 stack": Box(0, 255, (4, 84, 84), np.uint8)}


def pushed(space: Box, start: int, frames: np.ndarray) -> Segments:
    """A segment from each env. `frames` goes round, so that stacks go on between segments."""
    if len(space.shape) == 1:
        seen = frames[np.arange(PUSH + 1) % PUSH]
    else:
        run = frames[np.arange(PUSH + len(space.low)) % PUSH]
        seen = np.moveaxis(sliding_window_view(run, len(space.low), 0), -1, 1)
    steps = np.zeros(ENVS * PUSH)
    return Segments(
        observation=np.concatenate([np.ascontiguousarray(seen[:-1])] * ENVS),
        action=steps.astype(np.int64),
        log_prob=steps,
        version=steps,
        reward=steps,
        terminated=steps.astype(bool),
        stream=np.arange(ENVS),
        start=np.full(ENVS, start),
        length=np.full(ENVS, PUSH),
        truncated=np.full(ENVS, (start + PUSH) % EPISODE == 0),
        next_observation=np.array([seen[-1]] * ENVS),
    )


def measure(name: str, prioritized: bool, steps: int) -> str:
    space, rng = SPACES[name], np.random.default_rng(0)
    samples = np.array([space.sample() for _ in range(PUSH)])
    frames = samples if len(space.shape) == 1 else samples[:, 0]
    layout = Model().layout(Spaces(space, Discrete(2)))
    before = psutil.Process().memory_info().rss
    replay = Replay(layout, steps, 0.6 if prioritized else None, free_bytes(), 0)

    adding, sampling = [], []
    for start in range(0, int(1.2 * steps / ENVS), PUSH):  # the last sixth replaces older steps
        segments = pushed(space, start, frames)
        started = time.perf_counter()
        replay.add(segments)
        adding.append((time.perf_counter() - started) / len(segments))
    for _ in range(DRAWS):
        errors, started = rng.exponential(size=BATCH), time.perf_counter()
        [places] = replay.sample(1, BATCH)
        n_step_transitions(replay.windows(places, N_STEP), 0.99)
        if replay.priorities is not None:
            replay.priorities.set_errors(places, errors)
        sampling.append(time.perf_counter() - started)

    held = psutil.Process().memory_info().rss - before
    cells = (
        name,
        "prioritised" if prioritized else "uniform",
        f"{steps:,}",
        f"{median(adding[-len(adding) // 6 :]) * 1e6:.1f}",
        f"{median(sampling) * 1e6:,.0f}",
        f"{held / 1e6:,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    os.environ.update(KEEP_ALL_MEMORY)  # the learner's allocator settings
    print(f"| Observation | Sampling | Steps | µs to add one | µs per batch of {BATCH} | MB |")
    print("|---" * 6 + "|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case in product(SPACES, (False, True), (100_000, 1_000_000)):
            print(pool.submit(measure, *case).result(), flush=True)


if __name__ == "__main__":
    main()
