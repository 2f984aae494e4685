"""Any action space as some choices and some real numbers, and the masks on its choices."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from asyncrl.arrays import Array, every
from asyncrl.envs.fields import Fields, Leaf, Shape, as_numbers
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
            self.is_bounded = bool(bounded.all())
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

    def unfit(self, action: Array) -> Array:
        """The columns of the sample that `fit` would turn into this one action."""
        self.require_usable(action)
        values: Array = action.ravel().astype(np.float64)
        if not isinstance(self.space, Box):
            values -= self.blank.ravel()
            return values
        if not every((self.low <= values) & (values <= self.high)):
            raise ObservationError(f"{self.name} is {action!s:.80}, which is outside {self.space}")
        values -= self.centre
        np.divide(values, self.scale, out=values, where=self.scale > 0)
        return values


class Actions:
    """A sample is a row: an index for each choice, then the reals. One choice alone is a scalar."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        # A row of an array would be neither a dict, nor a tuple, nor an array with no axes.
        self._as_objects = isinstance(space, Dict | Tuple) or _is_scalar_box(space)
        self.parts: list[Part] = []
        self._spans: dict[Path, slice] = {}  # of the logits
        self._sizes: dict[Path, list[int]] = {}  # of the choices
        sizes: list[int] = []
        self.logits = self.reals = 0
        for path, leaf in sorted(leaves(space), key=lambda item: isinstance(item[1], Box)):
            self.parts.append(Part(path, leaf, len(sizes) + self.reals))
            if isinstance(leaf, Box):
                self.reals += leaf.low.size
            else:
                self._sizes[path] = choices_of(leaf)[0].tolist()
                sizes += self._sizes[path]
                self._spans[path] = slice(self.logits, sum(sizes))
                self.logits = sum(sizes)
        self.indices = len(sizes)
        self.parameters = self.logits + 2 * self.reals  # of a distribution over them
        self.is_one_choice = self.indices == 1 and not self.reals
        self.are_bounded_reals = not sizes and all(part.is_bounded for part in self.parts)
        self.choices: list[Choices] = []
        logit = column = 0
        for size, run in groupby(sizes):
            width = len(list(run))
            logits, columns = slice(logit, logit + width * size), slice(column, column + width)
            self.choices.append(Choices(width, size, logits, columns))
            logit, column = logits.stop, columns.stop
        self.sample_shape = () if self.is_one_choice else (self.indices + self.reals,)
        self.sample_dtype = np.dtype(np.float32 if self.reals or self.choices[1:] else np.int64)

    def from_samples(self, samples: Array) -> Array:
        """One action per row. Nested ones are dicts and tuples in an array of objects."""
        if not self._as_objects:
            return self.parts[0].fit(samples)
        arrays: dict[Path, Any] = {}
        for part, fitted in zip(self.parts, self.fields_of(samples).values(), strict=True):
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

    def flatten(self, action: Any) -> Fields:
        """Copies of one action's arrays, by name, each with a batch axis."""
        return {part.name: part.read(action)[None].copy() for part in self.parts}

    def fields_of(self, samples: Array) -> Fields:
        """The arrays of these samples' actions, by name."""
        table = samples.reshape(len(samples), -1)
        return {part.name: part.fit(table[:, part.columns]) for part in self.parts}

    def nest(self, fields: Mapping[str, Array], single: bool) -> Any:
        """The first row of `fields_of` as an action, or all rows as `batched` gives them."""
        arrays = {}
        for part in self.parts:
            array = np.array(fields[part.name][0] if single else fields[part.name])
            arrays[part.path] = array if isinstance(part.space, Box) else array[()]
        return assemble(self.space, arrays.__getitem__)

    def to_sample(self, fields: Mapping[str, Array]) -> Array:
        """The sample of the one action in these fields, which must belong to the space."""
        if missing := [part.name for part in self.parts if part.name not in fields]:
            raise ObservationError(f"{missing[0]} is missing")
        columns = [
            part.unfit(part.cast(fields[part.name], (1, *part.shape))) for part in self.parts
        ]
        with np.errstate(over="ignore"):
            sample = np.concatenate(columns).astype(self.sample_dtype).reshape(self.sample_shape)
        if not np.all(np.abs(sample) < WIDEST_RANGE):
            raise ObservationError(f"an action's values must be within {WIDEST_RANGE:g} of 0")
        return sample

    def read_mask(self, mask: Any, batch: Shape = ()) -> Array:
        """One flag per logit, from a flat mask or from one that is nested like the space."""
        if not self.logits:
            raise ObservationError(f"{MASK} was given, but {self.space} has no choices to mask")
        allowed = np.ones((*batch, self.logits), bool)
        self._fill(allowed, self.space, mask, ())
        return allowed

    def read_flat_mask(self, mask: Array, rows: int) -> Array:
        """A copy of one that is in the order of the logits already."""
        if not self.logits:
            return self.read_mask(mask)  # which refuses it
        return _flags(MASK, mask, (rows,), [self.logits]).copy()

    def _fill(self, allowed: Array, space: Space[Any], mask: Any, path: Path) -> None:
        if mask is None:
            return
        if allowed.ndim > 1 and _is_by_row(mask, len(allowed)):
            for row, own in zip(allowed, mask, strict=True):
                self._fill(row, space, own, path)
        elif isinstance(space, Dict) and isinstance(mask, Mapping):
            self._fill_by_key(allowed, space, mask, path)
        elif isinstance(space, Tuple) and isinstance(mask, tuple) and len(mask) == len(space):
            for index, child in enumerate(mask):
                self._fill(allowed, space[index], child, (*path, index))
        else:
            span, sizes = self._choices_under(space, path)
            allowed[..., span] = _flags(name_of(MASK, path), mask, allowed.shape[:-1], sizes)

    def _fill_by_key(
        self, allowed: Array, space: Dict, mask: Mapping[Any, Any], path: Path
    ) -> None:
        for key, child in mask.items():
            if key in space.spaces:
                # In a vector env's info, "_key" tells which rows have the key.
                rows = mask.get(f"_{key}", slice(None))
                filled = allowed.copy()
                self._fill(filled, space[key], child, (*path, key))
                allowed[rows] = filled[rows]
            elif not str(key).startswith("_"):
                name = name_of(MASK, path)
                raise ObservationError(f"{name} has the key {key!r}, which {space} lacks")

    def _choices_under(self, space: Space[Any], path: Path) -> tuple[slice, list[int]]:
        """The logits that a flat mask for this part of the space covers, and their choices."""
        inside = [at for at in self._spans if at[: len(path)] == path]
        if not inside:
            raise ObservationError(f"{name_of(MASK, path)} must be None: {space} has no choices")
        if len(inside) > 1 and _has_dict(space):
            raise ObservationError(
                f"{name_of(MASK, path)} must be nested like {space}, with a dict for each Dict: "
                "in a flat mask, the order of its keys would be a guess"
            )
        span = slice(self._spans[inside[0]].start, self._spans[inside[-1]].stop)
        return span, [size for at in inside for size in self._sizes[at]]


