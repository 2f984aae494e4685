"""From the board to the recorder: every completed step is checked and counted here, once."""

from collections import deque
from collections.abc import Callable

import numpy as np

from asyncrl.acting.recorder import Recorder
from asyncrl.arrays import Array, grown
from asyncrl.envs.board import Board, Steps
from asyncrl.envs.layout import stuck
from asyncrl.errors import ObservationError
from asyncrl.reporting.stats import RECENT_EPISODES


class Collector:
    def __init__(
        self,
        board: Board,
        recorder: Recorder,
        on_unusable: Callable[[Array, ObservationError], None],
    ) -> None:
        self._on_unusable = on_unusable
        self.board = board
        self.recorder = recorder
        self.steps = 0
        self.dropped_steps = 0
        self.episodes = 0
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._returns = np.zeros(0)  # so far, of each row's episode
        self.finished = np.zeros(0, np.int64)  # the episodes of each row's stream
        self.total_returns = np.zeros(0)  # and the sum of their returns

    def open(self, rows: Array, streams: Array) -> None:
        if rows[-1] >= len(self._returns):
            size = max(int(rows[-1]) + 1, len(self._returns) * 3 // 2)
            self._returns, self.finished, self.total_returns = (
                grown(array, size) for array in (self._returns, self.finished, self.total_returns)
            )
            self.board.grow(size)
            self.recorder.grow(size)
        self._returns[rows] = self.finished[rows] = self.total_returns[rows] = 0
        self.recorder.open(rows, streams)

    def collect(self) -> None:
        """Record the steps on the board. An unusable one is dropped, and ends its stream."""
        rows = self.board.outcome.nonzero()[0]
        if not len(rows):
            return
        steps = self.board.take(rows)
        self.steps += len(rows)
        try:
            steps.require_usable(self.board.layout)
        except ObservationError as error:
            good = steps.usable(self.board.layout)
            self.dropped_steps += int((~good).sum())
            self._record(rows[good], Steps(*(column[good] for column in steps)))
            self.recorder.close(rows[~good])
            is_stuck = stuck(self.board.layout.split(steps.reached), steps.ended)
            self._on_unusable(rows[~good | is_stuck], error)
        else:
            self._record(rows, steps)

    def _record(self, rows: Array, steps: Steps) -> None:
        self.recorder.completed(
            rows, steps.reward, steps.terminated, steps.truncated, steps.reached
        )
        self._returns[rows] += steps.reward
        if np.count_nonzero(steps.ended):
            finished = rows[steps.ended]
            self.episodes += len(finished)
            returns = self._returns[finished]
            self.recent_returns.extend(returns.tolist())
            self.finished[finished] += 1
            self.total_returns[finished] += returns
            self._returns[finished] = 0
