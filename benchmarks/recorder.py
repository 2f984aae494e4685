"""The folder through which a runner reports to the benchmark.

Times are `time.monotonic()`, which all processes on a machine share.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.job import Job


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def progress_file(self) -> Path:
        return self.path / "progress.txt"

    @property
    def lateness_file(self) -> Path:
        return self.path / "lateness.npy"

    @property
    def returns_file(self) -> Path:
        return self.path / "returns.txt"

    @property
    def stop_file(self) -> Path:
        return self.path / "stop"

    @property
    def solved_file(self) -> Path:
        return self.path / "solved"

    def progress(self) -> list[tuple[float, int]]:
        """Times and totals: of trained steps, or for a replay algorithm, of updates."""
        rows = map(str.split, self.progress_file.read_text().splitlines())
        return [(float(at), int(steps)) for at, steps in rows]

    def returns(self) -> list[tuple[float, int, float]]:
        """Times, trained steps and the mean return of the last 100 training episodes."""
        rows = map(str.split, self.returns_file.read_text().splitlines())
        return [(float(at), int(steps), float(mean)) for at, steps, mean in rows]

    def snapshots(self) -> list[tuple[float, Path]]:
        """The time and the file of each snapshot, oldest first."""
        paths = self.path.glob("snapshot-*")
        return sorted((float(path.stem.removeprefix("snapshot-")), path) for path in paths)


class Recorder:
    """The runner's side of a `RunFolder`."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self.job = job
        self.folder = folder
        self._total = 0
        self._last_snapshot = 0.0

    @classmethod
    def from_command_line(cls) -> "Recorder":
        job, folder = sys.argv[1:]
        return cls(Job.from_json(job), RunFolder(Path(folder)))

    @property
    def should_stop(self) -> bool:
        return self.folder.stop_file.exists()

    def record(self, total: int) -> bool:
        """Note the progress, and return whether a snapshot is due."""
        if total == self._total:
            return False
        self._total = total
        now = time.monotonic()
        with self.folder.progress_file.open("a") as file:
            file.write(f"{now} {total}\n")
        interval = self.job.snapshot_interval
        return interval is not None and now - self._last_snapshot >= interval

    def note_return(self, steps: int, mean_return: float | None) -> None:
        """Every runner does this at its end."""
        mean = "nan" if mean_return is None else mean_return
        with self.folder.returns_file.open("a") as file:
            file.write(f"{time.monotonic()} {steps} {mean}\n")

    @contextmanager
    def snapshot(self, suffix: str) -> Iterator[Path]:
        """Yield a path to save a policy to. The snapshot dates from when it is complete."""
        draft = self.folder.path / f"draft{suffix}"
        yield draft
        self._last_snapshot = time.monotonic()
        draft.rename(self.folder.path / f"snapshot-{self._last_snapshot}{suffix}")
