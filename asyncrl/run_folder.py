"""The folder that a trainer writes its checkpoints to."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from asyncrl.errors import SettingsError
from asyncrl.models.checkpoint import LATEST


@contextmanager
def claimed(folder: Path | None) -> Iterator[None]:
    """Create and lock the folder, refusing one whose checkpoint this run would overwrite."""
    with ExitStack() as stack:
        if folder is not None:
            try:
                for new in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                    stack.callback(_remove_if_empty, new)
                folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may share it
            except BlockingIOError:
                raise SettingsError(f"another trainer is using {folder}; choose another") from None
            except OSError as error:
                raise SettingsError(f"can't use {folder} as run_dir: {error.strerror}") from error
            if not os.access(folder, os.W_OK):
                raise SettingsError(f"can't use {folder} as run_dir: it is not writable")
            if (folder / LATEST).exists():
                raise SettingsError(f"{folder} already holds a run; choose another, or delete it")
        yield


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
