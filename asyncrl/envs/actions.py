"""Any action space as some choices and some real numbers, and the masks on its choices."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from asyncrl.arrays import Array, every
from asyncrl.envs.fields import Leaf, Shape, as_numbers
from asyncrl.envs.spaces import Path, assemble, choices_of, leaves, name_of
from asyncrl.errors import ObservationError

MASK = "action_mask"
WIDEST_RANGE = 1e9  # wider bounds are stand-ins for infinity, such as float32's maximum


class Choices(NamedTuple):
    """Neighbouring choices that have the same number of values."""

    width: int  # how many there are
    size: int
    logits: slice
    columns: slice  # of a sample


class Part(Leaf):
    """One array of an action, and its columns of a sample.

    A choice is sampled as an index. Where a Box is bounded, samples from -1 to 1 span its range.
    """

    def __init__(self, path: Path, space: Any, first_column: int) -> None:
        super().__init__(name_of("action", path), path, space)
        self.columns = slice(first_column, first_column + self.size)
        if isinstance(space, Box):
            self.low, self.high = (b.astype(np.float64).ravel() for b in (space.low, space.high))
            bounded = self.high / 2 - self.low / 2 < WIDEST_RANGE / 2
            start, end = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.scale = (end - start) / 2
            self.centre = np.clip((end + start) / 2, self.low, self.high)

    def fit(self, samples: Array) -> Array:
        """New actions that belong to this part's space."""
        if not isinstance(self.space, Box):
            indices = samples.reshape(-1, *self.shape).astype(self.dtype, copy=False)
            chosen: Array = indices + self.blank
            return chosen
        actions = np.minimum(np.maximum(self.centre + self.scale * samples, self.low), self.high)
        if self.dtype.kind != "f":
            actions = actions.round()
        shaped: Array = actions.astype(self.dtype).reshape(-1, *self.shape)
        return shaped


class Actions:
    """A sample is a row: an index for each choice, then the reals. One choice alone is a scalar."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        # A row of an array would be neither a dict, nor a tuple, nor an array with no axes.
        self._as_objects = isinstance(space, Dict | Tuple) or _is_scalar_box(space)
        self.parts: list[Part] = []
        self._spans: dict[Path, slice] = {}  # of the logits
        sizes: list[int] = []
        self.logits = self.reals = 0
        for path, leaf in sorted(leaves(space), key=lambda item: isinstance(item[1], Box)):
            self.parts.append(Part(path, leaf, len(sizes) + self.reals))
            if isinstance(leaf, Box):
                self.reals += leaf.low.size
            else:
                sizes += choices_of(leaf)[0].tolist()
                self._spans[path] = slice(self.logits, sum(sizes))
                self.logits = sum(sizes)
        self.indices = len(sizes)
        self.choices: list[Choices] = []
        logit = column = 0
        for size, run in groupby(sizes):
            width = len(list(run))
            logits, columns = slice(logit, logit + width * size), slice(column, column + width)
            self.choices.append(Choices(width, size, logits, columns))
            logit, column = logits.stop, columns.stop

    def from_samples(self, samples: Array) -> Array:
        """One action per row. Nested ones are dicts and tuples in an array of objects."""
        if not self._as_objects:
            return self.parts[0].fit(samples)
        table = samples.reshape(len(samples), -1)
        arrays: dict[Path, Any] = {}
        for part in self.parts:
            fitted = part.fit(table[:, part.columns])
            arrays[part.path] = list(
                map(np.asarray, fitted) if _is_scalar_box(part.space) else fitted
            )
        actions = np.empty(len(samples), object)
        for row in range(len(samples)):
            actions[row] = assemble(self.space, lambda path: arrays[path][row])  # noqa: B023
        return actions

    def batched(self, actions: Array) -> Any:
        """Rows of `from_samples`, as Gymnasium batches them: with the rows inside the nesting."""
        if not self._as_objects:
            return actions
        parts = {part.path: part for part in self.parts}
        return assemble(self.space, lambda path: np.stack([parts[path].read(a) for a in actions]))

    def read_mask(self, mask: Any, batch: Shape = ()) -> Array:
        """One flag per logit, from a flat mask or from one that is nested like the space."""
        if not self.logits:
            raise ObservationError(f"{MASK} was given, but {self.space} has no choices to mask")
        if isinstance(mask, np.ndarray) and mask.dtype == object and mask.shape == batch != ():
            return np.stack([self.read_mask(row) for row in mask])  # from a vector env's info
        allowed = np.ones((*batch, self.logits), bool)
        self._fill(allowed, self.space, mask, ())
        return allowed

    def _fill(self, allowed: Array, space: Space[Any], mask: Any, path: Path) -> None:
        name = name_of(MASK, path)
        if mask is None:
            return
        if isinstance(space, Dict) and isinstance(mask, Mapping):
            for key, child in mask.items():
                if key in space.spaces:
                    self._fill(allowed, space[key], child, (*path, key))
                elif not str(key).startswith("_"):  # as vector envs add to an info
                    raise ObservationError(f"{name} has the key {key!r}, which {space} lacks")
        elif isinstance(space, Tuple) and isinstance(mask, tuple) and len(mask) == len(space):
            for index, child in enumerate(mask):
                self._fill(allowed, space[index], child, (*path, index))
        elif spans := [span for at, span in self._spans.items() if at[: len(path)] == path]:
            flags = allowed[..., spans[0].start : spans[-1].stop]
            flags[...] = _flags(name, mask, flags.shape)
        else:
            raise ObservationError(f"{name} must be None: {space} has no choices to mask")


def _is_scalar_box(space: Space[Any]) -> bool:
    return isinstance(space, Box) and not space.shape


def _flags(name: str, mask: Any, shape: Shape) -> Array:
    batch = shape[:-1]
    if isinstance(mask, tuple | list) and not batch and any(np.ndim(part) for part in mask[:1]):
        mask = np.concatenate([np.ravel(part) for part in mask])  # one per choice
    array = as_numbers(name, mask)
    if array.shape[: len(batch)] != batch or array.size != np.prod(shape):
        raise ObservationError(
            f"{name} has shape {array.shape}, not {shape}: one flag for each value of each choice"
        )
    flags = array.astype(bool, copy=False)
    if flags is not array and not every(flags == array):
        raise ObservationError(f"{name} must hold 1 where an action is allowed and 0 where not")
    return flags.reshape(shape)
