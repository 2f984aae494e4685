"""One learner and its crews of actors, started, steered and stopped as a whole."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn, Self, TypeVar, TypeVarTuple

import anyio
import numpy as np

from asyncrl.acting.crew import Crew
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.cluster.archive import Archive
from asyncrl.cluster.blueprint import Blueprint
from asyncrl.cluster.examiner import AnyCrew, Examiner
from asyncrl.cluster.health import Health
from asyncrl.cluster.panel import Panel
from asyncrl.cluster.process import Local, Process, Service
from asyncrl.cluster.roster import PooledRoster, Roster
from asyncrl.cluster.supervised import Supervised
from asyncrl.cluster.wiring import Wiring
from asyncrl.envs.adapters import Options
from asyncrl.envs.pool import Pool
from asyncrl.envs.registry import export_registry
from asyncrl.envs.source import EnvSource
from asyncrl.envs.turns import Turns
from asyncrl.episodes.courier import Courier
from asyncrl.episodes.desk import Desk
from asyncrl.errors import ProcessError, UsageError
from asyncrl.learning.learner import Learner
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.models.policy import Policy
from asyncrl.reporting.ledger import Ledger
from asyncrl.reporting.metrics import Metrics
from asyncrl.settings import Settings
from asyncrl.tasks import gather, race, task_group
from asyncrl.wire.addresses import at_host, private_folder
from asyncrl.wire.keys import ServerKeys

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

REPORT_SECONDS = 0.1
SNAPSHOT_SHARE = 0.02  # of the time, at most


class Fleet:
    learner: Supervised[Panel]
    local: Crew
    archive: Archive
    desk: Desk
    courier: Courier
    _wiring: Wiring

    def __init__(
        self,
        source: EnvSource,
        pool: Pool | None,
        settings: Settings,
        metrics: Metrics,
        start: Checkpoint | None,
        folder: str,
    ) -> None:
        if settings.limits.serial_builds:
            source = replace(source, turns=Turns(folder))
        self.source = source
        self.end_of_training: str | None = None  # what the learner was told to do, for good
        self.settings = settings
        resumed_at = start.about.get("trained_steps", 0) if start else 0
        rank = settings.rank.rank if settings.rank else 0
        # A resumed run must not replay the episodes that it began with.
        self._seeds = np.random.default_rng([settings.seed, resumed_at, rank])
        self._blueprint = Blueprint(source, settings, folder, self._seeds)
        self.ledger = Ledger(self._blueprint.crews, settings.learners, metrics)
        self._crews: list[AnyCrew] = []
        self._staffed: list[Service] = []  # those that may have actors
        basics = (self._staffed, settings.limits.unresponsive, self._note_crew)
        each = source.builds(settings.envs_per_actor)
        self._roster = Roster(*basics) if pool is None else PooledRoster(*basics, pool, each)
        self.examiner = Examiner(
            self._crews, self._roster, source, lambda: self.settings, self._seeds
        )
        self._health = Health(self._crews, settings.supervision)

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        source: EnvSource,
        pool: Pool | None,
        settings: Settings,
        metrics: Metrics,
        start: Checkpoint | None,
    ) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(private_folder())
            fleet = cls(source, pool, settings, metrics, start, folder)
            await fleet._launch(stack)
            await fleet._start(start)
            async with task_group() as group:
                group.start_soon(fleet._carry_episodes)
                for index, crew in enumerate(fleet._crews):
                    group.start_soon(fleet._wiring.keep_routed, index, crew)
                yield fleet
                group.cancel_scope.cancel()

    async def _launch(self, stack: AsyncExitStack) -> None:
        blueprint, rules = self._blueprint, self.settings.supervision
        stack.callback(self._roster.close)
        self.learner = await stack.enter_async_context(
            Supervised.open(blueprint.launch_learners, rules)
        )
        registry = export_registry() if self.settings.processes else []
        self._wiring = Wiring(blueprint, self.learner, self._roster, self.ledger, registry)
        self.local = await stack.enter_async_context(blueprint.kind_of_crew.open(blueprint.crew(0)))
        self._crews.append(Local(self.local))
        self.desk = Desk(self.local.policy, self.settings.limits, self._why_not_record())
        stack.callback(self.desk.close)
        self.courier = Courier(self.desk)
        self.ledger.report_episodes = self.courier.report
        for index in range(1, blueprint.crews):
            opening = Supervised.open(partial(blueprint.launch_crew, index), rules)
            self._crews.append(await stack.enter_async_context(opening))
        self._staffed += self._crews[: self.settings.processes + 1]
        await gather(child.wait_until_launched for child in self._children)

    async def _start(self, start: Checkpoint | None) -> None:
        wiring = self._wiring
        children = {i: crew for i, crew in enumerate(self._crews) if isinstance(crew, Supervised)}

        async def build_envs() -> None:  # while the learner imports torch
            await gather(partial(wiring.open_crew, i, c.process) for i, c in children.items())
            await self.scale(self.settings.actors)

        await gather([partial(wiring.open_learners, self.learner.process), build_envs])
        self.archive = Archive(self.learner, self.ledger, self.source, self.settings, self.snapshot)
        if start is not None:
            await self.archive.resume(start)
        await wiring.start_learners(self.learner.process)
        await self.note_learner()
        self.settings = replace(self.settings, device=wiring.device)
        await gather(partial(wiring.connect, index, crew) for index, crew in enumerate(self._crews))
        await self._take_snapshot()
        # The other trainers' learners can't take a new one into their group.
        wiring.supervise(None if self.settings.rank else self.archive, children)

    @property
    def _children(self) -> list[Supervised[Panel] | Supervised[Process[Crew]]]:
        return [self.learner, *(crew for crew in self._crews if isinstance(crew, Supervised))]

    async def _take_snapshot(self) -> None:
        if self.settings.supervision.retries:
            await self.archive.keep_up()

    def _why_not_record(self) -> str | None:
        if self.settings.reproducible:
            return "this trainer is reproducible"
        has_central_critic = self.source.spaces.state_space is not None
        return "this trainer has a central critic" if has_central_critic else None

    async def _carry_episodes(self) -> None:
        await self.courier.wait_until_used()
        self._wiring.put_requests_first()
        self.local.keep_fresh()
        await self.courier.serve(self._wiring.episodes_route, self._blueprint.identity("episodes"))

    async def scale(self, actors: int) -> None:
        if actors:
            self.source.require_envs("an actor")
        try:
            await self._roster.scale(actors)
        finally:
            self.settings = self.settings.with_actors(self._roster.actors)
        if not self._wiring.is_acting:  # a run hears of it itself
            await self._check_health()

    async def admit(self, address: str, keys: ServerKeys | None) -> str:
        if self.settings.reproducible or self.settings.model.is_custom:
            raise UsageError(
                "actors from outside can't join a reproducible run, nor one with your own module"
            )
        if self._wiring.door is not None:
            raise UsageError(f"this trainer admits actors at {self._wiring.door[0]} already")
        bound = await self.learner.call(Learner.admit, address, keys)  # which may be refused
        await self._ask_learners(Learner.admit, address, keys)
        self._wiring.door = bound, keys
        host = self.learner.process.members[0].child.site.host
        return bound if self.settings.launcher is None else at_host(bound, host)

    async def configure(self, options: Options) -> None:
        self.source.require_envs("configure_envs")
        if not self.source.takes_options:
            raise UsageError(
                f"env {self.source.name} resets its rows by itself, where options can't reach; "
                "use a Sync or AsyncVectorEnv, or AutoresetMode.DISABLED"
            )
        for crew in reversed(self._crews):  # options that can't travel then change nothing
            await crew.call(EnvCrew.configure, options)
        self._wiring.options.update(options)

    async def train(self, total: float) -> None:
        """Until this many steps are trained on in all."""
        await self.learner.persist(lambda panel: panel.call_each(Learner.train, total))

    async def wait_until_trained(self, steps: float) -> None:
        while self.ledger.trained_steps < steps:
            await anyio.sleep(REPORT_SECONDS if steps < math.inf else math.inf)

    async def act(self) -> NoReturn:
        """Let the actors run and keep the ledger fresh, until one of them fails."""

        async def follow(note: Callable[[], Awaitable[None]]) -> NoReturn:
            while True:
                await anyio.sleep(REPORT_SECONDS)
                await note()

        async def keep_snapshots() -> NoReturn:
            took = 0.0
            while True:
                interval = self.settings.supervision.snapshot_interval
                await anyio.sleep(max(interval, min(took / SNAPSHOT_SHARE, 12 * interval)))
                started = anyio.current_time()
                await self._take_snapshot()
                took = anyio.current_time() - started

        self._wiring.is_acting = True
        self.courier.resume()
        calls: list[Callable[[], Awaitable[object]]] = [keep_snapshots]
        calls += [partial(follow, self.note_learner), partial(follow, self._check_health)]
        for index, crew in enumerate(self._crews):
            calls.append(partial(crew.persist, lambda each: each.call(Crew.wait_for_fault)))
            calls.append(partial(crew.call, Crew.resume))
            calls.append(partial(follow, partial(self._note_crew, index)))
        await gather(calls)
        raise AssertionError("unreachable")

    async def pause(self, restore: Checkpoint | None) -> None:
        """Stop everything and settle the ledger, as far as the live processes allow.

        With `restore`, the learner goes back to that checkpoint.
        """
        failures: list[ProcessError] = []
        self._wiring.is_acting = False

        async def pause_crew(index: int, deliver: bool) -> None:
            async def pause() -> None:
                self.ledger.note_crew(index, await self._crews[index].call(Crew.pause, deliver))

            try:
                await _unless_homeless(self._crews[index], pause)
            except ProcessError as error:
                failures.append(error)

        async def pause_in_order() -> None:
            tensors = None if restore is None else restore.tensors
            self.ledger.solved, *_ = await self._ask_learners(Learner.stop, tensors)
            await gather(partial(pause_crew, index, True) for index in range(len(self._crews)))
            await self.courier.pause(deliver=True)
            await self.note_learner()
            await self._take_snapshot()
            await self.local.wait_for_version(self.ledger.version)

        try:
            await race(pause_in_order, self.learner.wait_for_failure)
        except ProcessError as error:
            await self.courier.pause(deliver=False)
            failures.append(error)
            await gather(partial(pause_crew, index, False) for index in range(len(self._crews)))
        self.ledger.settle()
        if failures:
            raise failures[0]
        # A last step may have failed after the run had met its limit.
        await gather(
            partial(_unless_homeless, c, partial(c.call, Crew.raise_fault)) for c in self._crews
        )
        await self._check_health()

    def kill(self, cause: str) -> None:
        for child in self._children:
            child.kill(cause)

    def snapshot(self) -> tuple[Policy, int]:
        return self.local.snapshot

    async def _check_health(self) -> None:
        await self._health.check(self.ledger.crews)

    async def _note_crew(self, index: int) -> None:
        self.ledger.note_crew(index, await self._crews[index].call(Crew.report))

    async def note_learner(self) -> None:
        self.ledger.note_learners(await self._ask_learners(Learner.report))

    async def _ask_learners(
        self, method: Callable[[Learner, *Ts], Awaitable[R]], *arguments: *Ts
    ) -> list[R]:
        return await self.learner.visit(lambda panel: panel.call_each(method, *arguments))


async def _unless_homeless(crew: AnyCrew, work: Callable[[], Awaitable[object]]) -> None:
    """A run can end while a dead process waits for a new place, since that has nothing to give."""
    await (race(work, crew.wait_until_homeless) if isinstance(crew, Supervised) else work())
