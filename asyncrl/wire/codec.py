"""Messages as frames: one msgpack header, then one raw frame per array."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np

from asyncrl.arrays import Array
from asyncrl.errors import ProtocolError

MAX_HEADER_BYTES = 1 << 14
MAX_FRAME_BYTES = 1 << 28

DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQefd"}
_SCALARS = {int, float, bool, str, type(None)}


@dataclass(frozen=True)
class Message:
    kind: str
    fields: Mapping[str, Any] = field(default_factory=dict)  # each is one of _SCALARS
    arrays: Mapping[str, Array] = field(default_factory=dict)

    def __getitem__(self, name: str) -> int:
        """A field that must be an integer."""
        if not isinstance(value := self.fields.get(name), int):
            raise ProtocolError(f"a {self.kind:.40} message needs the integer field {name}")
        return value

    @property
    def json(self) -> Any:
        """What `as_json` put among its arrays."""
        return json.loads(self.arrays["json"].tobytes())


def as_json(content: object) -> dict[str, Array]:
    """Content that nests, or that may be too long for a header."""
    return {"json": np.frombuffer(json.dumps(content).encode(), np.uint8)}


def encode(message: Message) -> list[Any]:
    """All of a message's frames, checked, so that a send can't fail halfway."""
    layout, frames = [], []
    for name, array in message.arrays.items():
        if array.dtype.str not in DTYPES:
            raise ProtocolError(f"{name} has dtype {array.dtype}, which can't be sent")
        if array.nbytes > MAX_FRAME_BYTES:
            raise ProtocolError(f"{name} has {array.nbytes} bytes; the limit is {MAX_FRAME_BYTES}")
        layout.append((name, array.dtype.str, array.shape))
        frames.append(np.ascontiguousarray(array))
    header = msgpack.packb((message.kind, message.fields, layout), default=_scalar)
    if len(header) > MAX_HEADER_BYTES:
        raise ProtocolError(f"a header has {len(header)} bytes; the limit is {MAX_HEADER_BYTES}")
    return [header, *frames]


def decode(frames: Sequence[Any]) -> Message:
    """The message in `frames`. Its arrays are read-only views of them."""
    try:
        if len(frames[0]) > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over {MAX_HEADER_BYTES} bytes")
        kind, fields, layout = msgpack.unpackb(frames[0])
        if not isinstance(kind, str) or not _SCALARS.issuperset(map(type, fields.values())):
            raise ValueError("its kind must be text, and its fields can't nest")
        arrays = {
            name: _view(frame, DTYPES[dtype], shape)
            for (name, dtype, shape), frame in zip(layout, frames[1:], strict=True)
        }
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed message: {error!r}") from error
    return Message(kind, fields, arrays)


def _scalar(value: object) -> object:
    if not isinstance(value, np.generic):
        raise ProtocolError(f"{value!r:.80} can't be sent")
    return value.item()


def _view(frame: Any, dtype: np.dtype[Any], shape: list[int]) -> Array:
    if any(type(size) is not int or size < 0 for size in shape):
        raise ValueError(f"{shape} is not a shape")
    if math.prod(shape) * dtype.itemsize != memoryview(frame).nbytes:
        raise ValueError(f"a frame doesn't hold {shape} of {dtype}")
    array = np.frombuffer(frame, dtype).reshape(shape)
    if dtype.kind == "b":  # whose bytes must be 0 or 1
        array = np.asarray(array.view(np.uint8) != 0)
    array.flags.writeable = False
    return array
