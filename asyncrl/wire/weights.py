"""Versioned weights, cut into messages and put together again."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from asyncrl.arrays import Array
from asyncrl.wire.codec import Message

CHUNK_BYTES = 1 << 22
INCARNATION = 1_000_000


class PolicyState(NamedTuple):
    """The weights that act, and their version."""

    weights: Mapping[str, Array]
    version: int


def after_a_restart(known: int) -> int:
    """A new learner's first version: well above any that the old one can have reached since."""
    return (known + INCARNATION // 10) // INCARNATION * INCARNATION + INCARNATION


def to_chunks(state: PolicyState) -> list[Message]:
    """Messages that hold a snapshot of `state`."""
    data = np.frombuffer(safetensors.numpy.save(dict(state.weights)), np.uint8)
    return [
        Message(
            "weights",
            {"version": state.version, "offset": offset, "size": len(data)},
            {"data": data[offset : offset + CHUNK_BYTES]},
        )
        for offset in range(0, len(data), CHUNK_BYTES)
    ]


class Assembler:
    """Collects chunks. One that is out of place discards the transfer, to be asked for again."""

    def __init__(self) -> None:
        self._chunks: list[Array] = []
        self._expected = (0, 0)  # version, offset

    def add(self, chunk: Message) -> PolicyState | None:
        """The weights, if this chunk completes them."""
        version, offset = chunk["version"], chunk["offset"]
        if offset == 0:
            self._chunks = []
        elif (version, offset) != self._expected:
            return None
        self._chunks.append(chunk.arrays["data"])
        self._expected = (version, offset + len(self._chunks[-1]))
        if self._expected[1] < chunk["size"]:
            return None
        data, self._chunks, self._expected = b"".join(c.data for c in self._chunks), [], (0, 0)
        return PolicyState(safetensors.numpy.load(data), version)
