"""The folder that holds a run: its settings, metrics and checkpoints. See docs/runs.md."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from asyncrl.errors import CheckpointError, SettingsError
from asyncrl.files import PARTIAL, write_atomically
from asyncrl.models.checkpoint import LATEST, REPLAY

FORMAT_VERSION = 1
BEST, SETTINGS, METRICS = "best.safetensors", "settings.json", "metrics.jsonl"
EPISODES = "episodes.msgpack"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.latest = path / LATEST
        self.best = path / BEST
        self.episodes = path / EPISODES

    @classmethod
    @contextmanager
    def claimed(cls, path: Path) -> Iterator[Self]:
        """Create and lock the folder. If it was new and stays empty, it is removed again."""
        with ExitStack() as stack:
            try:
                for new in reversed([p for p in (path, *path.parents) if not p.exists()]):
                    stack.callback(_remove_if_empty, new)
                path.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
            except BlockingIOError:
                raise SettingsError(f"another trainer is using {path}; choose another") from None
            except OSError as error:
                raise SettingsError(f"can't use {path} as run_dir: {error.strerror}") from error
            if not os.access(path, os.W_OK):
                raise SettingsError(f"can't use {path} as run_dir: it is not writable")
            yield cls(path)

    @property
    def is_used(self) -> bool:
        return any(
            (self.path / name).exists()
            for name in (LATEST, BEST, REPLAY, SETTINGS, METRICS, EPISODES)
        )

    def read_settings(self) -> dict[str, Any]:
        """What `write_settings` wrote; empty if it never did."""
        file = self.path / SETTINGS
        try:
            settings = dict(json.loads(file.read_bytes()))
            is_newer = (version := settings.pop("format_version")) > FORMAT_VERSION
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            raise CheckpointError(f"{file} is damaged or is not asyncrl's ({error!r})") from error
        if is_newer:
            raise CheckpointError(
                f"{self.path} has run folder format {version}, and this asyncrl reads up to "
                f"{FORMAT_VERSION}; upgrade asyncrl"
            )
        return settings

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2, default=str)
        write_atomically(self.path / SETTINGS, f"{text}\n".encode())

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows, less a last one that was cut off as it was written."""
        file, rows = self.path / METRICS, []
        try:
            lines = file.read_bytes().splitlines(keepends=True) if file.exists() else []
        except OSError as error:
            raise CheckpointError(f"can't read {file}: {error.strerror}") from error
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    rows.append(row | {"trained_steps": int(row["trained_steps"])})
            except (ValueError, TypeError, KeyError, RecursionError):
                if line.endswith(b"\n"):
                    raise CheckpointError(
                        f"line {number} of {file} is damaged; delete it"
                    ) from None
        return rows

    def append_metrics(self, row: Mapping[str, float]) -> None:
        try:
            with (self.path / METRICS).open("ab") as file:
                file.write(_line(row))
        except OSError as error:
            raise CheckpointError(f"can't write {self.path / METRICS}: {error.strerror}") from error

    def rewind(self, trained_steps: int) -> None:
        """Clear away what a killed process wrote after its last checkpoint."""
        self.read_settings()  # which refuses a newer format
        for file in self.path.glob(f".*{PARTIAL}"):
            file.unlink()
        if (self.path / METRICS).exists():
            kept = [row for row in self.read_metrics() if row["trained_steps"] <= trained_steps]
            write_atomically(self.path / METRICS, b"".join(map(_line, kept)))


def _line(row: Mapping[str, float]) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