def _is_scalar_box(space: Space[Any]) -> bool:
    return isinstance(space, Box) and not space.shape


def _has_dict(space: Space[Any]) -> bool:
    return isinstance(space, Dict) or (isinstance(space, Tuple) and any(map(_has_dict, space)))


def _is_by_row(mask: Any, rows: int) -> bool:
    """Whether a batch's mask is a mask per row. A tuple is never that: it has an item per part."""
    is_list = isinstance(mask, list) or (isinstance(mask, np.ndarray) and mask.dtype == object)
    return is_list and len(mask) == rows and not any(getattr(m, "ndim", 0) > 1 for m in mask)


def _flags(name: str, mask: Any, batch: Shape, sizes: list[int]) -> Array:
    shape = (*batch, sum(sizes))
    is_split = isinstance(mask, tuple) or (isinstance(mask, list) and not batch)
    if is_split and len(mask) == len(sizes) and np.ndim(mask[0]):  # an array for each choice
        parts = zip(mask, sizes, strict=True)
        return np.concatenate([_flags(name, part, batch, [size]) for part, size in parts], -1)
    array = as_numbers(name, mask)
    is_ambiguous = batch and array.ndim > 2 and not isinstance(mask, np.ndarray)
    if is_ambiguous or array.shape[: len(batch)] != batch or array.size != math.prod(shape):
        raise ObservationError(
            f"{name} has shape {array.shape}, not {shape}: one flag for each value of each choice; "
            "or pass a tuple with an array for each choice"
        )
    flags = array.astype(bool, copy=False)
    if flags is not array and not every(flags == array):
        raise ObservationError(f"{name} must hold 1 where an action is allowed and 0 where not")
    return flags.reshape(shape)
