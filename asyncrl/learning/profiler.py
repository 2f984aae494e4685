"""A trace of a live learner's updates."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from asyncrl.errors import UsageError
from asyncrl.files import replacing

MOST_SECONDS = 3.0  # of updates, after which it records no more: one can make 100 MB of trace


class Profiler:
    def __init__(self) -> None:
        self._profile: profiler.profile | None = None
        self._seconds_left = 0.0

    def start(self) -> None:
        if self._profile is not None:
            raise UsageError("the learner is being profiled already; call stop_gpu_profiling")
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each of its stages
        self._profile = profiler.profile(activities=profiler.supported_activities())
        self._profile.start()
        self._seconds_left = MOST_SECONDS

    @contextmanager
    def update(self) -> Iterator[None]:
        if self._profile is None or self._seconds_left <= 0:
            yield
            return
        started = time.perf_counter()
        with profiler.record_function("update"):
            yield
        self._seconds_left -= time.perf_counter() - started
        if self._seconds_left <= 0:
            self._profile.stop()

    def stop(self, path: Path) -> str:
        """If the file can't be made, it is kept for another call."""
        if self._profile is None:
            raise UsageError("the learner is not being profiled; call start_gpu_profiling")
        if self._seconds_left > 0:
            self._seconds_left = 0
            self._profile.stop()
        with replacing(path) as stream, tempfile.NamedTemporaryFile(suffix=".json") as trace:
            profile, self._profile = self._profile, None
            profile.export_chrome_trace(trace.name)  # which reports no failure to write
            stream.write(Path(trace.name).read_bytes())
        return str(path)
