"""What each of a crew's actors has done."""

import numpy as np

from asyncrl.acting.collector import Collector
from asyncrl.arrays import grown
from asyncrl.reporting.stats import ACTOR_RECORD
from asyncrl.reporting.stopwatch import Stopwatch


class Tally:
    """Keeps arrays, so that a report on thousands of actors takes no Python loop."""

    def __init__(self, collector: Collector, width: int) -> None:
        self._collector = collector
        self._width = width
        self._hires = np.zeros(0, [("id", np.int64), ("slot", np.int64), ("at", np.float64)])
        self.clock = Stopwatch()

    def hire(self, position: int, identity: int, slot: int) -> None:
        """Note the actor that is now at this position among the live ones."""
        if position >= len(self._hires):
            self._hires = grown(self._hires, 2 * position + 1)
        self._hires[position] = (identity, slot, self.clock.seconds)

    def report(self, actors: int) -> bytes:
        """An `ACTOR_RECORD` for each of the live actors."""
        hires, collector = self._hires[:actors], self._collector
        records = np.zeros(actors, ACTOR_RECORD)
        records["id"], records["envs"] = hires["id"], self._width
        records["seconds"] = self.clock.seconds - hires["at"]
        rows = hires["slot"][:, None] * self._width + np.arange(self._width)
        records["steps"] = collector.recorder.lengths[rows].sum(1)
        records["episodes"] = collector.finished[rows].sum(1)
        records["total_return"] = collector.total_returns[rows].sum(1)
        return records.tobytes()
