"""What a client must know of a server's policy to make requests."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.fields import Fields, Leaf, rows_of
from asyncrl.envs.layout import Layout
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ObservationError, ProtocolError
from asyncrl.wire.codec import Message, as_json

PROTOCOL_VERSION = 1
MAX_ROWS, MAX_BYTES = 1024, 1 << 23


@dataclass(frozen=True)
class Description:
    layout: Layout
    max_rows: int  # of one request
    max_bytes: int  # of its arrays

    @classmethod
    def usual(cls, layout: Layout) -> Self:
        return cls(layout, MAX_ROWS, max(MAX_BYTES, 8 * layout.bytes))

    def require_within_limits(self, fields: Fields) -> None:
        size = sum(array.nbytes for array in fields.values())
        if size > self.max_bytes or rows_of(fields) > self.max_rows:
            raise ObservationError(
                f"a request holds at most {self.max_rows:,} observations and {self.max_bytes:,} "
                "bytes; split the batch"
            )

    def to_arrays(self) -> Mapping[str, Array]:
        layout, state = self.layout, self.layout.initial_state
        arrays: dict[str, Array] = {}
        content = Spaces(
            layout.spaces.observation_space, layout.spaces.action_space, layout.spaces.masked
        ).describe(arrays) | {
            "protocol": PROTOCOL_VERSION,
            "inputs": _listed(layout.observation.leaves),
            "actions": _listed(layout.actions.parts),
            "choices": layout.actions.logits,
            "state_size": 0 if state is None else len(state),
            "max_items": max((items.most for items in layout.observation.sequences), default=0),
            "max_rows": self.max_rows,
            "max_bytes": self.max_bytes,
        }
        return arrays | as_json(content)

    @classmethod
    def from_reply(cls, reply: Message) -> Self:
        try:
            content = reply.json
            if content["protocol"] != PROTOCOL_VERSION:
                raise ValueError(f"it has protocol {content['protocol']}, not {PROTOCOL_VERSION}")
            state = np.zeros(size, np.float32) if (size := content["state_size"]) else None
            layout = Layout(Spaces.rebuild(content, reply.arrays), content["max_items"], state)
            return cls(layout, content["max_rows"], content["max_bytes"])
        except (ValueError, TypeError, LookupError) as error:
            raise ProtocolError(f"can't use the server's description: {error}") from error


def _listed(leaves: Iterable[Leaf]) -> dict[str, Any]:
    return {leaf.name: {"dtype": leaf.dtype.str, "shape": leaf.shape} for leaf in leaves}
