"""All that a decision rests on, as one row of one array.

That is the observation, and where they exist its action mask, the recurrent state and a central
critic's view. So recording, sending and batching are the same for every space and model.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK, Actions
from asyncrl.envs.fields import Fields, Shape, Tree, as_numbers, rows_of
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ObservationError

OBSERVATION, STATE, CENTRAL = "observation", "state", "central"
ALIGNMENT = 8


class Slot(NamedTuple):
    """Where a field lies in a packed row."""

    span: slice  # of bytes
    shape: Shape
    dtype: np.dtype[Any]


class Layout:
    """A lone array is its own row. Anything more is packed side by side, as bytes."""

    def __init__(self, spaces: Spaces, max_items: int, initial_state: Array | None) -> None:
        self.spaces = spaces
        self.initial_state = initial_state
        self.actions = Actions(spaces.action_space)
        self.observation = Tree(OBSERVATION, spaces.observation_space, max_items)
        self.central = None
        self.leaves = self.observation.leaves
        if spaces.state_space is not None:
            self.central = Tree(CENTRAL, spaces.state_space, max_items)
            self.leaves = self.leaves + self.central.leaves
        self._mask_is_observed = observes_mask(spaces)

        kinds = {leaf.name: (leaf.shape, leaf.dtype) for leaf in self.leaves}
        if spaces.masked:
            kinds[MASK] = ((self.actions.logits,), np.dtype(bool))
        if initial_state is not None:
            kinds[STATE] = (initial_state.shape, initial_state.dtype)
        self.slots: dict[str, Slot] = {}
        size = 0
        for name, (shape, dtype) in kinds.items():
            end = size + math.prod(shape) * dtype.itemsize
            self.slots[name] = Slot(slice(size, end), shape, dtype)
            size = math.ceil(end / ALIGNMENT) * ALIGNMENT
        self.bytes = size
        self._record = np.dtype(
            {
                "names": list(self.slots),
                "formats": [(slot.dtype, slot.shape) for slot in self.slots.values()],
                "offsets": [slot.span.start for slot in self.slots.values()],
                "itemsize": size,
            }
        )
        self.packed = list(kinds) != [OBSERVATION]
        self.shape: Shape = (size,) if self.packed else self.leaves[0].shape
        self.dtype = np.dtype(np.uint8) if self.packed else self.leaves[0].dtype

    def split(self, rows: Array) -> Fields:
        """Views of the fields of one row or of many."""
        if not self.packed:
            return {OBSERVATION: rows}
        records = rows.view(self._record)[..., 0]
        return {name: records[name] for name in self.slots}

    def blank(self, count: int) -> Array:
        """Rows that a model can take."""
        rows = np.zeros((count, *self.shape), self.dtype)
        fields = self.split(rows)
        for leaf in self.leaves:
            if leaf.blank.any():
                fields[leaf.name][...] = leaf.blank
        return rows

    def write(self, fields: Fields, observation: Any, info: Any, batch: Shape = ()) -> None:
        """Fill the fields that an env supplies, from what its `reset` or `step` returned."""
        self.observation.write(fields, observation, batch)
        if self.spaces.masked:
            mask = observation[MASK] if self._mask_is_observed else (info or {}).get(MASK)
            fields[MASK][...] = False if mask is None else self.actions.read_mask(mask, batch)
        if self.central is not None:
            self.central.write(fields, info[CENTRAL], batch)

    def require_usable(self, rows: Array, ended: Array | bool = False) -> None:
        fields = self.split(rows)
        for leaf in self.leaves:
            leaf.require_usable(fields[leaf.name])
        if MASK in fields and stuck(fields, ended).any():
            raise ObservationError(
                f"the {MASK} allows no action, or is missing, and the episode has not ended"
            )

    def usable(self, rows: Array) -> Array:
        """For each row, whether a model can take it. An empty mask spoils only the next step."""
        fields, good = self.split(rows), np.ones(len(rows), bool)
        for leaf in self.leaves:
            if (elements := leaf.usable(fields[leaf.name])) is not None:
                good &= elements.reshape(len(rows), -1).all(1)
        return good

    def request(self, observation: Any, mask: Any, state: Any) -> tuple[Fields, bool]:
        """A caller's arguments, copied, with a batch axis; and whether they came without one."""
        fields, single = self.flatten(observation, mask, state)
        return self.complete(fields), single

    def flatten(self, observation: Any, mask: Any, state: Any) -> tuple[Fields, bool]:
        """The first half of `request`: the fields that the caller gave."""
        batch = self.observation.batch_of(observation)
        fields = {x.name: np.empty(batch + x.shape, x.dtype) for x in self.observation.leaves}
        self.observation.write(fields, observation, batch)
        if mask is None and self._mask_is_observed:
            mask = observation[MASK]
        self._add(fields, mask, state, batch)
        return fields if batch else {name: a[None] for name, a in fields.items()}, not batch

    def receive(self, arrays: Mapping[str, Array]) -> Fields:
        """Copies of fields that were flattened by a peer, which may have done it wrong."""
        fields = self.observation.receive(arrays)
        if unknown := arrays.keys() - fields.keys() - {MASK, STATE}:
            raise ObservationError(f"the policy has no input {unknown.pop()!r:.80}")
        rows, mask = rows_of(fields), None
        if MASK in arrays:
            fields[MASK] = self.actions.read_flat_mask(arrays[MASK], rows)
        elif self._mask_is_observed:
            mask = self.observation.nest(fields)[MASK]
        self._add(fields, mask, arrays.get(STATE), (rows,))
        return fields

    def complete(self, fields: Fields) -> Fields:
        """The second half of `request`: refuse what a model can't take, and add a missing state."""
        self.observation.require_usable(fields)
        if MASK in fields and not fields[MASK].any(-1).all():
            raise ObservationError(f"the {MASK} allows no action")
        if MASK not in fields and self.spaces.masked:
            raise ObservationError(
                f"this policy was trained with action masks, so it needs {MASK}=; "
                "all ones allows every action"
            )
        if self.initial_state is not None and STATE not in fields:
            fields[STATE] = self.initial_state[None].repeat(rows_of(fields), 0)
        return fields

    def pack(self, fields: Fields) -> Array:
        """The row that holds these fields of one observation. Those that are missing are 0."""
        if not self.packed:
            return fields[OBSERVATION][0, ...]
        row = np.zeros(self.shape, self.dtype)
        for name, view in self.split(row).items():
            if name in fields:
                view[...] = fields[name][0]
        return row

    def _add(self, fields: Fields, mask: Any, state: Any, batch: Shape) -> None:
        if mask is not None:
            fields[MASK] = self.actions.read_mask(mask, batch)
        if state is not None:
            if self.initial_state is None:
                raise ObservationError("this policy has no memory, so state must be None")
            fields[STATE] = _state(state, self.initial_state, batch)


def stuck(fields: Fields, ended: Array | bool) -> Array:
    """For each row, whether its episode goes on with no action allowed."""
    mask = fields.get(MASK)
    return np.zeros_like(ended) if mask is None else np.asarray(~(mask.any(-1) | ended))


def observes_mask(spaces: Spaces) -> bool:
    return isinstance(spaces.observation_space, Dict) and MASK in spaces.observation_space.spaces


def _state(state: Any, initial: Array, batch: Shape) -> Array:
    with np.errstate(over="ignore"):
        array = as_numbers(STATE, state).astype(initial.dtype)
    if array.shape != batch + initial.shape:
        raise ObservationError(f"state has shape {array.shape}, not {batch + initial.shape}")
    if not np.isfinite(array).all():
        raise ObservationError("state holds a value that is not finite")
    return array
