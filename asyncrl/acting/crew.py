"""All the actors on one event loop, with their policy server and their link to the learner."""

import asyncio
import heapq
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import anyio
import numpy as np
from anyio.abc import TaskGroup

from asyncrl.acting.actor import Actor
from asyncrl.acting.collector import Collector
from asyncrl.acting.dispatcher import Dispatcher
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.acting.recorder import Recorder
from asyncrl.acting.tally import Tally
from asyncrl.envs.adapters import Options
from asyncrl.envs.board import Board
from asyncrl.envs.pool import Lease
from asyncrl.envs.source import EnvSource, blame
from asyncrl.episodes.desk import Desk
from asyncrl.errors import ObservationError
from asyncrl.models.config import Model
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import Sampler
from asyncrl.options import Limits
from asyncrl.remote.central import BATCH_ROWS, CentralRunner, without_limits
from asyncrl.remote.server import Server
from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import CrewReport
from asyncrl.serving.async_policy import LearnedPolicy
from asyncrl.serving.runner import Runner
from asyncrl.tasks import natively, race, task_group
from asyncrl.wire.connection import Connection
from asyncrl.wire.weights import PolicyState

# Rows released per turn of the loop. On the application's loop, its own work comes first.
GUEST_ROWS_PER_TURN = 32
OWN_ROWS_PER_TURN = 1024
ACTORS_PER_TURN = 4  # hired or dismissed; each builds or closes envs


