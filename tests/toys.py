"""Tiny envs, and helpers that the tests share."""

import asyncio
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

ROOT = Path(__file__).parent.parent


@dataclass
class Census:
    """What a family of envs saw, by its own count."""

    steps: int = 0
    resets: int = 0
    built: int = 0
    closed: int = 0
    seeds: list = field(default_factory=list)


class Counter(gymnasium.Env):
    """Observes [seed, steps so far, steps into the episode], through one reused buffer.

    The reward numbers the step. Episodes last `length` steps, and end in turn by termination and
    by truncation.
    """

    observation_space = Box(0, np.inf, (3,), np.float64)
    action_space = Discrete(2)

    def __init__(self, census=None, length=5):
        self.census = census or Census()
        self.census.built += 1
        self.length = length
        self.buffer = np.zeros(3)

    def reset(self, *, seed=None, options=None):
        self.census.resets += 1
        if seed is not None:
            self.census.seeds.append(seed)
            self.buffer[:2] = seed, 0
        self.buffer[2] = 0
        return self.buffer, {}

    def step(self, action):
        assert self.buffer[2] < self.length, "stepped after the episode's end"
        self.census.steps += 1
        self.buffer[1:] += 1
        ended, odd = self.buffer[2] == self.length, self.buffer[1] // self.length % 2 == 1
        return self.buffer, self.buffer[1], bool(ended and odd), bool(ended and not odd), {}

    def close(self):
        self.census.closed += 1


class Slow:
    """An async env that awaits `wait()` before each step of `env`."""

    def __init__(self, env, wait=lambda: asyncio.sleep(0.001)):
        self.env, self.wait = env, wait
        self.observation_space, self.action_space = env.observation_space, env.action_space

    async def reset(self, **arguments):
        return self.env.reset(**arguments)

    async def step(self, action):
        await self.wait()
        return self.env.step(action)

    async def close(self):
        self.env.close()


class Faulty(Counter):
    """Passes the result of its step number `at` through `fault`."""

    def __init__(self, fault, at=40, census=None):
        super().__init__(census)
        self.fault, self.at = fault, at

    def step(self, action):
        result = super().step(action)
        return self.fault(*result) if self.buffer[1] == self.at else result


class Recall(gymnasium.Env):
    """Shows a cue, then nothing. The last step pays for naming the cue, and for aiming by it.

    A third of the 6 buttons are masked at each step, never the right one, and pressing one fails.
    """

    observation_space = Dict(cue=Discrete(4), time=Box(0, 9, (1,)))
    action_space = Dict(button=Discrete(6, start=1), aim=Box(-3, 3, (1,)))

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(3)), 0
        return self.observe()

    def observe(self):
        self.allowed = np.ones(6, np.int8)
        self.allowed[self.np_random.choice(np.delete(np.arange(6), self.cue), 2, False)] = 0
        observation = {"time": np.float32([self.time]), "cue": 3 if self.time else self.cue}
        return observation, {"action_mask": {"button": self.allowed}}

    def step(self, action):
        assert has_own_form(self.action_space, action)
        assert self.allowed[action["button"] - 1]
        ended, self.time = self.time == self.delay, self.time + 1
        closeness = 1 - abs(action["aim"][0] - 2 * (self.cue - 1)) / 4
        reward = ended * ((action["button"] - 1 == self.cue) + closeness) / 2
        observation, info = self.observe()
        return observation, reward, ended, False, info


def has_own_form(space, action):
    """Whether it is in the space, with the type, shape and dtype that the space's samples have."""
    if isinstance(space, Dict):
        own = type(action) is dict and list(action) == list(space)
        return own and all(has_own_form(space[key], action[key]) for key in space)
    if isinstance(space, Tuple):
        own = type(action) is tuple and len(action) == len(space)
        return own and all(map(has_own_form, space, action))
    is_scalar = isinstance(space, Discrete)
    return (
        isinstance(action, np.integer if is_scalar else np.ndarray)
        and (action.shape, action.dtype) == (space.shape, space.dtype)
        and space.contains(action)
    )


def play(policy, env, seed):
    """The return of one greedy episode, by the calls that a user would make."""
    (observation, info), state, total, ended = env.reset(seed=seed), None, 0, False
    while not ended:
        action, state = policy.act(observation, state=state, action_mask=info.get("action_mask"))
        observation, reward, terminated, truncated, info = env.step(action)
        total, ended = total + reward, terminated or truncated
    return total


def balances(stats):
    parts = stats.trained_steps + stats.pending_steps + stats.dropped_steps + stats.lost_steps
    return stats.steps == parts


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def start_script(folder, source, **options):
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    return start_python(folder, script, **options)


def start_python(folder, *arguments, **options):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **options.pop("env", {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen(
        [sys.executable, "-u", *map(str, arguments)],
        cwd=folder,
        env=variables,
        text=True,
        **options,
    )


def run_script(folder, source, **options):
    """The output of a script that must succeed without a word on standard error."""
    with start_script(folder, source, **options) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, ""), (process.returncode, errors)
    return output
