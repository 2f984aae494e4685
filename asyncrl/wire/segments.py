"""Trajectory segments: what actors send and the learner trains on."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from asyncrl.arrays import Array
from asyncrl.errors import ProtocolError

STEP_COLUMNS = ("observation", "action", "log_prob", "version", "reward", "terminated")
SEGMENT_COLUMNS = ("stream", "start", "length", "truncated", "next_observation")
FLAT_COLUMNS = {*STEP_COLUMNS, *SEGMENT_COLUMNS} - {"observation", "action", "next_observation"}


@dataclass(frozen=True)
class Segments:
    """Runs of consecutive steps, each from one stream, laid end to end.

    A segment may span terminations, but a truncation ends it. So the observation that follows a
    step is in the next row, or in `next_observation` for a segment's last step.
    """

    # One row per step.
    observation: Array  # raw, as the env gave it
    action: Array  # as sampled, before it was fitted to the action space
    log_prob: Array  # of that sample, under the policy that drew it; NaN if it wasn't drawn
    version: Array  # of that policy
    reward: Array  # raw
    terminated: Array
    # One row per segment.
    stream: Array  # one env's identity, never used again
    start: Array  # the index in its stream of the first step
    length: Array
    truncated: Array  # the episode is known to have been cut short after the last step
    next_observation: Array

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def reached(self) -> Array:
        """The observation after each step. After a termination, it may be the next episode's."""
        reached = np.roll(self.observation, -1, 0)
        reached[self.length.cumsum() - 1] = self.next_observation
        return reached

    @classmethod
    def checked(cls, columns: dict[str, Array]) -> "Segments":
        """Segments from columns that arrived over the wire."""
        if set(columns) != {*STEP_COLUMNS, *SEGMENT_COLUMNS}:
            raise ProtocolError(f"segments can't have the columns {list(columns)}")
        length = columns["length"]
        if length.ndim != 1 or not len(length) or length.dtype.kind != "i" or length.min() < 1:
            raise ProtocolError("segment lengths must be positive integers")
        for names, rows in ((STEP_COLUMNS, length.sum()), (SEGMENT_COLUMNS, len(length))):
            if any(columns[name].shape[:1] != (rows,) for name in names):
                raise ProtocolError("the columns of segments disagree with their lengths")
        if any(columns[name].ndim != 1 for name in FLAT_COLUMNS):
            raise ProtocolError("a column of segments has too many dimensions")
        if any(columns[name].dtype != bool for name in ("terminated", "truncated")):
            raise ProtocolError("the flags of segments must be booleans")
        return cls(**columns)

    @classmethod
    def join(cls, parts: Sequence["Segments"]) -> "Segments":
        """The parts, copied end to end."""
        columns = STEP_COLUMNS + SEGMENT_COLUMNS
        return cls(**{name: np.concatenate([vars(p)[name] for p in parts]) for name in columns})

    @classmethod
    def fuse(cls, parts: Sequence["Segments"]) -> "Segments":
        """One segment, from single ones that follow each other in a stream."""
        joined = cls.join(parts)
        return replace(
            joined,
            stream=joined.stream[:1],
            start=joined.start[:1],
            length=joined.length.sum(keepdims=True),
            truncated=joined.truncated[-1:],
            next_observation=parts[-1].next_observation,
        )

    def pieces(self, at_terminations: bool) -> Iterator["Segments"]:
        """Copies of the segments, one by one, and perhaps cut after each termination."""
        columns, first = vars(self), 0
        for index, length in enumerate(self.length.tolist()):
            rest = Segments(
                **{name: columns[name][first : first + length] for name in STEP_COLUMNS},
                **{name: columns[name][index : index + 1] for name in SEGMENT_COLUMNS},
            )
            first += length
            ends = (rest.terminated[:-1] & at_terminations).nonzero()[0] + 1
            for steps in np.diff(ends, prepend=0):
                piece, rest = rest.split(steps)
                yield Segments.join([piece])
            yield Segments.join([rest])

    def split(self, steps: int) -> tuple["Segments", "Segments"]:
        """The first `steps` steps and the rest. A segment that straddles the cut becomes two."""
        ends = self.length.cumsum()
        last = int(ends.searchsorted(steps))  # holds the head's last step
        spill = int(ends[last]) - steps
        columns = vars(self)
        head = {name: columns[name][:steps] for name in STEP_COLUMNS}
        tail = {name: columns[name][steps:] for name in STEP_COLUMNS}
        for name in SEGMENT_COLUMNS:
            head[name] = columns[name][: last + 1].copy()
            tail[name] = columns[name][last + (spill == 0) :].copy()
        if spill:
            head["length"][-1] -= spill
            head["truncated"][-1] = False
            head["next_observation"][-1] = self.observation[steps]
            tail["start"][0] += head["length"][-1]
            tail["length"][0] = spill
        return Segments(**head), Segments(**tail)


class SegmentQueue:
    """First in, first out, measured in steps. Credit bounds it."""

    def __init__(self) -> None:
        self._parts: deque[Segments] = deque()
        self.steps = 0

    def put(self, segments: Segments) -> None:
        self._parts.append(segments)
        self.steps += len(segments)

    def take(self, steps: int) -> Segments:
        """Exactly the oldest `steps` steps, in arrays of their own."""
        self.steps -= steps
        taken = []
        while steps:
            part = self._parts.popleft()
            if len(part) > steps:
                part, rest = part.split(steps)
                self._parts.appendleft(rest)
            taken.append(part)
            steps -= len(part)
        return Segments.join(taken)
