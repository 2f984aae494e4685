"""Whether enough of a trainer's envs work for a run to go on."""

import logging
import math
from collections.abc import Sequence

import anyio

from asyncrl.acting.crew import Crew
from asyncrl.cluster.process import Service
from asyncrl.errors import AsyncRLError
from asyncrl.options import Supervision
from asyncrl.reporting.stats import CrewReport

WARNING_SECONDS = 10.0


class Health:
    def __init__(self, crews: Sequence[Service], rules: Supervision) -> None:
        self._crews = crews
        self._rules = rules
        self._has_worked = self._is_raising = False
        self._rebuilds: dict[int, int] = {}  # by crew, at the last warning
        self._warned_at = -math.inf

    async def check(self, reports: Sequence[CrewReport]) -> None:
        """Raise an env's latest error if too few work. Then all get another chance."""
        actors = sum(report.actors for report in reports)
        failing = [index for index, report in enumerate(reports) if report.faults]
        self._has_worked |= any(r.steps > sum(r.drop_reasons.values()) for r in reports)
        healthy = actors - sum(report.set_aside for report in reports)
        if failing and not self._is_raising:
            if not self._has_worked and sum(report.failing for report in reports) == actors:
                await self._raise(failing, None)
            elif not healthy or healthy < self._rules.min_healthy * actors:
                times, aside = self._rules.retries + 1, actors - healthy
                note = f"{aside} of {actors} actors have each failed {times} times in a row."
                await self._raise(failing, note)
        if self._has_worked and anyio.current_time() > self._warned_at + WARNING_SECONDS:
            self._warn(reports)

    async def _raise(self, failing: list[int], note: str | None) -> None:
        errors, self._is_raising = [], True
        try:
            for index in failing:
                try:
                    await self._crews[index].call(Crew.raise_latest_fault)
                except AsyncRLError as error:
                    errors.append(error)
        finally:
            self._is_raising = False
        if errors:
            if note is not None:
                errors[0].add_note(note)
            raise errors[0]

    def _warn(self, reports: Sequence[CrewReport]) -> None:
        before, self._rebuilds = self._rebuilds, {i: r.rebuilds for i, r in enumerate(reports)}
        for index, report in enumerate(reports):
            if report.rebuilds not in (0, before.get(index)):
                self._warned_at = anyio.current_time()
                logging.getLogger("asyncrl").warning(
                    "%r. Its actor starts afresh; Supervision(retries=0) raises this instead.",
                    report.last_rebuilt_for,
                )
                return
