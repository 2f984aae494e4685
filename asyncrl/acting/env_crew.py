"""A crew whose actors step envs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import anyio
from anyio.abc import TaskGroup

from asyncrl.acting.collector import Collector
from asyncrl.acting.config import CrewConfig
from asyncrl.acting.crew import LONGEST_FAULT, MOST_FAULTS_REPORTED, Crew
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
from asyncrl.remote.central import CentralRunner, without_limits
from asyncrl.remote.server import Server
from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import CrewReport
from asyncrl.serving.runner import Runner
from asyncrl.tasks import race
from asyncrl.wire.weights import PolicyState

# Rows released per turn of the loop. On the application's loop, its own work comes first.
GUEST_ROWS_PER_TURN = 32
OWN_ROWS_PER_TURN = 1024


class EnvCrew(Crew):
    def __init__(self, config: CrewConfig, group: TaskGroup) -> None:
        super().__init__(config, group)
        policy, seed = self.snapshot[0], config.seed + config.index
        is_guest = config.index == 0
        self._runner = Runner(policy, Sampler(), seed)  # the actors'
        if config.central is not None:
            self._runner = CentralRunner(policy, seed, config.central, config.unresponsive)
            group.start_soon(self._runner.line.serve)
        if not is_guest:
            self._runner.inline_seconds = self.policy.runner.inline_seconds = math.inf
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
        group.start_soon(self._dispatch)
        if config.source.is_async:
            group.start_soon(self._staff.enforce_deadline)

    async def listen(self, address: str, device: str) -> None:
        """Become the server of central inference. Call this before `connect`."""
        config = self._config
        self.policy.runner.policy = Policy(config.source.spaces, config.model, {}, device)
        self.keep_fresh()
        desk = Desk(self.policy, Limits())

        async def serve() -> None:
            async with Server.open(desk, address, description=without_limits(desk.layout)):
                await anyio.sleep_forever()

        self._group.start_soon(serve)

    async def wait_for_fault(self) -> NoReturn:
        while True:
            await self._staff.failed.wait()
            await self.raise_fault()

    async def raise_fault(self) -> None:
        if self._staff.fatal is not None:
            raise self._staff.fatal

    async def raise_latest_fault(self) -> None:
        latest = next(reversed(self._staff.faults.values()), None)
        self._staff.forgive_all()
        if latest is not None:
            raise latest

    async def scale(self, actors: int, leases: Sequence[Lease] | None = None) -> None:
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
        await super().resume()

    async def pause(self, deliver: bool) -> CrewReport:
        self._dispatcher.running = False
        with anyio.move_on_after(self._config.grace):
            await self._staff.wait_until_idle()
        self._staff.tally.clock.stop()
        self._collector.collect()
        self._collector.recorder.flush()
        return await super().pause(deliver)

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

    async def _evaluate(self, job: EvaluationJob) -> Evaluation:
        deadline = self._config.supervision.step_deadline
        job = replace(job, options=self._staff.options, step_deadline=deadline)
        return await job.run(self._runner.inline_seconds)

    def _wake(self) -> None:
        self._dispatcher.wake()

    def _adopt(self, state: PolicyState) -> None:
        super()._adopt(state)
        self._runner.policy, self._runner.version = self.snapshot

    async def _dispatch(self) -> None:
        try:
            await self._dispatcher.serve()
        except Exception as error:
            self._staff.fail(error)
