"""Steps in, segments out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from asyncrl.arrays import Array, grown
from asyncrl.wire.segments import Segments

SEGMENTS_PER_CUT = 32  # cutting costs about the same for one segment as for many


class _Ends(NamedTuple):
    """Where some rows' segments end."""

    rows: Array
    last: Array  # the place of each one's last step
    truncated: Array
    reached: Array  # the observation after it


class Recorder:
    """A ring of steps per env, written a column at a time for many envs at once.

    A stream is cut after every `length` steps of its own and at a truncation, never by the clock:
    that would cut more often before slow steps, and bias learning against their outcomes. A ring
    holds two segments, so a finished one can wait to be cut with others while the next is written.
    """

    def __init__(self, emit: Callable[[Segments], None], eager: bool = False) -> None:
        """With `eager`, no finished segment waits."""
        self._segments_per_cut = 1 if eager else SEGMENTS_PER_CUT
        self._emit = emit
        self.length = 1
        self._columns: dict[str, Array] = {}  # each with one entry per place
        self._next = np.zeros(0, np.int64)  # per place: the one after it in its ring
        self._closing = np.zeros(0, bool)  # per place: whether it ends a segment
        self.stream = np.zeros(0, np.int64)  # per row, as are the rest
        self._start = np.zeros(0, np.int64)  # the index in its stream of the first uncut step
        self._first = np.zeros(0, np.int64)  # the place of that step
        self._place = np.zeros(0, np.int64)  # of the step in flight
        self._latest: Array | None = None  # the observation after the last step
        self._finished: list[_Ends] = []
        self._waiting = 0  # segments in `_finished`
        self._waited = 0  # calls of `completed` since the first of them

    @property
    def steps(self) -> int:
        """The completed steps that have not been emitted."""
        return int(((self._place - self._first) % self._ring).sum())

    def length_of(self, rows: Array) -> Array:
        """The completed steps of these rows' streams."""
        lengths: Array = self._start[rows] + (self._place[rows] - self._first[rows]) % self._ring
        return lengths

    @property
    def _ring(self) -> int:
        return 2 * self.length

    def grow(self, rows: int) -> None:
        new = np.arange(len(self._place), rows)
        self._columns = {name: grown(c, rows * self._ring) for name, c in self._columns.items()}
        self.stream, self._start, self._first, self._place = (
            grown(array, rows) for array in (self.stream, self._start, self._first, self._place)
        )
        if self._latest is not None:
            self._latest = grown(self._latest, rows)
        self._lay_out(new)

    def open(self, rows: Array, streams: Array) -> None:
        self.stream[rows], self._start[rows] = streams, 0
        self._first[rows] = self._place[rows] = rows * self._ring

    def decided(self, rows: Array, **columns: Array | np.generic) -> None:
        """Record the first half of a step. Deciding again before it completes replaces that."""
        self._write(self._place[rows], columns)

    def completed(
        self, rows: Array, reward: Array, terminated: Array, truncated: Array, reached: Array
    ) -> None:
        """Record the second half, and emit the segments that are due."""
        places = self._place[rows]
        self._write(places, {"reward": reward, "terminated": terminated})
        if self._latest is None:
            self._latest = np.zeros((len(self._place), *reached.shape[1:]), reached.dtype)
        self._latest[rows] = reached
        self._place[rows] = self._next[places]
        (ends,) = (self._closing[places] | truncated).nonzero()
        if len(ends):
            any_truncated = np.count_nonzero(truncated)
            if any_truncated:  # before and after, so that no row has two segments waiting
                self.flush()
            self._finished.append(_Ends(rows[ends], places[ends], truncated[ends], reached[ends]))
            self._waiting += len(ends)
            if any_truncated or self._waiting >= self._segments_per_cut:
                self.flush()
        if self._finished:
            self._waited += 1
            if self._waited >= min(self.length, 8):  # before any ring can come round
                self.flush()

    def flush(self) -> None:
        """Emit the finished segments."""
        if self._finished:
            ends = _Ends(*map(np.concatenate, zip(*self._finished, strict=True)))
            self._finished, self._waiting, self._waited = [], 0, 0
            self._cut(ends)

    def close(self, rows: Array) -> None:
        """End these streams. Their unfinished episodes count as truncated."""
        self._cut_short(rows, truncate=True)

    def resize(self, length: int) -> None:
        """Cut every stream here, and after every `length` steps from now on."""
        rows = np.arange(len(self._place))
        self._cut_short(rows, truncate=False)
        in_flight = {name: column[self._place] for name, column in self._columns.items()}
        self.length, self._columns = length, {}
        self._lay_out(rows)
        self.decided(rows, **in_flight)

    def _lay_out(self, rows: Array) -> None:
        """Make the tables of places, and put these rows at the beginning of their rings."""
        places = np.arange(len(self._place) * self._ring)
        self._next = np.roll(places.reshape(-1, self._ring), -1, axis=1).ravel()
        self._closing = places % self.length == self.length - 1
        self._first[rows] = self._place[rows] = rows * self._ring

    def _write(self, places: Array, columns: dict[str, Array | np.generic]) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.zeros((len(self._next), *values.shape[1:]), values.dtype)
            self._columns[name][places] = values

    def _cut_short(self, rows: Array, truncate: bool) -> None:
        self.flush()
        rows = rows[self._place[rows] != self._first[rows]]
        if len(rows):
            assert self._latest is not None
            last = self._place[rows] - 1
            truncated = truncate & ~self._columns["terminated"][last]
            self._cut(_Ends(rows, last, truncated, self._latest[rows]))

    def _cut(self, ends: _Ends) -> None:
        rows = ends.rows
        start, first = self._start[rows], self._first[rows]
        length = ends.last + 1 - first
        self._start[rows], self._first[rows] = start + length, self._next[ends.last]
        stops = length.cumsum()
        places = (first - stops + length).repeat(length) + np.arange(stops[-1])
        self._emit(
            Segments(
                **{name: column.take(places, 0) for name, column in self._columns.items()},
                stream=self.stream[rows],
                start=start,
                length=length,
                truncated=ends.truncated,
                next_observation=ends.reached,
            )
        )
