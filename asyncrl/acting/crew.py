"""All the actors on one event loop, with their policy server and their link to the learner."""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NoReturn, Self

import anyio
from anyio.abc import TaskGroup

from asyncrl.acting.collector import Collector
from asyncrl.acting.config import CrewConfig
from asyncrl.acting.dispatcher import Dispatcher
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.acting.recorder import Recorder
from asyncrl.acting.staff import Staff
from asyncrl.envs.adapters import Options
from asyncrl.envs.board import Board
from asyncrl.envs.pool import Lease
from asyncrl.episodes.desk import Desk
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import Sampler
from asyncrl.options import Limits
from asyncrl.remote.central import BATCH_ROWS, CentralRunner, without_limits
from asyncrl.remote.server import Server
from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import CrewReport
from asyncrl.serving.async_policy import LearnedPolicy
from asyncrl.serving.runner import Runner
from asyncrl.tasks import race, task_group
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.sharing import SharingConnection
from asyncrl.wire.weights import PolicyState

# Rows released per turn of the loop. On the application's loop, its own work comes first.
GUEST_ROWS_PER_TURN = 32
OWN_ROWS_PER_TURN = 1024
MOST_FAULTS_REPORTED, LONGEST_FAULT = 100, 300


class Crew:
    def __init__(self, config: CrewConfig, group: TaskGroup) -> None:
        self._config = config
        self._group = group
        is_guest = config.index == 0
        # It has no weights until `connect` returns, and nothing acts before that.
        policy = Policy(config.source.spaces, config.model, weights={})
        self.policy = LearnedPolicy(policy, 128 if is_guest else BATCH_ROWS, seed=config.seed - 1)
        seed = config.seed + config.index
        self._runner = Runner(policy, Sampler(), seed)  # the actors'
        if config.central is not None:
            self._runner = CentralRunner(policy, seed, config.central, config.unresponsive)
            group.start_soon(self._runner.line.serve)
        if not is_guest:
            self._runner.inline_seconds = self.policy.runner.inline_seconds = math.inf
        self._route = Route(None)
        self.connection = Connection(None, self._wake)
        if config.central is None:
            self.connection = SharingConnection(self._adopt, self._wake, config.folder)
        self._uplink = self.connection.uplink
        self._uplink.lockstep = config.lockstep
        self._metrics = Metrics()
        board = Board(policy.layout, info_keys=config.info_keys, on_info=self._metrics.event)
        recorder = Recorder(self._uplink.put, config.lockstep)
        self._collector = Collector(board, recorder, lambda *bad: self._staff.reject(*bad))
        self._dispatcher: Dispatcher = Dispatcher(
            self._collector,
            self._runner,
            self._uplink,
            config.source.batch_shape(config.width),
            GUEST_ROWS_PER_TURN if is_guest else OWN_ROWS_PER_TURN,
        )
        self._staff: Staff = Staff(
            config, group, self._collector, self._dispatcher, self._uplink.close
        )
        self._evaluations = 0

    @classmethod
    @asynccontextmanager
    async def open(cls, config: CrewConfig) -> AsyncIterator[Self]:
        async with task_group() as group:
            crew = cls(config, group)
            group.start_soon(crew._dispatch)
            if config.source.is_async:
                group.start_soon(crew._staff.enforce_deadline)
            yield crew
            group.cancel_scope.cancel()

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

    async def listen(self, address: str, device: str) -> None:
        """Become the server of central inference. Call this before `connect`."""
        config = self._config
        self._runner.policy = Policy(config.source.spaces, config.model, {}, device)
        self.keep_fresh()
        desk = Desk(self.policy, Limits())

        async def serve() -> None:
            async with Server.open(desk, address, description=without_limits(desk.layout)):
                await anyio.sleep_forever()

        self._group.start_soon(serve)

    async def wait_for_version(self, version: int) -> None:
        while (held := self._uplink.version) < version:
            self._uplink.hello()
            await self.connection.wait_until(lambda: self._uplink.version > held)

    async def wait_for_fault(self) -> NoReturn:
        """Raise the error that stops this crew for good, once there is one."""
        while True:
            await self._staff.failed.wait()
            await self.raise_fault()

    async def raise_fault(self) -> None:
        if self._staff.fatal is not None:
            raise self._staff.fatal

    async def raise_latest_fault(self) -> None:
        """Raise what last made an actor rebuild its envs, and give all a fresh start."""
        latest = next(reversed(self._staff.faults.values()), None)
        self._staff.forgive_all()
        if latest is not None:
            raise latest

    async def scale(self, actors: int, leases: Sequence[Lease] | None = None) -> None:
        """Return when the new actors' envs are built, or the leavers' envs closed."""
        if leases is not None:  # a cancelled call may still be closing their last envs
            await self._staff.resized.wait()
        self._uplink.envs = actors * self._config.width
        self._uplink.hello()
        self._staff.resize(actors, leases)  # which goes on if this call is cancelled
        done = self._staff.resized
        await (race(done.wait, self.wait_for_fault) if actors else done.wait())

    async def sort(self, failing_last: bool) -> list[int]:
        await self._staff.resized.wait()
        return self._staff.sort(failing_last)

    async def configure(self, options: Options) -> None:
        self._staff.options.update(options)

    async def resume(self) -> None:
        self._dispatcher.running = self._staff.fatal is None
        self._staff.tally.clock.start()
        self._uplink.holding = False
        self._uplink.send_due()
        self._dispatcher.wake()

    async def pause(self, deliver: bool) -> CrewReport:
        """Stop acting and let steps in flight finish. If `deliver`, empty the outbox too.

        Nothing more is sent until `resume`, so the report stays in step with the learner's.
        """
        self._dispatcher.running = False
        with anyio.move_on_after(self._config.grace):
            await self._staff.wait_until_idle()
        self._staff.tally.clock.stop()
        self._collector.collect()
        self._collector.recorder.flush()
        self._uplink.holding = True
        if deliver:
            self._uplink.send_all()
            await self.connection.wait_until(lambda: not self._uplink.unacknowledged_steps)
        return await self.report()

    async def report(self) -> CrewReport:
        collector, staff, retries = self._collector, self._staff, self._config.supervision.retries
        staff.forgive_the_sound()
        set_aside = [actor.slot for actor, count in staff.failures.items() if count > retries]
        faults = list(staff.faults.items())[-MOST_FAULTS_REPORTED:]
        return CrewReport(
            actors=len(staff.actors),
            actor_records=staff.tally.report(len(staff.actors), set_aside),
            failing=len(staff.failures),
            set_aside=len(set_aside),
            rebuilds=staff.rebuilds,
            last_rebuilt_for=staff.last_rebuilt_for[:LONGEST_FAULT],
            faults=[(actor.slot, str(fault)[:LONGEST_FAULT]) for actor, fault in faults],
            steps=collector.steps,
            pending_steps=collector.recorder.steps + self._uplink.steps,
            drop_reasons={"unusable": collector.dropped_steps},
            episodes=collector.episodes,
            recent_returns=list(collector.recent_returns),
            events=dict(self._metrics.events),
            recent_events={name: list(values) for name, values in self._metrics.recent.items()},
            inference_seconds=self._dispatcher.busy_seconds,
            blocked_seconds=self._dispatcher.blocked_seconds,
        )

    async def evaluate(self, job: EvaluationJob) -> Evaluation:
        self._evaluations += 1
        deadline = self._config.supervision.step_deadline
        try:
            return await replace(job, options=self._staff.options, step_deadline=deadline).run(
                self._runner.inline_seconds
            )
        finally:
            self._evaluations -= 1

    async def wait_for_evaluations(self) -> None:
        """Return when their envs are closed, even those of one that was cancelled."""
        while self._evaluations:
            await anyio.sleep(0.001)

    def _wake(self) -> None:
        self._dispatcher.wake()

    def _adopt(self, state: PolicyState) -> None:
        policy = self._runner.policy.with_weights(state.weights)
        for runner in (self._runner, self.policy.runner):
            runner.policy, runner.version = policy, state.version

    async def _dispatch(self) -> None:
        try:
            await self._dispatcher.serve()
        except Exception as error:
            self._staff.fail(error)
