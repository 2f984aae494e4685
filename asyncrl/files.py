"""Writing a file so that it is never seen half done."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from asyncrl.errors import CheckpointError

PathLike = str | os.PathLike[str]

PARTIAL = ".asyncrl-partial"  # ends the name of a file that is being written


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as stream:
        stream.write(data)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """A stream that replaces the file only once it is whole and on disk."""
    file = path.resolve()
    partial = file.parent / f".{secrets.token_hex(8)}{PARTIAL}"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(
                partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)
            ) as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"can't write {file}: {error.strerror}") from error
