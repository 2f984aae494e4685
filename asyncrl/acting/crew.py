"""All the actors on one event loop, with their policy server and their link to the learner."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn, Self

import anyio
from anyio.abc import TaskGroup

from asyncrl.acting.config import CrewConfig
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.envs.pool import Lease
from asyncrl.models.policy import Policy
from asyncrl.remote.central import BATCH_ROWS
from asyncrl.reporting.stats import CrewReport
from asyncrl.serving.async_policy import LearnedPolicy
from asyncrl.tasks import task_group
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.sharing import SharingConnection
from asyncrl.wire.weights import PolicyState

MOST_FAULTS_REPORTED, LONGEST_FAULT = 100, 300


class Crew(ABC):
    def __init__(self, config: CrewConfig, group: TaskGroup) -> None:
        self._config = config
        self._group = group
        # It has no weights until `connect` returns, and nothing acts before that.
        policy = Policy(config.source.spaces, config.model, weights={})
        self.policy = LearnedPolicy(
            policy, BATCH_ROWS if config.index else 128, seed=config.seed - 1
        )
        self._route = Route(None)
        self.connection = Connection(None, self._wake)
        if config.central is None:
            self.connection = SharingConnection(self._adopt, self._wake, config.folder)
        self._uplink = self.connection.uplink
        self._uplink.lockstep = config.lockstep
        self._evaluations = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, config: CrewConfig) -> AsyncIterator[Self]:
        async with task_group() as group:
            yield cls(config, group)
            group.cancel_scope.cancel()

    @property
    def snapshot(self) -> tuple[Policy, int]:
        """The newest policy that has arrived here, and its version."""
        runner = self.policy.runner
        assert isinstance(runner.policy, Policy)
        return runner.policy, runner.version

    async def connect(self, route: Route, identity: bytes) -> None:
        """Join the learner, and wait for its first weights."""
        self._route = route
        self._group.start_soon(self.connection.serve, route, identity)
        if self._config.central is None:
            await self.wait_for_version(0)

    async def reroute(self, route: Route) -> None:
        self._route.follow(route)

    def keep_fresh(self) -> None:
        """Ask for new weights at once from now on, even with no actors."""
        self._uplink.is_serving = True

    async def wait_for_version(self, version: int) -> None:
        while (held := self._uplink.version) < version:
            self._uplink.hello()
            await self.connection.wait_until(lambda: self._uplink.version > held)

    async def resume(self) -> None:
        self._uplink.holding = False
        self._uplink.send_due()
        self._wake()

    async def pause(self, deliver: bool) -> CrewReport:
        """Stop acting. If `deliver`, empty the outbox too.

        Nothing more is sent until `resume`, so the report stays in step with the learner's.
        """
        self._uplink.holding = True
        if deliver:
            self._uplink.send_all()
            await self.connection.wait_until(lambda: not self._uplink.unacknowledged_steps)
        return await self.report()

    async def evaluate(self, job: EvaluationJob) -> Evaluation:
        self._evaluations += 1
        try:
            return await self._evaluate(job)
        finally:
            self._evaluations -= 1

    async def wait_for_evaluations(self) -> None:
        """Return when their envs are closed, even those of one that was cancelled."""
        while self._evaluations:
            await anyio.sleep(0.001)

    @abstractmethod
    async def scale(self, actors: int, leases: Sequence[Lease] | None = None) -> None:
        """Return when the new actors' envs are built, or the leavers' envs closed."""

    @abstractmethod
    async def report(self) -> CrewReport: ...

    @abstractmethod
    async def wait_for_fault(self) -> NoReturn:
        """Raise the error that stops this crew for good, once there is one."""

    @abstractmethod
    async def raise_fault(self) -> None:
        """That error, if there is one."""

    @abstractmethod
    async def raise_latest_fault(self) -> None:
        """Raise what an actor last failed with, and give all a fresh start."""

    @abstractmethod
    async def _evaluate(self, job: EvaluationJob) -> Evaluation: ...

    @abstractmethod
    def _wake(self) -> None:
        """There may be new credit."""

    def _adopt(self, state: PolicyState) -> None:
        runner = self.policy.runner
        runner.policy, runner.version = self.snapshot[0].with_weights(state.weights), state.version
