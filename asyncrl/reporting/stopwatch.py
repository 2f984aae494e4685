"""The time spent in runs."""

import time


class Stopwatch:
    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = seconds  # until it was last started or stopped
        self._started: float | None = None

    @property
    def is_running(self) -> bool:
        return self._started is not None

    @property
    def seconds(self) -> float:
        return self._seconds + (0 if self._started is None else time.monotonic() - self._started)

    def start(self) -> None:
        self._seconds, self._started = self.seconds, time.monotonic()

    def stop(self) -> None:
        self._seconds, self._started = self.seconds, None
