"""Exactly N episodes of one frozen policy."""

import asyncio
import statistics
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.adapters import Envs, Options
from asyncrl.envs.board import Board
from asyncrl.envs.pool import Lease
from asyncrl.envs.source import EnvSource, in_time
from asyncrl.errors import EnvError, require_int
from asyncrl.models.policy import Policy
from asyncrl.serving.async_policy import OwnPolicy
from asyncrl.serving.runner import INLINE_SECONDS
from asyncrl.tasks import natively, task_group

T = TypeVar("T")

MAX_EPISODE_STEPS = 200_000


@dataclass(frozen=True)
class Evaluation:
    """The episodes that one snapshot played, in the order of their seeds."""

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
    options: Options = field(default_factory=dict)
    leases: Sequence[Lease] = ()  # if the envs come from a pool, one for each
    cut: bool = False  # whether an overlong episode is scored as it stands, or is an error
    step_deadline: float | None = None  # seconds, for an async env

    def __post_init__(self) -> None:
        require_int("episodes", self.episodes)
        require_int("seed", self.seed, 0)
        if self.source.spaces != (spaces := self.policy.spaces):
            raise EnvError(
                f"env {self.source.name} has {self.source.spaces}, but the policy is for {spaces}"
            )

    async def run(self, inline_seconds: float = INLINE_SECONDS) -> Evaluation:
        source, model = self.source, self.policy.model
        envs = min(self.envs, self.episodes)
        rows = source.size or (1 if source.is_async else len(self.leases) or envs)  # per worker
        at_once = 1 if source.is_team else rows  # a worker's episodes
        builds = source.builds(rows)
        workers = len(self.leases) // builds if self.leases else max(envs // at_once, 1)

        layout = model.layout(replace(source.spaces, state_space=None))
        # A policy of its own, so that it shares no network with those that go on training.
        server = OwnPolicy(Policy(layout.spaces, model, self.policy.weights), seed=self.seed)
        server.runner.inline_seconds = inline_seconds
        returns, lengths = np.zeros(self.episodes), np.zeros(self.episodes, int)
        rounds = iter(range(0, self.episodes, at_once))  # shared: a worker takes the next when free

        async def work(leases: Sequence[Lease]) -> None:
            board = Board(layout, rows)
            async with source.open(board, range(rows), self.options, leases) as envs:
                for first in rounds:
                    mine = slice(first, first + at_once)
                    await self._in_time(envs.reset(int(self.seed) + first, self.episodes - first))
                    await self._play(envs, board, server, returns[mine], lengths[mine])

        async with task_group() as group:
            for worker in range(workers):
                group.start_soon(natively, partial(work, self.leases[worker * builds :][:builds]))
                await asyncio.sleep(0)  # building an env takes the loop's time
        return Evaluation(
            returns.tolist(), lengths.tolist(), statistics.fmean(returns), self.version
        )

    async def _play(
        self, envs: Envs, board: Board, server: OwnPolicy, returns: Array, lengths: Array
    ) -> None:
        """Play one episode in each of the first `len(returns)` rows, or one of a whole team.

        A team's return is the mean of its agents'.
        """
        is_team, playing = self.source.is_team, np.arange(len(returns))
        agents = 0  # that have left the team's episode
        for length in range(1, MAX_EPISODE_STEPS + 1):
            is_over = await self._step(envs, board, server)
            steps = board.take(board.outcome.nonzero()[0] if is_team else playing)
            steps.require_usable(board.layout)
            returns[playing] += steps.reward.sum() if is_team else steps.reward
            lengths[playing] = length
            if is_team:
                agents += int(steps.ended.sum())
            else:
                playing = playing[~steps.ended]
            if is_over if is_team else not len(playing):
                break
        else:
            if not self.cut:
                raise EnvError(
                    f"env {self.source.name}: an evaluation episode passed {MAX_EPISODE_STEPS} "
                    "steps; give the env a time limit (gymnasium.wrappers.TimeLimit)"
                )
            agents += int((~steps.ended).sum())
        if is_team:
            returns /= agents

    async def _step(self, envs: Envs, board: Board, server: OwnPolicy) -> bool:
        rows = len(board.observation)
        batch, mine = await server.ask(
            board.layout.split(board.observation), not self.deterministic
        )
        if batch.state is not None:
            board.remember(np.arange(rows), batch.state[mine])
        actions = batch.actions[mine if self.source.batch_shape(rows) else mine.start]
        return envs.finish(await self._in_time(envs.step(actions)))

    async def _in_time(self, call: Awaitable[T]) -> T:
        if self.step_deadline is None or not self.source.is_async:
            return await call
        return await in_time(call, self.source.name, self.step_deadline)
