"""A runner's process tree, seen from outside: its clock, its memory and its end."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.job import Job
from benchmarks.recorder import RunFolder

ROOT = Path(__file__).parent.parent
POLL_INTERVAL = 0.1
START_TIMEOUT = 180.0
STOP_TIMEOUT = 60.0
MEMORY_INTERVAL = 0.5
MEMORY_CORE_SHARE = 0.01  # reading PSS walks page tables, so large trees are read less often


class RunFailed(Exception):
    """A runner crashed or hung."""


class Run:
    """One runner, in a fresh process and a temporary folder that last as long as the `with`."""

    def __init__(self, command: list[str], job: Job) -> None:
        self.job = job
        self.peak_bytes = 0
        self._command = [*command, job.to_json()]
        self._pauses: list[tuple[float, float]] = []
        self._next_memory_sample = 0.0

    def __enter__(self) -> "Run":
        self._directory = tempfile.TemporaryDirectory(prefix="benchmark-")
        self.folder = RunFolder(Path(self._directory.name))
        self._log = self.folder.path / "log.txt"
        with self._log.open("w") as log:
            self._started = time.monotonic()
            command = [*self._command, self._directory.name]
            self._process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
        return self

    def __exit__(self, *exception: object) -> None:
        self._for_each_process(psutil.Process.kill)
        self._process.wait()
        self._directory.cleanup()

    @property
    def running(self) -> bool:
        if self._process.poll():
            raise self._failure(f"exited with status {self._process.returncode}")
        return self._process.returncode is None

    def age(self, at: float) -> float:
        """Seconds from process start to the monotonic time `at`, less those spent paused."""
        paused = sum(min(end, at) - start for start, end in self._pauses if start < at)
        return at - self._started - paused

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline and not until():
            if time.monotonic() >= self._next_memory_sample:
                self._sample_memory()
            time.sleep(POLL_INTERVAL)

    def wait_for_first_update(self) -> None:
        self.wait(START_TIMEOUT, until=self.folder.progress_file.exists)
        if not self.folder.progress_file.exists():
            raise self._failure("made no update")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Freeze the tree and its clock, so that work done meanwhile costs the library nothing."""
        self._for_each_process(psutil.Process.suspend)
        start = time.monotonic()
        try:
            self._sample_memory()
            yield
        finally:
            self._pauses.append((start, time.monotonic()))
            self._for_each_process(psutil.Process.resume)

    def stop(self) -> None:
        self._sample_memory()
        self.folder.stop_file.touch()
        self.wait(STOP_TIMEOUT)
        if self.running:
            raise self._failure("did not stop")

    def _sample_memory(self) -> None:
        start = time.process_time()
        sizes: list[int] = []
        self._for_each_process(lambda process: sizes.append(process.memory_full_info().pss))
        self.peak_bytes = max(self.peak_bytes, sum(sizes))
        rest = (time.process_time() - start) / MEMORY_CORE_SHARE
        self._next_memory_sample = time.monotonic() + max(rest, MEMORY_INTERVAL)

    def _for_each_process(self, action: Callable[[psutil.Process], None]) -> None:
        if self._process.poll() is not None:
            return
        root = psutil.Process(self._process.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is exiting
                action(process)

    def _failure(self, what: str) -> RunFailed:
        tail = self._log.read_text(errors="replace").splitlines()[-30:]
        return RunFailed("\n".join([f"the runner {what}; its log ends:", *tail]))
