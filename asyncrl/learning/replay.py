"""The replay buffer: a ring of the newest steps, each linked to the next of its episode."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.layout import Layout
from asyncrl.errors import SettingsError
from asyncrl.learning.frames import Frames, parts_of
from asyncrl.learning.priorities import Priorities
from asyncrl.learning.transitions import Windows
from asyncrl.wire.segments import Segments

USUAL_STEPS, USUAL_BYTES = 1_000_000, 4_000_000_000
MOST_STEPS = 2**31 - 1
SHARE_OF_MEMORY = 0.9
STEP_BYTES = 4 + 1 + 4  # of a reward, a termination and a link
PRIORITY_BYTES = 9  # with its share of the tree
COLUMNS = ("action", "reward", "terminated")

Reader = Callable[
    [Array, bool], Any
]  # the observations at some places, before or after their steps


class Replay:
    def __init__(
        self,
        layout: Layout,
        capacity: int | None,
        priority_exponent: float | None,
        free_bytes: int,
        seed: int,
    ) -> None:
        """Sampling is uniform without a `priority_exponent`."""
        self.capacity = capacity or max(min(USUAL_STEPS, USUAL_BYTES // layout.bytes), 1)
        self.added = 0  # a step's serial number is the count before it
        self._layout = layout
        self._budget = SHARE_OF_MEMORY * free_bytes
        self._rng = np.random.default_rng(seed)
        actions, parts = layout.actions, parts_of(layout)
        self._step_bytes = 8 * actions.indices + 4 * actions.reals + STEP_BYTES
        self._step_bytes += 0 if priority_exponent is None else PRIORITY_BYTES
        self._require_room(sum(part.bytes_per_step(1) for part in parts))
        self.frames = [Frames(part, self.capacity, free_bytes) for part in parts]
        self._columns: dict[str, Array] = {}
        self._next = np.empty(self.capacity, np.int32)  # the place of the step after, or -1
        # For each stream in mid-episode: the index that it goes on at, and its last step's serial.
        self._tips: dict[int, tuple[int, int]] = {}
        self.priorities = None
        if priority_exponent is not None:
            self.priorities = Priorities(self.capacity, priority_exponent)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, segments: Segments) -> None:
        """Take these steps in, in place of the oldest. If it then raises, they are still held."""
        while len(segments) > self.capacity:
            head, segments = segments.split(self.capacity)
            self._add(head)
        self._add(segments)
        self._require_room(self._observation_bytes())

    def sample(self, batches: int, size: int) -> Array:
        """Places, as [batches, size]."""
        if self.priorities is None:
            return self._rng.integers(len(self), size=(batches, size))
        strata = (np.arange(size) + self._rng.random((batches, size))) / size
        return self.priorities.find(strata.ravel()).reshape(batches, size)

    def windows(self, places: Array, steps: int, read: Reader | None = None) -> Windows:
        """Up to `steps` steps from each place: fewer where its episode ends, or has no more yet."""
        run, length = [places], np.ones(len(places), np.int64)
        for _ in range(steps - 1):
            following = self._next[run[-1]]
            run.append(np.where(following < 0, run[-1], following))
            length += following >= 0
        table, read = np.stack(run, 1), read or self.observations
        return Windows(
            observation=read(places, False),
            action=self._columns["action"].take(table, 0),
            reward=self._columns["reward"][table] * (np.arange(steps) < length[:, None]),
            length=length,
            terminated=self._columns["terminated"][run[-1]],
            next_observation=read(run[-1], True),
        )

    def saved(self) -> Iterator[tuple[str, Array]]:
        """Its steps as named arrays, oldest first. docs/checkpoints.md describes them."""
        places = np.arange(self.added - len(self), self.added) % self.capacity
        following = self._next[places]
        yield "next", np.where(following < 0, 0, (following - places) % self.capacity)
        for name, column in self._columns.items():
            yield name, column[places]
        if self.priorities is not None:
            yield "priority", self.priorities.of_places[places]
            yield "highest_priority", np.array(self.priorities.highest)
        for index, frames in enumerate(self.frames):
            yield from frames.saved(f"part.{index}", places)

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Fill an empty buffer with the newest of what `saved` gave. No stream goes on in it."""
        ahead = arrays["next"][-self.capacity :]
        if not (steps := len(ahead)):
            return
        places = np.arange(steps)
        self._next[places] = np.where(ahead > 0, places + ahead, -1)
        self._write(places, {name: arrays[name][-steps:] for name in COLUMNS})
        if self.priorities is not None and "priority" in arrays:
            self.priorities.highest = float(arrays["highest_priority"])
            self.priorities.set(places, arrays["priority"][-steps:])
        for index, frames in enumerate(self.frames):
            for _ in frames.load(f"part.{index}", arrays, steps):
                self._require_room(self._observation_bytes())
        self.added = steps

    def _add(self, segments: Segments) -> None:
        serials = np.arange(self.added, self.added + len(segments))
        places = serials % self.capacity
        if len(replaced := places[serials >= self.capacity]):
            for frames in self.frames:
                frames.remove(replaced, self._next[replaced] >= 0)
        self.added += len(segments)

        last = segments.length.cumsum() - 1
        earlier = self._link(segments, serials, last)
        oldest = self.added - len(self)
        previous = np.where(earlier >= oldest, earlier % self.capacity, -1)
        self._next[places] = -1
        self._next[previous[previous >= 0]] = places[previous >= 0]
        if not places.all():  # once a lap, forget the streams that have left
            self._tips = {stream: tip for stream, tip in self._tips.items() if tip[1] >= oldest}

        reached = segments.reached
        for frames in self.frames:
            frames.add(places, previous, segments.observation, reached, segments.terminated)
        reward = segments.reward.astype(np.float32)
        self._write(places, {name: vars(segments)[name] for name in COLUMNS} | {"reward": reward})

    def _link(self, segments: Segments, serials: Array, last: Array) -> Array:
        """For each step, the serial of the one before it in its episode, or -1."""
        earlier: Array = np.where(np.roll(segments.terminated, 1), -1, serials - 1)
        ended = segments.truncated | segments.terminated[last]
        columns = (segments.stream, segments.start, segments.length, ended, serials[last])
        tips = []
        for stream, start, length, is_over, serial in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            expected, tip = self._tips.pop(stream, (-1, -1))
            tips.append(tip if start == expected else -1)
            if not is_over:
                self._tips[stream] = (start + length, serial)
        earlier[last + 1 - segments.length] = tips
        return earlier

    def _write(self, places: Array, columns: Mapping[str, Array]) -> None:
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = np.empty((self.capacity, *values.shape[1:]), values.dtype)
            self._columns[name][places] = values
        if self.priorities is not None:
            self.priorities.set(places, self.priorities.highest)

    def observations(self, places: Array, after: bool) -> Array:
        rows = np.empty((len(places), *self._layout.shape), self._layout.dtype)
        for frames in self.frames:
            frames.read(places, rows, after)
        return rows

    def _observation_bytes(self) -> float:
        """Per step of the full buffer, as far as can be told now."""
        held = sum(frames.bytes for frames in self.frames)
        return max(sum(frames.bytes_per_step for frames in self.frames), held / self.capacity)

    def _require_room(self, observation_bytes: float) -> None:
        needed = (self._step_bytes + observation_bytes) * self.capacity
        if needed > self._budget or self.capacity > MOST_STEPS:
            fits = min(int(self.capacity * self._budget / needed), MOST_STEPS)
            raise SettingsError(
                f"a replay buffer of {self.capacity:,} steps needs at least {needed / 1e9:,.1f} "
                f"GB, and {self._budget / 1e9:,.1f} GB are free for it; "
                f"lower buffer_size to under {fits:,}"
            )
