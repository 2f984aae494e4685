"""Opens a trainer's processes and joins them up: at the start, and again after each death."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from asyncrl.acting.crew import Crew
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.cluster.archive import Archive
from asyncrl.cluster.blueprint import NICENESS, Blueprint
from asyncrl.cluster.panel import Panel
from asyncrl.cluster.process import Process, Service
from asyncrl.cluster.roster import Roster
from asyncrl.cluster.supervised import Supervised
from asyncrl.errors import AsyncRLError
from asyncrl.learning.colleague import Colleague
from asyncrl.learning.learner import Learner
from asyncrl.reporting.ledger import Ledger
from asyncrl.tasks import gather, race
from asyncrl.wire.connection import Route
from asyncrl.wire.keys import ServerKeys


class Wiring:
    """It remembers all that a replacement must be told."""

    def __init__(
        self,
        blueprint: Blueprint,
        learner: Supervised[Panel],
        roster: Roster,
        ledger: Ledger,
        registry: list[bytes],
    ) -> None:
        self.device = ""  # the first learner's
        self._addresses: list[str] = []  # the learners'
        self.episodes_route = Route(None)
        self._moved = asyncio.Event()  # set, and replaced, when new ones start
        self.door: tuple[str, ServerKeys | None] | None = None  # for actors from outside
        self.options: dict[str, Any] = {}  # for the envs' resets
        self.is_acting = False
        self._blueprint = blueprint
        self._learner = learner
        self._roster = roster
        self._ledger = ledger
        self._registry = registry
        self._lives = [0] * blueprint.crews
        self._niceness = 0  # the learner's
        self._furthest = 0  # trained steps, at any learner's death

    async def open_learners(self, panel: Panel) -> None:
        configs = self._blueprint.learners([member.child.site for member in panel.members])
        await gather(
            partial(member.open, (Colleague if config.seat else Learner).open, config, [])
            for member, config in zip(panel.members, configs, strict=True)
        )

    async def start_learners(self, panel: Panel) -> None:
        started = await panel.call_each(Learner.start)
        self._addresses, self.device = [address for address, _ in started], started[0][1]
        self._moved.set()
        self.episodes_route.follow(self.route(0))
        self._moved = asyncio.Event()
        if self.door is not None:
            await panel.call_each(Learner.admit, *self.door)

    def put_requests_first(self) -> None:
        """Rank the learners between the application and the actors."""
        self._niceness = NICENESS // 2
        self._place(self._learner.process)

    async def open_crew(self, index: int, process: Process[Crew]) -> None:
        config = self._blueprint.crew(index, self._lives[index], process.child.site.folder)
        await process.open(self._blueprint.kind_of_crew.open, config, self._registry)

    async def connect(self, index: int, crew: Service) -> None:
        if (address := self._blueprint.server_address(index)) is not None:
            await crew.call(EnvCrew.listen, address, self.device)
        identity = self._blueprint.identity(index, self._lives[index])
        joining = partial(crew.call, Crew.connect, self.route(index), identity)
        await race(joining, partial(self.keep_routed, index, crew, self._moved))

    def route(self, index: int) -> Route:
        return self._blueprint.route(index, self._addresses)

    async def keep_routed(
        self, index: int, crew: Service, moved: asyncio.Event | None = None
    ) -> NoReturn:
        """Tell a crew of each new set of learners."""
        moved = moved or self._moved
        while True:
            await moved.wait()
            moved = self._moved
            with suppress(AsyncRLError):  # which the run hears of
                await crew.call(Crew.reroute, self.route(index))

    def supervise(
        self, archive: Archive | None, crews: Mapping[int, Supervised[Process[Crew]]]
    ) -> None:
        """Without an archive, no learner is replaced."""
        if archive is not None:
            self._learner.supervise(self._mourn_learner, partial(self._revive_learners, archive))
        for index, crew in crews.items():
            crew.supervise(partial(self._mourn_crew, index), partial(self._revive_crew, index))

    def _place(self, panel: Panel) -> None:
        for member in panel.members:
            member.child.place(self._niceness, None)

    def _mourn_crew(self, index: int) -> bool:
        """Write it off, and say whether it had done what there was to do."""
        last, (actors, _) = self._ledger.crews[index], self._roster.orders.get(index, (0, None))
        self._ledger.write_off_crew(index)
        return last.steps > 0 or not (self.is_acting and actors)

    def _mourn_learner(self) -> bool:
        """One that dies where the last did would do so again."""
        furthest, self._furthest = self._furthest, max(self._furthest, self._ledger.trained_steps)
        self._ledger.write_off_learners()
        return self._furthest > furthest or not self.is_acting

    async def _revive_crew(self, index: int, process: Process[Crew]) -> None:
        dead = self._blueprint.identity(index, self._lives[index])
        self._lives[index] += 1
        self._ledger.note_restart()
        await self._learner.visit(lambda panel: panel.call_each(Learner.dismiss, dead))
        await self.open_crew(index, process)
        if self.options:
            await process.call(EnvCrew.configure, self.options)
        await process.call(Crew.scale, *self._roster.orders.get(index, (0, None)))
        await race(partial(self.connect, index, process), self._learner.wait_for_failure)
        self._ledger.note_crew(index, await process.call(Crew.report))
        if self.is_acting:
            await process.call(Crew.resume)

    async def _revive_learners(self, archive: Archive, panel: Panel) -> None:
        self._ledger.note_restart()
        self._place(panel)
        await self.open_learners(panel)
        await archive.revive(panel)
        await self.start_learners(panel)
        self._ledger.note_learners(await panel.call_each(Learner.report))
