"""Versioned weights, cut into messages and put together again."""

import math
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncrl.arrays import Array
from asyncrl.wire.codec import DTYPES, Message, as_json

CHUNK_BYTES = 1 << 22
SMALL_PIECES = 16  # those of which a chunk holds more than this many share one
INCARNATION = 1_000_000


class PolicyState(NamedTuple):
    """The weights that act, and their version."""

    weights: Mapping[str, Array]
    version: int


def after_a_restart(known: int) -> int:
    """A new learner's first version: well above any that the old one can have reached since."""
    return (known + INCARNATION // 10) // INCARNATION * INCARNATION + INCARNATION


def to_chunks(state: PolicyState) -> list[Message]:
    """Messages that hold `state`, whose arrays must never change. Only small ones are copied."""
    # The widest come first, so that each is aligned where it lands.
    arrays = dict(sorted(state.weights.items(), key=lambda item: -item[1].itemsize))
    buckets: list[list[Array]] = [[]]
    room = CHUNK_BYTES
    for array in arrays.values():
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, len(data), CHUNK_BYTES):
            piece = data[start : start + CHUNK_BYTES]
            is_small = len(piece) < CHUNK_BYTES // SMALL_PIECES
            if buckets[-1] and (len(piece) > room or not is_small):
                buckets.append([])
                room = CHUNK_BYTES
            buckets[-1].append(piece)
            room = room - len(piece) if is_small else 0
    fields = {"version": state.version, "offset": 0, "size": sum(a.nbytes for a in arrays.values())}
    listing = as_json([(name, a.dtype.str, a.shape) for name, a in arrays.items()])
    chunks = []
    for bucket in buckets:
        data = bucket[0] if len(bucket) == 1 else np.concatenate([*bucket, np.zeros(0, np.uint8)])
        chunks.append(Message("weights", fields, {"data": data, **listing}))
        fields, listing = fields | {"offset": fields["offset"] + len(data)}, {}
    return chunks


class Assembler:
    """Collects chunks. One that is out of place discards the transfer, to be asked for again.

    Each is copied into place as it comes, so that no turn of the loop has the whole to copy.
    """

    def __init__(self) -> None:
        self._listing: list[Any] = []
        self._data: Array = np.zeros(0, np.uint8)
        self._expected = (0, 0)  # version, offset
        self._spare: deque[Array] = deque(maxlen=1)

    def add(self, chunk: Message) -> PolicyState | None:
        """The weights, if this chunk completes them."""
        version, offset, data = chunk["version"], chunk["offset"], chunk.arrays["data"]
        if offset == 0:
            is_whole = len(data) == chunk["size"]
            self._listing = chunk.json
            self._data = data if is_whole else self._room(chunk["size"])
        elif (version, offset) != self._expected:
            return None
        if self._data is not data:
            self._data[offset : offset + len(data)] = data
        self._expected = (version, offset + len(data))
        if self._expected[1] < len(self._data):
            return None
        rest, self._data, self._expected = self._data, np.zeros(0, np.uint8), (0, 0)
        weights = {}
        for name, dtype, shape in self._listing:
            size = math.prod(shape) * DTYPES[dtype].itemsize
            weights[name], rest = rest[:size].view(DTYPES[dtype]).reshape(shape), rest[size:]
        return PolicyState(weights, version)

    def _room(self, size: int) -> Array:
        """Memory that nothing uses any more, since the kernel is slow to supply fresh pages."""
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) != size:
            memory = np.empty(size, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8)  # which every view of it keeps alive
        weakref.finalize(lent, self._spare.append, memory).atexit = False
        return lent
