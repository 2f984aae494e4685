"""The steps that the learner has received and not yet trained on."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from asyncrl.algorithms.views import SlidingWindows
from asyncrl.arrays import Array
from asyncrl.wire.segments import SegmentQueue, Segments


class Intake:
    """Hands segments on as they came."""

    def __init__(self) -> None:
        self._queue = SegmentQueue()

    @property
    def ready(self) -> int:
        """The steps that can be taken now."""
        return self._queue.steps

    @property
    def steps(self) -> int:
        return self.ready

    def put(self, segments: Segments) -> None:
        self._queue.put(segments)

    def close(self, streams: Array) -> None:
        """Note that no more steps of these streams will come."""

    def take(self, steps: int) -> tuple[Segments, int]:
        """The oldest steps, and how many of them no earlier call has given."""
        return self._queue.take(steps), steps


@dataclass
class _Run:
    """Consecutive steps of one stream, from the start of its next window."""

    parts: list[Segments] = field(default_factory=list)
    steps: int = 0
    repeated: int = 0  # how many of the first were in the last window too


class WindowedIntake(Intake):
    """Joins each stream's segments, and cuts them again into windows, which it never splits."""

    def __init__(self, view: SlidingWindows) -> None:
        self._view = view
        self._runs: dict[int, _Run] = {}
        self._windows: deque[tuple[Segments, int]] = deque()  # each with its count of new steps
        self._steps = self._ready = 0

    @property
    def ready(self) -> int:
        return self._ready

    @property
    def steps(self) -> int:
        return self._steps

    def put(self, segments: Segments) -> None:
        view = self._view
        self._steps += len(segments)
        for piece in segments.pieces(at_terminations=not view.across_episodes):
            run = self._runs.setdefault(int(piece.stream[0]), _Run())
            run.parts.append(piece)
            run.steps += len(piece)
            if run.steps >= view.length:
                rest = Segments.fuse(run.parts)
                while len(rest) >= view.length:
                    self._offer(rest.split(view.length)[0], view.length - run.repeated)
                    rest, run.repeated = rest.split(view.interval)[1], view.length - view.interval
                run.parts, run.steps = [rest] if len(rest) else [], len(rest)
            if piece.truncated[0] or (piece.terminated[-1] and not view.across_episodes):
                self._finish(int(piece.stream[0]))

    def close(self, streams: Array) -> None:
        for stream in streams.tolist():
            self._finish(stream)

    def take(self, steps: int) -> tuple[Segments, int]:
        windows, new = [], 0
        while new < steps:
            window, own = self._windows.popleft()
            windows.append(window)
            new += own
        self._steps -= new
        self._ready -= new
        return Segments.join(windows), new

    def _finish(self, stream: int) -> None:
        run = self._runs.pop(stream, _Run())
        if run.steps > run.repeated:
            rest = Segments.fuse(run.parts)
            np.logical_or(rest.truncated, ~rest.terminated[-1], out=rest.truncated)
            self._offer(rest, run.steps - run.repeated)

    def _offer(self, window: Segments, new: int) -> None:
        self._windows.append((window, new))
        self._ready += new
