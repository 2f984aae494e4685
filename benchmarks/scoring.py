"""One evaluator, and one set of episodes, for every library's snapshots."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.envs import make_env
from benchmarks.mlp import Mlp

EPISODES = 100
FIRST_SEED = 1_000_000  # far from any seed used in training


@dataclass(frozen=True)
class Task:
    goal: float  # the mean return that counts as solved
    best: float  # no episode returns more


TASKS = {
    "CartPole-v1": Task(goal=475, best=500),
    "Acrobot-v1": Task(goal=-100, best=0),
    "Pendulum-v1": Task(goal=-200, best=0),
}


def task_of(env_id: str) -> str:
    return "CartPole-v1" if env_id.startswith("CartPole") else env_id


def solves(snapshot: Path, env_id: str) -> bool:
    goal = TASKS[task_of(env_id)].goal
    return score(snapshot, env_id, give_up_below=goal) >= goal


def score(snapshot: Path, env_id: str, give_up_below: float = -math.inf) -> float:
    """The mean greedy return, or minus infinity once it can't reach `give_up_below`."""
    act = _load(snapshot)
    best = TASKS.get(task_of(env_id), Task(goal=math.inf, best=math.inf)).best
    envs = [make_env(env_id) for _ in range(EPISODES)]
    observations = np.array([env.reset(seed=FIRST_SEED + i)[0] for i, env in enumerate(envs)])
    returns = np.zeros(EPISODES)
    playing = np.ones(EPISODES, dtype=bool)
    while playing.any():
        for i, action in zip(np.flatnonzero(playing), act(observations[playing]), strict=True):
            observations[i], reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += reward
            playing[i] = not (terminated or truncated)
        if np.where(playing, best, returns).mean() < give_up_below:
            return -math.inf
    return float(returns.mean())


def _load(snapshot: Path) -> Callable[[np.ndarray], np.ndarray]:
    if snapshot.suffix == ".npz":
        return Mlp.load(snapshot).act

    import asyncrl  # here, so that the peers can be measured without it

    policy = asyncrl.load(snapshot)
    return lambda observations: policy.act(observations)[0]
