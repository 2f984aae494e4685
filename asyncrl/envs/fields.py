"""From a value of any space to named, checked arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Sequence, Space

from asyncrl.arrays import Array, every
from asyncrl.envs.spaces import ArraySpace, Path, assemble, choices_of, leaves, name_of
from asyncrl.errors import ObservationError

Fields = dict[str, Array]
Shape = tuple[int, ...]


class Leaf:
    """One array of a space. Inside a Sequence it has an axis of `items` in front."""

    def __init__(self, name: str, path: Path, space: ArraySpace, items: Shape = ()) -> None:
        self.name = name
        self.path = path
        self.space = space
        self.own_shape: Shape = space.shape or ()
        self.shape = items + self.own_shape
        self.is_categorical = isinstance(space, Discrete | MultiDiscrete)
        self.size = math.prod(self.own_shape)
        self.dtype = np.dtype(str(space.dtype))  # numpy's own instance, which a pickled one isn't
        self.precision = np.result_type(self.dtype, np.float32)  # that holds its values exactly
        self.blank: Array = np.zeros((), self.dtype)  # a value that a model can take
        self.width = self.size  # as features
        if not isinstance(space, Box):
            counts, first = choices_of(space)
            self.blank = first.astype(self.dtype).reshape(self.own_shape)
            self._last = (first + counts - 1).reshape(self.own_shape)
            if self.is_categorical:  # each choice is one-hot, from its offset on
                self.width, self.offsets = int(counts.sum()), counts.cumsum() - counts
                self.shifts = self.offsets - first  # from a value to its column

    def read(self, value: Any, batch: Shape = ()) -> Array:
        """This leaf of `value`, perhaps not copied, refusing what a cast would silently change."""
        found = find(self.name, value, self.path) if self.path else value
        return self.cast(found, batch + self.own_shape)

    def cast(self, array: Array, shape: Shape) -> Array:
        if type(array) is not np.ndarray or array.dtype is not self.dtype:
            array = as_numbers(self.name, array)
        if array.shape != shape:
            raise ObservationError(
                f"{self.name} has shape {array.shape}, but its space says {shape}"
            )
        if array.dtype is self.dtype:
            return array
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(self.dtype)
        if cast.dtype.kind != "f" and not every(cast == array):
            raise ObservationError(
                f"{self.name} is {array!s:.80}, which doesn't fit its space's dtype, {self.dtype}"
            )
        return cast

    def usable(self, array: Array) -> Array | None:
        """For each element, whether a model can take it; None if it can take any.

        Box bounds are advice, as in Gymnasium.
        """
        if isinstance(self.space, Box):
            return np.isfinite(array) if self.dtype.kind == "f" else None
        inside: Array = (array >= self.blank) & (array <= self._last)
        return inside

    def require_usable(self, array: Array) -> None:
        if (good := self.usable(array)) is not None and not every(good):
            reason = "not finite" if isinstance(self.space, Box) else f"outside {self.space}"
            raise ObservationError(f"{self.name} holds {array[~good].flat[0]}, which is {reason}")


class Items:
    """A Sequence: its length, under its own name, and its items' leaves, padded."""

    def __init__(self, name: str, path: Path, space: Sequence, most: int) -> None:
        self.name = name
        self.path = path
        self.space = space
        self.most = most
        self.length = Leaf(name, (), Box(0, most, (), np.int64))
        self.leaves = [
            Leaf(name_of(f"{name}[:]", inner), inner, leaf, (most,))
            for inner, leaf in leaves(space.feature_space)
        ]

    def write(self, fields: Fields, value: Any, batch: Shape) -> None:
        found = find(self.name, value, self.path)
        if not batch:
            self._pad(fields, (), found)
        elif self._count(found) == batch[0]:
            for row, sequence in enumerate(found):
                self._pad(fields, (row,), sequence)
        else:
            raise ObservationError(f"{self.name} must hold a sequence for each of {batch[0]} rows")

    def _pad(self, fields: Fields, row: Shape, sequence: Any) -> None:
        stacked, first = self.space.stack, self.leaves[0]
        length = self._count(find(first.name, sequence, first.path) if stacked else sequence)
        if length > self.most:
            raise ObservationError(
                f"{self.name} has {length} items, and the model takes {self.most}; "
                "raise Model(max_items=)"
            )
        fields[self.name][row] = length
        for leaf in self.leaves:
            padded = fields[leaf.name][row]
            padded[length:] = leaf.blank
            if length and stacked:
                padded[:length] = leaf.read(sequence, (length,))
            elif length:
                padded[:length] = [leaf.read(item) for item in sequence]

    def _count(self, sequence: Any) -> int:
        if not isinstance(sequence, tuple | list) and not getattr(sequence, "ndim", 0):
            raise ObservationError(f"{self.name} is {sequence!r:.80}, which is not a sequence")
        return len(sequence)


