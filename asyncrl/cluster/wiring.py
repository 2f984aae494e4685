"""Opens a trainer's processes and joins them up: at the start, and again after each death."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from asyncrl.acting.crew import Crew
from asyncrl.cluster.archive import Archive
from asyncrl.cluster.blueprint import NICENESS, Blueprint
from asyncrl.cluster.process import Process, Service
from asyncrl.cluster.roster import Roster
from asyncrl.cluster.supervised import Supervised
from asyncrl.learning.learner import Learner
from asyncrl.reporting.stats import Ledger
from asyncrl.tasks import race
from asyncrl.wire.connection import Route
from asyncrl.wire.keys import ServerKeys


class Wiring:
    """It remembers all that a replacement must be told."""

    def __init__(
        self,
        blueprint: Blueprint,
        learner: Supervised[Learner],
        roster: Roster,
        ledger: Ledger,
        registry: list[bytes],
    ) -> None:
        self.address = self.device = ""  # the learner's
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

    async def open_learner(self, process: Process[Learner]) -> None:
        config = self._blueprint.learner
        await process.open(
            Learner.open, replace(config, address=self.address or config.address), []
        )

    async def start_learner(self, learner: Service[Learner]) -> None:
        self.address, self.device = await learner.call(Learner.start)
        if self.door is not None:
            await learner.call(Learner.admit, *self.door)

    def put_requests_first(self) -> None:
        """Rank the learner between the application and the actors."""
        self._niceness = NICENESS // 2
        self._learner.process.place(self._niceness, None)

    async def open_crew(self, index: int, process: Process[Crew]) -> None:
        config = self._blueprint.crew(index, self._lives[index])
        await process.open(Crew.open, config, self._registry)

    async def connect(self, index: int, crew: Service[Crew]) -> None:
        if (address := self._blueprint.server_address(index)) is not None:
            await crew.call(Crew.listen, address, self.device)
        identity = self._blueprint.identity(index, self._lives[index])
        await crew.call(Crew.connect, Route(self.address), identity)

    def supervise(self, archive: Archive, crews: Mapping[int, Supervised[Crew]]) -> None:
        self._learner.supervise(self._mourn_learner, partial(self._revive_learner, archive))
        for index, crew in crews.items():
            crew.supervise(partial(self._mourn_crew, index), partial(self._revive_crew, index))

    def _mourn_crew(self, index: int) -> bool:
        """Write it off, and say whether it had done what there was to do."""
        last, (actors, _) = self._ledger.crews[index], self._roster.orders.get(index, (0, None))
        self._ledger.write_off_crew(index)
        return last.steps > 0 or not (self.is_acting and actors)

    def _mourn_learner(self) -> bool:
        """One that dies where the last did would do so again."""
        furthest, self._furthest = self._furthest, max(self._furthest, self._ledger.trained_steps)
        self._ledger.write_off_learner()
        return self._furthest > furthest or not self.is_acting

    async def _revive_crew(self, index: int, process: Process[Crew]) -> None:
        dead = self._blueprint.identity(index, self._lives[index])
        self._lives[index] += 1
        self._ledger.note_restart()
        await self._learner.call(Learner.dismiss, dead)
        await self.open_crew(index, process)
        await process.call(Crew.configure, self.options)
        await process.call(Crew.scale, *self._roster.orders.get(index, (0, None)))
        await race(partial(self.connect, index, process), self._learner.wait_for_failure)
        self._ledger.note_crew(index, await process.call(Crew.report))
        if self.is_acting:
            await process.call(Crew.resume)

    async def _revive_learner(self, archive: Archive, process: Process[Learner]) -> None:
        self._ledger.note_restart()
        process.place(self._niceness, None)
        await self.open_learner(process)
        await archive.revive(process)
        await self.start_learner(process)
        self._ledger.note_learner(await process.call(Learner.report))
