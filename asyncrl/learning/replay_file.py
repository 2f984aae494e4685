"""A replay buffer as an .npz file, written and read an array at a time. See docs/checkpoints.md."""

import zipfile
from itertools import chain
from pathlib import Path

import numpy as np

from asyncrl.errors import CheckpointError, SettingsError
from asyncrl.files import replacing
from asyncrl.learning.replay import Replay


def write_replay(replay: Replay, path: Path, stamp: str) -> None:
    """`stamp` names the moment of the run that the buffer belongs to."""
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in chain([("stamp", np.array(stamp))], replay.saved()):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read_replay(replay: Replay, path: Path, stamp: str) -> None:
    """Fill the buffer, if the file exists and is of that moment."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
            if str(arrays["stamp"]) == stamp:
                replay.load(arrays)
    except FileNotFoundError:
        pass
    except SettingsError:
        raise
    except (OSError, zipfile.BadZipFile, EOFError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{path} is damaged or can't be read ({error!r}); "
            "delete it, and the run will warm up again"
        ) from error