class Tree:
    """A whole space, whose fields are named after `root` and their place in it."""

    def __init__(self, root: str, space: Space[Any], max_items: int) -> None:
        self.root = root
        self.space = space
        self.arrays: list[Leaf] = []
        self.sequences: list[Items] = []
        for path, leaf in leaves(space):
            if isinstance(leaf, Sequence):
                self.sequences.append(Items(name_of(root, path), path, leaf, max_items))
            else:
                self.arrays.append(Leaf(name_of(root, path), path, leaf))
        self.leaves = self.arrays + [
            leaf for items in self.sequences for leaf in (items.length, *items.leaves)
        ]

    def write(self, fields: Fields, value: Any, batch: Shape) -> None:
        """Copy `value` into these arrays."""
        for leaf in self.arrays:
            fields[leaf.name][...] = leaf.read(value, batch)
        for items in self.sequences:
            items.write(fields, value, batch)

    def receive(self, arrays: Mapping[str, Array]) -> Fields:
        """Copies of the fields among these arrays, which must have the same rows."""
        if missing := [leaf.name for leaf in self.leaves if leaf.name not in arrays]:
            raise ObservationError(f"{missing[0]} is missing")
        rows = max((*arrays[self.leaves[0].name].shape, 1)[0], 1)
        fields = {x.name: x.cast(arrays[x.name], (rows, *x.shape)).copy() for x in self.leaves}
        for items in self.sequences:
            if not 0 <= fields[items.name].min() <= fields[items.name].max() <= items.most:
                raise ObservationError(f"{items.name} must be a length from 0 to {items.most}")
        return fields

    def require_usable(self, fields: Fields) -> None:
        for leaf in self.leaves:
            leaf.require_usable(fields[leaf.name])

    def batch_of(self, value: Any) -> Shape:
        """(n,) if `value` is a batch, else (). Sequences alone can't tell, and count as one."""
        if not self.arrays:
            return ()
        leaf = self.arrays[0]
        array = as_numbers(leaf.name, find(leaf.name, value, leaf.path))
        shape = array.shape
        if shape == leaf.shape:
            return ()
        if not shape or shape[1:] != leaf.shape or not shape[0]:
            raise ObservationError(
                f"{leaf.name} has shape {shape}; pass one of shape {leaf.shape}, "
                "or a non-empty batch of them"
            )
        return (len(array),)

    def blank(self, rows: int) -> Fields:
        return {leaf.name: np.full((rows, *leaf.shape), leaf.blank) for leaf in self.leaves}

    def nest(self, fields: Mapping[str, Any]) -> Any:
        """The fields in the space's dicts and tuples. A Sequence is (padded items, lengths)."""
        from_path: dict[Path, Any] = {leaf.path: fields[leaf.name] for leaf in self.arrays}
        for items in self.sequences:
            inner = {leaf.path: fields[leaf.name] for leaf in items.leaves}
            padded = assemble(items.space.feature_space, inner.__getitem__)
            from_path[items.path] = (padded, fields[items.name])
        return assemble(self.space, from_path.__getitem__)


def rows_of(fields: Fields) -> int:
    return len(next(iter(fields.values())))


def find(name: str, value: Any, path: Path) -> Any:
    try:
        found = value
        for key in path:
            found = found[key]
    except (LookupError, TypeError):
        raise ObservationError(f"{name} is missing from {value!r:.80}") from None
    return found


def as_numbers(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ObservationError(f"{name} is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ObservationError(f"{name} is {value!r:.80}, which is not an array of numbers")
    return array
