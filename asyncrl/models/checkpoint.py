"""The checkpoint file: safetensors, with a JSON description. See docs/checkpoints.md."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from asyncrl.arrays import Array
from asyncrl.envs.layout import STATE
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import CheckpointError, SettingsError
from asyncrl.files import PathLike, write_atomically
from asyncrl.models.config import CUSTOM, Head, Model, as_model
from asyncrl.models.policy import Policy

FORMAT_VERSION = 1
LATEST = "latest.safetensors"  # in a run folder
REPLAY = "replay.npz"  # beside the checkpoint that it belongs to
ACTING, TARGET = "policy.", "target."
_LEARNED_BY = {"distribution": "PPO or IMPALA", "values": "DQN", "squashed": "SAC"}

Place = PathLike | IO[bytes]  # a file, a run folder or a binary stream


@dataclass(frozen=True)
class Checkpoint:
    spaces: Spaces
    model: Model
    tensors: Mapping[str, Array]  # the names of those that act start with ACTING
    version: int  # of the policy
    about: Mapping[str, Any]  # the env's id, the algorithm and the counters
    name: str = field(default="the data", compare=False)  # where it was read from
    folder: Path | None = field(default=None, compare=False)  # where its replay buffer may be

    @property
    def policy(self) -> Policy:
        return Policy(self.spaces, self.model, acting_weights(self.tensors))

    def tried_policy(self) -> Policy:
        """Fail now, and not at the first action, if the weights don't fit the description."""
        if self.model.language is not None:
            raise CheckpointError(f"{self.name} holds a language model; use asyncrl.ChatAgent.load")
        policy = self.policy
        layout = policy.layout
        with _blamed_on(self.name, self.model):
            fields = layout.observation.blank(1)
            if layout.initial_state is not None:
                fields[STATE] = layout.initial_state[None]
            parameters, _ = policy.forward(fields)
            if parameters.shape != (1, layout.actions.parameters):
                raise ValueError("its weights don't fit its action space")
        return policy

    def to_bytes(self) -> bytes:
        tensors = {f"network.{name}": tensor for name, tensor in self.tensors.items()}
        description = {
            "format_version": FORMAT_VERSION,
            **self.spaces.describe(tensors),
            "model": self.model.describe(),
            "policy_version": self.version,
            "about": self.about,
        }
        return safetensors.numpy.save(
            {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()},
            metadata={"asyncrl": json.dumps(description, default=str)},
        )

    @classmethod
    def from_bytes(cls, data: bytes, model: Model | None, name: str = "the data") -> "Checkpoint":
        """`model` supplies the encoder, if the checkpoint's was the user's own."""
        with _blamed_on(name, None):
            tensors = safetensors.numpy.load(data)
            description = _description(data)
            if description["format_version"] > FORMAT_VERSION:
                raise CheckpointError(
                    f"{name} has checkpoint format {description['format_version']}, and this "
                    f"asyncrl reads up to {FORMAT_VERSION}; upgrade asyncrl"
                )
            fields = dict(description["model"])
            if fields["encoder"] == CUSTOM:
                if model is None or not model.is_custom:
                    raise CheckpointError(
                        f"{name} was trained with your own module, whose code a checkpoint never "
                        "holds; supply it again, as in asyncrl.load(path, model=MyEncoder())"
                    )
                fields["encoder"] = model.encoder
            network = _under("network.", tensors)
            if not all(np.isfinite(weight).all() for weight in acting_weights(network).values()):
                raise ValueError("its weights are not finite")
            return cls(
                spaces=Spaces.rebuild(description, tensors),
                model=Model(**fields),
                tensors=network,
                version=int(description["policy_version"]),
                about=dict(description["about"]),
                name=name,
            )

    @classmethod
    def read(cls, place: Place, model: Model | None = None) -> "Checkpoint":
        """The checkpoint in a file or a stream, or the latest one in a run folder."""
        if hasattr(place, "read"):
            with _stream_errors():
                data = bytes(memoryview(place.read()))
            return cls.from_bytes(data, model, "the stream")
        file = file_at(place)
        try:
            checkpoint = cls.from_bytes(file.read_bytes(), model, str(file))
        except OSError as error:
            raise CheckpointError(f"can't read the checkpoint {file}: {error.strerror}") from error
        return replace(checkpoint, folder=file.parent.absolute())

    def write(self, place: Place) -> None:
        data = self.to_bytes()
        if hasattr(place, "write"):
            with _stream_errors():
                place.write(data)
            return
        file = file_at(place)
        if file.name == LATEST and file != Path(place).expanduser():
            require_own_folder(file.parent, self.about.get("run_id"))
        write_atomically(file, data)

    def require_head(self, head: Head) -> None:
        if self.model.head != head:
            raise SettingsError(
                f"{self.name} holds a policy for {_LEARNED_BY[self.model.head]}, "
                f"which {_LEARNED_BY[head]} can't use"
            )

    def require_for(self, spaces: Spaces, model: Model | None) -> None:
        if self.spaces != spaces:
            raise SettingsError(f"{self.name} is for {self.spaces}, not {spaces}")
        if model is None or (self.model.is_custom and model == Model(encoder=model.encoder)):
            return  # a module alone leaves the rest of the model to the checkpoint
        held, wanted = (
            each.describe() | {"activation": each.nonlinearity}
            for each in (self.model, replace(model, head=self.model.head))
        )
        if differences := [f"{k}={held[k]!r}" for k in held if held[k] != wanted.get(k)]:
            raise SettingsError(f"{self.name} holds a different model: {', '.join(differences)}")


def require_own_folder(folder: Path, run_id: object) -> None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if _description((folder / LATEST).read_bytes())["about"]["run_id"] != run_id:
            raise CheckpointError(f"{folder} holds another run; save somewhere else")


def acting_weights(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The part of a network's tensors that a `Policy` takes."""
    return _under(ACTING, tensors)


def load(path: Place, *, model: object = None) -> Policy:
    """The policy in a checkpoint file, a run folder or a binary stream. It needs no env.

    If it was trained with your own module, pass one like it as `model`.
    """
    return Checkpoint.read(path, None if model is None else as_model(model)).tried_policy()


def _description(data: bytes) -> Any:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return json.loads(header["__metadata__"]["asyncrl"])


@contextmanager
def _blamed_on(name: str, model: Model | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (
        SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        AssertionError,
        RuntimeError,
    ) as error:
        cause = "is damaged or is not an asyncrl checkpoint"
        if model is not None and model.is_custom:
            cause = "doesn't fit the module that was given as its model"
        raise CheckpointError(f"{name} {cause} ({error!r})") from error


@contextmanager
def _stream_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"a checkpoint needs an open binary stream ({error!r})") from error


def file_at(path: object) -> Path:
    """The path itself, or if it names a folder, the latest checkpoint there."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"a checkpoint's path must be a str or a Path, not {path!r:.80}")
    file = Path(path).expanduser()
    return file / LATEST if file.is_dir() or os.fspath(path).endswith("/") else file


def _under(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