@dataclass(frozen=True)
class CrewConfig:
    source: EnvSource
    model: Model
    width: int  # envs per actor
    seed: int  # stream i is seeded with `seed + i`
    index: int  # among the trainer's crews; 0 is the one on the application's loop
    crews: int
    grace: float
    info_keys: Sequence[str] = ()
    lockstep: bool = False
    central: str | None = None  # the address of the server that makes its forward passes
    unresponsive: float = math.inf  # seconds that it may take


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
        on_weights = self._adopt if config.central is None else None
        self._connection = Connection(on_weights, lambda: self._dispatcher.wake())
        self._uplink = self._connection.uplink
        self._uplink.lockstep = config.lockstep
        self._metrics = Metrics()
        self._board = Board(policy.layout, info_keys=config.info_keys, on_info=self._metrics.event)
        self._collector = Collector(self._board, Recorder(self._uplink.put, config.lockstep))
        self._dispatcher: Dispatcher = Dispatcher(
            self._collector,
            self._runner,
            self._uplink,
            config.source.batch_shape(config.width),
            GUEST_ROWS_PER_TURN if is_guest else OWN_ROWS_PER_TURN,
        )
        self._tally = Tally(self._collector, config.width)
        self._target = 0
        self._leases: Sequence[Lease] = ()  # in the order of the actors
        self._options: dict[str, Any] = {}  # every env holds this very dict
        self._resized = asyncio.Event()
        self._resized.set()
        self._evaluations = 0
        self._actors: list[Actor] = []
        self._leavers: set[Actor] = set()
        self._free_slots: list[int] = []
        self._hired = 0
        self._fault: Exception | None = None
        self._failed = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(cls, config: CrewConfig) -> AsyncIterator[Self]:
        async with task_group() as group:
            crew = cls(config, group)
            group.start_soon(crew._dispatch)
            yield crew
            group.cancel_scope.cancel()

    async def connect(self, address: str, identity: bytes) -> None:
        """Join the learner, and wait for its first weights."""
        self._group.start_soon(self._connection.serve, address, identity)
        if self._config.central is None:
            await self.wait_for_version(0)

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
            await self._connection.wait_until(lambda: self._uplink.version > held)

    async def wait_for_fault(self) -> NoReturn:
        """Raise the error that stops this crew, once there is one."""
        while True:
            await self._failed.wait()
            await self.raise_fault()

    async def raise_fault(self) -> None:
        if self._fault is not None:
            raise self._fault

    async def scale(self, actors: int, leases: Sequence[Lease] | None = None) -> None:
        """Return when the new actors' envs are built, or the leavers' envs closed."""
        if leases is not None:
            await self._resized.wait()  # a cancelled call may still be closing their last envs
            self._leases = leases
        self._target = actors
        self._uplink.envs = actors * self._config.width
        self._uplink.hello()
        done = self._resized = asyncio.Event()
        self._group.start_soon(self._resize, done)  # which goes on if this call is cancelled
        await (race(done.wait, self.wait_for_fault) if actors else done.wait())

    async def configure(self, options: Options) -> None:
        self._options.update(options)

    async def resume(self) -> None:
        self._dispatcher.running = self._fault is None
        self._tally.clock.start()
        self._uplink.holding = False
        self._uplink.send_due()
        self._dispatcher.wake()

    async def pause(self, deliver: bool) -> CrewReport:
        """Stop acting and let steps in flight finish. If `deliver`, empty the outbox too.

        Nothing more is sent until `resume`, so the report stays in step with the learner's.
        """
        self._dispatcher.running = False
        with anyio.move_on_after(self._config.grace):
            for actor in [*self._actors, *self._leavers]:
                while not (actor.is_waiting or actor.gone.is_set() or self._fault):
                    await anyio.sleep(0.001)
        self._tally.clock.stop()
        self._collect()
        self._collector.recorder.flush()
        self._uplink.holding = True
        if deliver:
            self._uplink.send_all()
            await self._connection.wait_until(lambda: not self._uplink.unacknowledged_steps)
        return await self.report()

    async def report(self) -> CrewReport:
        collector = self._collector
        return CrewReport(
            actors=len(self._actors),
            actor_records=self._tally.report(len(self._actors)),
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
        try:
            return await replace(job, options=self._options).run(self._runner.inline_seconds)
        finally:
            self._evaluations -= 1

    async def wait_for_evaluations(self) -> None:
        """Return when their envs are closed, even those of one that was cancelled."""
        while self._evaluations:
            await anyio.sleep(0.001)

    def _adopt(self, state: PolicyState) -> None:
        policy = self._runner.policy.with_weights(state.weights)
        for runner in (self._runner, self.policy.runner):
            runner.policy, runner.version = policy, state.version

    async def _resize(self, done: asyncio.Event) -> None:
        milestones = []
        while len(self._actors) != self._target and not (self._fault and self._target):
            for _ in range(min(abs(len(self._actors) - self._target), ACTORS_PER_TURN)):
                if len(self._actors) < self._target:
                    milestones.append(self._hire().built)
                else:
                    milestones.append(self._dismiss().gone)
            await asyncio.sleep(0)
        for milestone in milestones:
            await milestone.wait()
        done.set()

    def _hire(self) -> Actor:
        config = self._config
        in_use = len(self._actors) + len(self._leavers)
        actor = Actor(
            heapq.heappop(self._free_slots) if self._free_slots else in_use, self._dispatcher
        )
        identity = self._hired * config.crews + config.index
        first_stream = identity * config.width
        self._tally.hire(len(self._actors), identity, actor.slot)
        self._hired += 1
        each = config.source.builds(config.width)
        leases = self._leases[len(self._actors) * each : (len(self._actors) + 1) * each]
        self._actors.append(actor)
        rows = self._dispatcher.rows([actor.slot])
        self._collector.open(rows, first_stream + np.arange(config.width))
        life = partial(
            actor.play,
            config.source.open(self._board, range(rows[0], rows[-1] + 1), self._options, leases),
            config.seed + first_stream,
            self._fail,
            partial(self._release, actor),
        )
        self._group.start_soon(natively, life)
        return actor

    def _dismiss(self) -> Actor:
        actor = self._actors.pop()
        if not actor.gone.is_set():
            self._leavers.add(actor)
            actor.leave(self._config.grace)
        return actor

    def _release(self, actor: Actor) -> None:
        self._collect()
        recorder, rows = self._collector.recorder, self._dispatcher.rows([actor.slot])
        recorder.close(rows)
        self._uplink.close(recorder.stream[rows].tolist())
        self._leavers.discard(actor)
        heapq.heappush(self._free_slots, actor.slot)

    async def _dispatch(self) -> None:
        try:
            await self._dispatcher.serve()
        except Exception as error:
            self._fail(error)

    def _collect(self) -> None:
        try:
            self._collector.collect()
        except ObservationError as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Stop acting for good. The first error is the one that is reported."""
        self._dispatcher.running = False
        if self._fault is None:
            name = self._config.source.name
            self._fault = blame(name, error) if isinstance(error, ObservationError) else error
            self._failed.set()
