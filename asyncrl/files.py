"""Writing a file so that it is never seen half done."""

import os
import secrets
from pathlib import Path

from asyncrl.errors import CheckpointError

PathLike = str | os.PathLike[str]

PARTIAL = ".asyncrl-partial"  # ends the name of a file that is being written


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file only once the new one is whole and on disk."""
    file = path.resolve()
    partial = file.parent / f".{secrets.token_hex(8)}{PARTIAL}"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CheckpointError(f"can't write {file}: {error.strerror}") from error
