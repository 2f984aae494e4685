"""The observations of a replay buffer, with each frame stored once.

A step's next observation is the following step's own, and a stack of frames repeats all but the
newest of the stack before it. So a step holds only the numbers of its frames. Stacks are told by
comparing bytes, whatever made them, so what is read back is always what was written.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from asyncrl.arrays import Array
from asyncrl.envs.layout import Layout
from asyncrl.models.config import image_axes

DEEPEST_STACK = 32
SMALLEST_FRAME = 64  # in bytes; the numbers of smaller ones would take as much room as they save
COLOURS = 3
NUMBER_BYTES = 4
BLOCK_BYTES = 1 << 26  # saved or loaded at a time


class Part(NamedTuple):
    """Some of a row's bytes, as [outer, depth, inner]. A frame is one index of the middle axis."""

    span: slice
    outer: int
    depth: int
    inner: int

    @property
    def frame_bytes(self) -> int:
        return self.outer * self.inner

    def bytes_per_step(self, new_frames: float) -> float:
        """Those frames, their places in the free list, and the numbers of two stacks."""
        return new_frames * (self.frame_bytes + NUMBER_BYTES) + 2 * self.depth * NUMBER_BYTES

    def of(self, rows: Array) -> Array:
        """A view of this part of each row."""
        as_bytes = rows.reshape(len(rows), -1).view(np.uint8)
        return as_bytes[:, self.span].reshape(-1, self.outer, self.depth, self.inner)


def parts_of(layout: Layout) -> list[Part]:
    """Each array that may be a stack along its first or last axis, and the bytes between them."""
    parts, done = [], 0

    def add_plain(end: int) -> None:
        if end > done:
            parts.append(Part(slice(done, end), 1, 1, end - done))

    for leaf in layout.observation.arrays:
        span, shape, item = layout.slots[leaf.name].span, leaf.shape, leaf.dtype.itemsize
        if not isinstance(leaf.space, Box) or len(shape) < 2:
            continue
        stack = Part(span, 1, shape[0], math.prod(shape[1:]) * item)
        if len(shape) == 3 and image_axes(shape) == (0, 1) and shape[-1] not in (1, COLOURS):
            stack = Part(span, math.prod(shape[:-1]), shape[-1], item)
        if stack.depth <= DEEPEST_STACK and stack.frame_bytes >= SMALLEST_FRAME:
            add_plain(span.start)
            parts.append(stack)
            done = span.stop
    add_plain(math.prod(layout.shape) * layout.dtype.itemsize)
    return parts


class Frames:
    """One part of the observations before and after each step of a ring."""

    def __init__(self, part: Part, capacity: int, most_bytes: int) -> None:
        self.part = part
        most = min(2 * part.depth * capacity, most_bytes // part.frame_bytes)
        # Pages take memory only once they are written, and freed frames are used again first.
        self.pool: Array = np.empty((most, part.outer, part.inner), np.uint8)
        number = np.int32 if most < 1 << 31 else np.int64
        self._freed: Array = np.empty(most, number)
        self._free = self.touched = 0  # how many are in `_freed`; and were ever used
        self._before: Array = np.empty((capacity, part.depth), number)
        self._after: Array = np.empty((capacity, part.depth), number)
        self._steps = self._new_frames = 0
        self.written: list[Array] | None = None  # the numbers, if a mirror follows them

    @property
    def bytes(self) -> int:
        """Of the frames that it has room for now."""
        return self.touched * self.part.frame_bytes

    @property
    def bytes_per_step(self) -> float:
        """As the steps so far suggest; before there are any, the least possible."""
        return self.part.bytes_per_step(self._new_frames / self._steps if self._steps else 1)

    def add(
        self, places: Array, previous: Array, observed: Array, reached: Array, terminated: Array
    ) -> None:
        """Store steps. `previous` is the place of the step that each one follows, or -1."""
        depth, before, after = self.part.depth, self._before, self._after
        observed, reached = self.part.of(observed), self.part.of(reached)
        shifts = np.full(len(places), depth)  # how many frames each step brings
        for shift in (COLOURS, 1):
            if shift < depth and depth % shift == 0:
                shifts[(observed[:, :, shift:] == reached[:, :, :-shift]).all((1, 2, 3))] = shift
        shifts[terminated] = depth  # for the episode that comes next
        self._steps += len(places)
        self._new_frames += int(shifts.sum())

        starts = previous < 0
        # Newest first, because a frame's number comes from one that is newer in an earlier stack.
        for frame in reversed(range(depth)):
            is_old = frame + shifts < depth
            is_new = ~(is_old | terminated)
            after[places[is_new], frame] = self._store(reached[is_new, :, frame])
            after[places[is_old], frame] = before[places[is_old], frame + shifts[is_old]]
            before[places[starts], frame] = self._store(observed[starts, :, frame])
            before[places[~starts], frame] = after[previous[~starts], frame]
        after[places[terminated]] = before[places[terminated]]

    def remove(self, places: Array, is_followed: Array) -> None:
        """Free the frames that only these steps use. No step that they follow may remain."""
        before, after = self._before[places], self._after[places]
        is_passed_on = (before[:, :, None] == after[:, None, :]).any(2)
        freed = np.concatenate([before[~is_passed_on], after[~is_followed].ravel()])
        self._freed[self._free : self._free + len(freed)] = freed
        self._free += len(freed)

    def numbers(self, places: Array, after: bool) -> Array:
        """In the pool, as [places, depth]."""
        numbers: Array = (self._after if after else self._before)[places]
        return numbers

    def read(self, places: Array, rows: Array, after: bool) -> None:
        """Fill this part of `rows` with what came before the steps, or after them."""
        stacks, numbers = self.part.of(rows), self.numbers(places, after)
        for frame in range(self.part.depth):
            stacks[:, :, frame] = self.pool.take(numbers[:, frame], 0)

    def saved(self, name: str, places: Array) -> Iterator[tuple[str, Array]]:
        """These steps as named arrays, none of them large."""
        numbers = np.stack([self._before[places], self._after[places]])
        used, renumbered = np.unique(numbers, return_inverse=True)
        yield f"{name}.numbers", renumbered.reshape(numbers.shape).astype(numbers.dtype)
        size = max(BLOCK_BYTES // self.part.frame_bytes, 1)
        for block, start in enumerate(range(0, len(used), size)):
            yield f"{name}.frames.{block}", self.pool[used[start : start + size]]

    def load(self, name: str, arrays: Mapping[str, Array], steps: int) -> Iterator[None]:
        """Take the last `steps` of what `saved` gave into the first places, a block at a time."""
        numbers = arrays[f"{name}.numbers"][:, -steps:]
        used, renumbered = np.unique(numbers, return_inverse=True)
        self._before[:steps], self._after[:steps] = renumbered.reshape(numbers.shape)
        block = start = 0
        while self.touched < len(used):
            frames = arrays[f"{name}.frames.{block}"]
            wanted = used[self.touched : used.searchsorted(start + len(frames))]
            self._store(frames[wanted - start])
            block, start = block + 1, start + len(frames)
            yield

    def _store(self, frames: Array) -> Array:
        reused = min(len(frames), self._free)
        fresh = np.arange(self.touched, self.touched + len(frames) - reused)
        numbers = np.concatenate([self._freed[self._free - reused : self._free], fresh])
        self.pool[numbers] = frames
        if self.written is not None:
            self.written.append(numbers)
        self._free -= reused
        self.touched += len(fresh)
        return numbers
