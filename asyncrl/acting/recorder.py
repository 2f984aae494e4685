"""Steps in, segments out."""

from collections.abc import Callable

import numpy as np

from asyncrl.arrays import Array, grown
from asyncrl.wire.segments import Segments


class Recorder:
    """A ring of `length` steps per env, written a column at a time for many envs at once.

    A stream is cut after every `length` steps of its own and at a truncation, never by the clock:
    that would cut more often before slow steps, and bias learning against their outcomes.
    """

    def __init__(self, emit: Callable[[Segments], None]) -> None:
        self._emit = emit
        self.length = 1
        self._columns: dict[str, Array] = {}  # each [rows * length, ...]
        self._stream = np.zeros(0, np.int64)
        self._start = np.zeros(0, np.int64)  # the index of the open segment's first step
        self._index = np.zeros(0, np.int64)  # of the step in flight
        self._place = np.zeros(0, np.int64)  # where that step is written
        self._latest: Array | None = None  # the observation after each row's last step

    @property
    def steps(self) -> int:
        """The completed steps that are not yet in a segment."""
        return int((self._index - self._start).sum())

    def grow(self, rows: int) -> None:
        self._columns = {name: grown(c, rows * self.length) for name, c in self._columns.items()}
        self._stream, self._start, self._index, self._place = (
            grown(array, rows) for array in (self._stream, self._start, self._index, self._place)
        )
        if self._latest is not None:
            self._latest = grown(self._latest, rows)

    def open(self, rows: Array, streams: Array) -> None:
        self._stream[rows] = streams
        self._start[rows] = self._index[rows] = 0

    def decided(self, rows: Array, **columns: Array | np.generic) -> None:
        """Record the first half of a step. Deciding again before it completes replaces that."""
        places = rows * self.length + self._index[rows] % self.length
        self._place[rows] = places
        self._write(places, columns)

    def completed(
        self, rows: Array, reward: Array, terminated: Array, truncated: Array, reached: Array
    ) -> None:
        """Record the second half, and emit the segments that it ends."""
        self._write(self._place[rows], {"reward": reward, "terminated": terminated})
        if self._latest is None:
            self._latest = np.zeros((len(self._index), *reached.shape[1:]), reached.dtype)
        self._latest[rows] = reached
        self._index[rows] = index = self._index[rows] + 1
        ends = (index % self.length == 0) | truncated
        if ends.any():
            self._cut(rows[ends], truncated[ends])

    def close(self, rows: Array) -> None:
        """End these streams. Their unfinished episodes count as truncated."""
        rows = rows[self._index[rows] > self._start[rows]]
        if len(rows):
            last = rows * self.length + (self._index[rows] - 1) % self.length
            self._cut(rows, ~self._columns["terminated"][last])

    def resize(self, length: int) -> None:
        """Cut every stream here, and after every `length` steps from now on."""
        rows = np.flatnonzero(self._index > self._start)
        if len(rows):
            self._cut(rows, np.zeros(len(rows), bool))
        in_flight = {name: column[self._place] for name, column in self._columns.items()}
        self.length, self._columns = length, {}
        self.decided(np.arange(len(self._index)), **in_flight)

    def _write(self, places: Array, columns: dict[str, Array | np.generic]) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                shape = (len(self._index) * self.length, *values.shape[1:])
                self._columns[name] = np.zeros(shape, values.dtype)
            self._columns[name][places] = values

    def _cut(self, rows: Array, truncated: Array) -> None:
        assert self._latest is not None
        start, end = self._start[rows], self._index[rows]
        self._start[rows] = end
        length = end - start
        # A segment never wraps around its ring, so its steps lie together from `first` on.
        first = rows * self.length + start % self.length
        ends = length.cumsum()
        places = (first - ends + length).repeat(length) + np.arange(ends[-1])
        self._emit(
            Segments(
                **{name: column.take(places, 0) for name, column in self._columns.items()},
                stream=self._stream[rows],
                start=start,
                length=length,
                truncated=truncated,
                next_observation=self._latest.take(rows, 0),
            )
        )
