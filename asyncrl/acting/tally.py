"""What each of a crew's actors has done."""

import time

import numpy as np

from asyncrl.acting.collector import Collector
from asyncrl.arrays import grown
from asyncrl.reporting.stats import ACTOR_RECORD


class Tally:
    """Keeps arrays, so that a report on thousands of actors takes no Python loop."""

    def __init__(self, collector: Collector, width: int) -> None:
        self._collector = collector
        self._width = width
        self._hires = np.zeros(0, [("id", np.int64), ("slot", np.int64), ("at", np.float64)])
        self._seconds = 0.0  # in finished runs
        self._run_started: float | None = None

    def hire(self, position: int, identity: int, slot: int) -> None:
        """Note the actor that is now at this position among the live ones."""
        if position >= len(self._hires):
            self._hires = grown(self._hires, 2 * position + 1)
        self._hires[position] = (identity, slot, self._now())

    def set_running(self, running: bool) -> None:
        self._seconds, self._run_started = self._now(), time.monotonic() if running else None

    def report(self, actors: int) -> bytes:
        """An `ACTOR_RECORD` for each of the live actors."""
        hires, collector = self._hires[:actors], self._collector
        records = np.zeros(actors, ACTOR_RECORD)
        records["id"], records["envs"] = hires["id"], self._width
        records["seconds"] = self._now() - hires["at"]
        rows = hires["slot"][:, None] * self._width + np.arange(self._width)
        records["steps"] = collector.recorder.lengths[rows].sum(1)
        records["episodes"] = collector.finished[rows].sum(1)
        records["total_return"] = collector.total_returns[rows].sum(1)
        return records.tobytes()

    def _now(self) -> float:
        if self._run_started is None:
            return self._seconds
        return self._seconds + time.monotonic() - self._run_started
