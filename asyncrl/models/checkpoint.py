"""The checkpoint file: safetensors, with a JSON description. See docs/checkpoints.md."""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from asyncrl.arrays import Array
from asyncrl.envs.spaces import Spaces, shape_of, space_from_arrays, space_to_arrays
from asyncrl.errors import CheckpointError
from asyncrl.models.config import Model
from asyncrl.models.policy import Policy

FORMAT_VERSION = 1
LATEST = "latest.safetensors"  # in a run folder
ACTING = "policy."

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    spaces: Spaces
    model: Model
    tensors: Mapping[str, Array]  # the names of those that act start with ACTING
    version: int  # of the policy
    about: Mapping[str, Any]  # the env's id, the algorithm and the counters

    @property
    def policy(self) -> Policy:
        return Policy(self.spaces, self.model, acting_weights(self.tensors))

    def to_bytes(self) -> bytes:
        tensors = {f"network.{name}": tensor for name, tensor in self.tensors.items()}
        for role, space in vars(self.spaces).items():
            tensors |= {f"{role}.{name}": a for name, a in space_to_arrays(space).items()}
        description = {
            "format_version": FORMAT_VERSION,
            "model": asdict(self.model),
            "policy_version": self.version,
            "about": self.about,
        }
        return safetensors.numpy.save(
            {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()},
            metadata={"asyncrl": json.dumps(description, default=str)},
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the data") -> "Checkpoint":
        try:
            tensors = safetensors.numpy.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            description = json.loads(header["__metadata__"]["asyncrl"])
            if description["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{name} has checkpoint format {description['format_version']}, and this "
                    f"asyncrl reads up to {FORMAT_VERSION}; upgrade asyncrl"
                )
            checkpoint = cls(
                spaces=Spaces(
                    space_from_arrays(_under("observation_space.", tensors)),
                    space_from_arrays(_under("action_space.", tensors)),
                ),
                model=Model(**description["model"]),
                tensors=_under("network.", tensors),
                version=int(description["policy_version"]),
                about=dict(description["about"]),
            )
            _try_out(checkpoint.policy)
        except (SafetensorError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{name} is damaged or is not an asyncrl checkpoint ({error!r})"
            ) from error
        return checkpoint

    @classmethod
    def read(cls, path: PathLike) -> "Checkpoint":
        """The checkpoint in a file, or the latest one in a run folder."""
        file = _file_at(path)
        try:
            return cls.from_bytes(file.read_bytes(), str(file))
        except OSError as error:
            raise CheckpointError(f"can't read the checkpoint {file}: {error.strerror}") from error


def acting_weights(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The part of a network's tensors that a `Policy` takes."""
    return _under(ACTING, tensors)


def load(path: PathLike) -> Policy:
    """The policy in a checkpoint file or a run folder. It needs no env and no torch."""
    return Checkpoint.read(path).policy


def write_atomically(path: PathLike, data: bytes) -> None:
    """Replace the file only once the new one is whole and on disk."""
    file = _file_at(path).resolve()
    partial = file.parent / f".{secrets.token_hex(8)}.partial"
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
        raise CheckpointError(f"can't write the checkpoint {file}: {error.strerror}") from error


def _file_at(path: PathLike) -> Path:
    """The path itself, or if it names a folder, the latest checkpoint there."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"a checkpoint's path must be a str or a Path, not {path!r:.80}")
    file = Path(path).expanduser()
    return file / LATEST if file.is_dir() or os.fspath(path).endswith("/") else file


def _under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _try_out(policy: Policy) -> None:
    """Fail now, and not at the first action, if the weights don't fit the description."""
    if not all(np.isfinite(weight).all() for weight in policy.weights.values()):
        raise ValueError("its weights are not finite")
    space = policy.observation_space
    policy.act(np.full(shape_of(space), getattr(space, "start", 0)))
