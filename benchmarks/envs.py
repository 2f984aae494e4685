"""The environments that every library steps."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import uvloop

from benchmarks.job import Job

MEDIAN_LATENCY = 0.010
LATENCY_SIGMA = 1.0
MEAN_LATENCY = MEDIAN_LATENCY * math.exp(LATENCY_SIGMA**2 / 2)

IS_OLD_GYMNASIUM = gym.__version__.startswith("0.")


DICT_CARTPOLE, BLIND_CARTPOLE, PONG = "Dict CartPole", "CartPole without velocities", "ALE/Pong-v5"
WIDE_CARTPOLE = "CartPole seen through {} sensors"
SPREAD, SPREAD_AGENTS = "MPE simple_spread", 3


class Sensors(gym.ObservationWrapper):
    """Observes fixed, random mixtures of the state."""

    def __init__(self, env: gym.Env, count: int) -> None:
        super().__init__(env)
        shape = (*env.observation_space.shape, count)
        self._mixtures = np.random.default_rng(0).standard_normal(shape, np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (count,))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation.dot(self._mixtures)


def make_env(env_id: str) -> Any:
    if env_id == SPREAD:
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env(N=SPREAD_AGENTS)
    if wide := re.fullmatch(WIDE_CARTPOLE.format(r"(\d+)"), env_id):
        return Sensors(make_env("CartPole-v1"), int(wide[1]))
    if env_id == DICT_CARTPOLE:
        part = gym.spaces.Box(-np.inf, np.inf, (2,))
        return gym.wrappers.TransformObservation(
            make_env("CartPole-v1"),
            lambda x: {"cart": x[:2], "pole": x[2:], "side": int(x[2] > 0)},
            gym.spaces.Dict(cart=part, pole=part, side=gym.spaces.Discrete(2)),
        )
    if env_id == BLIND_CARTPOLE:
        space = gym.spaces.Box(-np.inf, np.inf, (2,))
        return gym.wrappers.TransformObservation(make_env("CartPole-v1"), lambda x: x[::2], space)
    if env_id == PONG:
        frames = gym.make(f"ale_py:{PONG}", frameskip=1, disable_env_checker=True)
        stack = gym.wrappers.FrameStack if IS_OLD_GYMNASIUM else gym.wrappers.FrameStackObservation
        return stack(gym.wrappers.AtariPreprocessing(frames), 4)
    return gym.make(env_id, disable_env_checker=True)


def _draw_latencies() -> Iterator[float]:
    """Drawn in blocks, because the ceiling assumes that waiting takes no CPU time."""
    rng = np.random.default_rng()
    while True:
        yield from rng.lognormal(math.log(MEDIAN_LATENCY), LATENCY_SIGMA, 1024).tolist()


_latencies = _draw_latencies()


class SlowEnv:
    """An env whose every step waits a log-normal time, as a call to a remote service does."""

    def __init__(self, env_id: str) -> None:
        self.env = make_env(env_id)
        self.observation_space = self.env.observation_space
        self.action_space = self.env.action_space

    async def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        return self.env.reset(seed=seed, options=options)

    async def step(self, action: Any) -> tuple:
        await asyncio.sleep(next(_latencies))
        return self.env.step(action)

    async def close(self) -> None:
        self.env.close()


class Steps(NamedTuple):
    """One step of each env. Where an episode ended, `observations` starts the next."""

    observations: Any  # an array, or a dict of them
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: dict[int, np.ndarray]


class EnvBatch:
    """Envs stepped together, as the peers need them. Slow ones wait concurrently."""

    def __init__(self, env_id: str, size: int, slow: bool, threaded: bool = False) -> None:
        self._slow_envs = [SlowEnv(env_id) for _ in range(size)] if slow and not threaded else []
        self._threads = ThreadPoolExecutor(size) if slow and threaded else None
        self._envs = [e.env for e in self._slow_envs] or [make_env(env_id) for _ in range(size)]
        self._loop = uvloop.new_event_loop()
        self.observation_space = self._envs[0].observation_space
        self.action_space = self._envs[0].action_space

    def reset(self, seed: int) -> Any:
        return _stacked([env.reset(seed=seed + i)[0] for i, env in enumerate(self._envs)])

    def step(self, actions: np.ndarray) -> Steps:
        # Each side gets the kind of integer that its Gymnasium checks faster.
        given = actions.tolist() if IS_OLD_GYMNASIUM else actions
        pairs = zip(self._slow_envs or self._envs, given, strict=True)
        if self._threads is None:
            results: list[Any] = [env.step(action) for env, action in pairs]
        else:
            results = list(self._threads.map(_step_slowly, pairs, _latencies))
        if self._slow_envs:
            results = self._loop.run_until_complete(_gather(results))

        observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
        following, final_observations = list(observations), {}
        terminated, truncated = np.array(terminated), np.array(truncated)
        for i in np.flatnonzero(terminated | truncated).tolist():
            final_observations[i] = observations[i]
            following[i] = self._envs[i].reset()[0]
        rewards = np.array(rewards, dtype=np.float32)
        return Steps(_stacked(following), rewards, terminated, truncated, final_observations)

    def close(self) -> None:
        self._loop.close()


class NativeBatch:
    """Gymnasium's CartPole in numpy. The step after an episode's end is its reset."""

    def __init__(self, env_id: str, size: int) -> None:
        self._env = gym.make_vec(
            env_id, size, "custom" if IS_OLD_GYMNASIUM else "vector_entry_point"
        )
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space
        self.close = self._env.close

    def reset(self, seed: int) -> np.ndarray:
        return self._env.reset(seed=seed)[0]

    def step(self, actions: np.ndarray) -> Steps:
        observations, rewards, terminated, truncated, _ = self._env.step(actions)
        ended = np.flatnonzero(terminated | truncated).tolist()
        return Steps(
            observations, rewards, terminated, truncated, {i: observations[i] for i in ended}
        )


class TeamBatch:
    """Multi-agent envs whose agents end together. Each agent is a row, and all share a policy."""

    def __init__(self, env_id: str, size: int) -> None:
        self._envs = [make_env(env_id) for _ in range(size // SPREAD_AGENTS)]
        self._agents = self._envs[0].possible_agents
        self.observation_space = self._envs[0].observation_space(self._agents[0])
        self.action_space = self._envs[0].action_space(self._agents[0])

    def reset(self, seed: int) -> np.ndarray:
        return self._rows(env.reset(seed=seed + i)[0] for i, env in enumerate(self._envs))

    def step(self, actions: np.ndarray) -> Steps:
        teams = zip(self._envs, actions.reshape(len(self._envs), -1), strict=True)
        results = [env.step(dict(zip(self._agents, own, strict=True)))[:4] for env, own in teams]
        reached, rewards, terminated, truncated = map(self._rows, zip(*results, strict=True))
        following = self._rows(
            result[0] if env.agents else env.reset()[0]
            for env, result in zip(self._envs, results, strict=True)
        )
        final = {i: reached[i] for i in np.flatnonzero(terminated | truncated).tolist()}
        return Steps(following, rewards.astype(np.float32), terminated, truncated, final)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _rows(self, teams: Iterable[dict]) -> np.ndarray:
        return np.array([team[agent] for team in teams for agent in self._agents])


def batch_for(job: Job) -> EnvBatch | NativeBatch | TeamBatch:
    if job.native or job.env_id == SPREAD:
        return (NativeBatch if job.native else TeamBatch)(job.env_id, job.envs)
    return EnvBatch(job.env_id, job.envs, job.slow, job.threaded)


def _step_slowly(pair: tuple[gym.Env, Any], latency: float) -> tuple:
    env, action = pair
    time.sleep(latency)
    return env.step(action)


def _stacked(observations: list) -> Any:
    if isinstance(observations[0], dict):
        return {key: np.array([each[key] for each in observations]) for key in observations[0]}
    return np.array(observations)


async def _gather(steps: Iterable[Awaitable[tuple]]) -> list[tuple]:
    return await asyncio.gather(*steps)
