"""Exactly N episodes of one frozen policy."""

import asyncio
import statistics
from dataclasses import dataclass, field

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.adapters import Envs
from asyncrl.envs.board import Board
from asyncrl.envs.source import EnvSource
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import EnvError, require_int
from asyncrl.models.policy import Policy
from asyncrl.serving.async_policy import LearnedPolicy
from asyncrl.serving.runner import INLINE_SECONDS
from asyncrl.tasks import natively, task_group

MAX_EPISODE_STEPS = 200_000


@dataclass(frozen=True)
class Evaluation:
    returns: list[float] = field(repr=False)  # of raw rewards; episode i was seeded `seed + i`
    lengths: list[int] = field(repr=False)
    mean_return: float
    policy_version: int


@dataclass(frozen=True)
class EvaluationJob:
    """Episode i is the first one after a reset with `seed + i`, and is always played to its end.

    So the episodes are chosen before they start. Taking the first N to finish would favour the
    short ones.
    """

    source: EnvSource
    policy: Policy
    version: int
    episodes: int
    seed: int
    deterministic: bool
    envs: int  # how many to run at once

    def __post_init__(self) -> None:
        require_int("episodes", self.episodes)
        require_int("seed", self.seed, 0)
        spaces = Spaces(self.policy.observation_space, self.policy.action_space)
        if self.source.spaces != spaces:
            raise EnvError(
                f"env {self.source.name} has {self.source.spaces}, but the policy is for {spaces}"
            )

    async def run(self, inline_seconds: float = INLINE_SECONDS) -> Evaluation:
        envs = min(self.envs, self.episodes)
        width = self.source.vector_size or (1 if self.source.is_async else envs)
        server = LearnedPolicy(self.policy, seed=self.seed)
        server.runner.inline_seconds = inline_seconds
        returns, lengths = np.zeros(self.episodes), np.zeros(self.episodes, int)
        rounds = iter(range(0, self.episodes, width))  # shared: a worker takes the next when free

        async def work() -> None:
            board = Board(self.source.spaces.observation_space, width)
            async with self.source.open(board, 0, width) as envs:
                for first in rounds:
                    mine = slice(first, first + width)
                    await envs.reset(int(self.seed) + first, rows=self.episodes - first)
                    await self._play(envs, board, server, returns[mine], lengths[mine])

        async with task_group() as group:
            for _ in range(max(envs // width, 1)):
                group.start_soon(natively, work)
                await asyncio.sleep(0)  # building an env takes the loop's time
        return Evaluation(
            returns.tolist(), lengths.tolist(), statistics.fmean(returns), self.version
        )

    async def _play(
        self, envs: Envs, board: Board, server: LearnedPolicy, returns: Array, lengths: Array
    ) -> None:
        """Play one episode in each of the first `len(returns)` rows."""
        playing = np.arange(len(returns))
        shape = self.source.batch_shape(len(board.observation)) + board.observation.shape[1:]
        for length in range(1, MAX_EPISODE_STEPS + 1):
            observations = board.observation.reshape(shape)
            decision = await server.action(observations, self.deterministic)
            envs.finish(await envs.step(decision.action))
            steps = board.take(playing)
            steps.require_usable(board.space)
            returns[playing] += steps.reward
            lengths[playing] = length
            playing = playing[~steps.ended]
            if not len(playing):
                return
        raise EnvError(
            f"env {self.source.name}: an evaluation episode passed {MAX_EPISODE_STEPS} steps; "
            "give the env a time limit (gymnasium.wrappers.TimeLimit)"
        )
