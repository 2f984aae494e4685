"""What each of a crew's actors has done."""

import numpy as np

from asyncrl.acting.collector import Collector
from asyncrl.arrays import Array, grown
from asyncrl.reporting.stats import ACTOR_RECORD
from asyncrl.reporting.stopwatch import Stopwatch


class Tally:
    """Keeps arrays, so that a report on thousands of actors takes no Python loop."""

    def __init__(self, collector: Collector, width: int) -> None:
        self._collector = collector
        self._width = width
        # As of each one's last life, and with its start as `seconds`.
        self._records = np.zeros(0, ACTOR_RECORD)
        self.clock = Stopwatch()

    def hire(self, position: int, identity: int, slot: int) -> None:
        """Note the actor that is now at this position among the live ones."""
        if position >= len(self._records):
            self._records = grown(self._records, 2 * position + 1)
        self._records[position] = 0
        record = self._records[position]
        record["id"], record["slot"], record["envs"] = identity, slot, self._width
        record["seconds"] = self.clock.seconds

    def reorder(self, former_positions: list[int]) -> None:
        self._records[: len(former_positions)] = self._records[former_positions]

    def carry_over(self, position: int) -> None:
        """Keep what a life has done, before its rows go to the next."""
        record = self._records[position : position + 1]
        self._add_lives(record)
        record["restarts"] += 1

    def report(self, actors: int, set_aside: list[int]) -> bytes:
        """An `ACTOR_RECORD` for each of the live actors. `set_aside` has slots."""
        records = self._records[:actors].copy()
        self._add_lives(records)
        records["seconds"] = self.clock.seconds - records["seconds"]
        records["set_aside"] = np.isin(records["slot"], set_aside) if set_aside else 0
        return records.tobytes()

    def _add_lives(self, records: Array) -> None:
        collector, rows = (
            self._collector,
            records["slot"][:, None] * self._width + np.arange(self._width),
        )
        records["steps"] += collector.recorder.length_of(rows).sum(1)
        records["episodes"] += collector.finished[rows].sum(1)
        records["total_return"] += collector.total_returns[rows].sum(1)
