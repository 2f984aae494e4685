"""The spaces that asyncrl supports, and what makes a value belong to one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl.arrays import Array, every
from asyncrl.errors import ObservationError, SettingsError

Space = Box | Discrete[Any]


@dataclass(frozen=True)
class Spaces:
    observation_space: Space
    action_space: Space

    def __post_init__(self) -> None:
        for role, space in vars(self).items():
            if not isinstance(space, Box | Discrete) or 0 in shape_of(space):
                raise SettingsError(
                    f"its {role} is {space}, but only Box and Discrete spaces are supported; "
                    "wrap the env to convert it (gymnasium.wrappers.FlattenObservation, "
                    "TransformAction)"
                )

    def __str__(self) -> str:
        return f"observations {self.observation_space} and actions {self.action_space}"


def shape_of(space: Space) -> tuple[int, ...]:
    return space.shape if isinstance(space, Box) else ()


def to_array(space: Space, value: object) -> Array:
    """A new array of the space's dtype, refusing what the cast would silently change."""
    try:
        source = np.asarray(value)
    except ValueError as error:
        raise ObservationError(f"the observation is not an array: {error}") from error
    if source.dtype.kind not in "biuf":
        raise ObservationError(f"the observation {value!r:.80} is not an array of numbers")
    if source.dtype == space.dtype:
        return source.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        array = source.astype(space.dtype)
    if array.dtype.kind != "f" and not (array == source).all():
        raise ObservationError(
            f"the observation {value!r:.80} doesn't fit its space's dtype, {space.dtype}"
        )
    return array


def usable(space: Space, observations: Array) -> Array:
    """For each element, whether a model can take it. Box bounds are advice, as in Gymnasium."""
    if isinstance(space, Box):
        finite: Array = np.isfinite(observations)
        return finite
    inside: Array = (observations >= space.start) & (observations <= space.start + (space.n - 1))
    return inside


def require_usable(space: Space, observations: Array) -> None:
    good = usable(space, observations)
    if not every(good):
        value = observations[~good].flat[0]
        reason = "which is not finite" if isinstance(space, Box) else f"which is outside {space}"
        raise ObservationError(f"an observation holds {value}, {reason}")


def to_batch(space: Space, observation: object) -> tuple[Array, bool]:
    """A checked copy with a batch axis, and whether it came without one."""
    array, shape = to_array(space, observation), shape_of(space)
    single = array.shape == shape
    if not single and (array.ndim == 0 or array.shape[1:] != shape or len(array) == 0):
        raise ObservationError(
            f"the observation has shape {array.shape}; pass one of shape {shape}, "
            "or a non-empty batch of them"
        )
    batch = array[None] if single else array
    require_usable(space, batch)
    return batch, single


def space_to_arrays(space: Space) -> dict[str, Array]:
    if isinstance(space, Box):
        return {"low": space.low, "high": space.high}
    return {"n": np.asarray(space.n), "start": np.asarray(space.start)}


def space_from_arrays(arrays: Mapping[str, Array]) -> Space:
    if "low" in arrays:
        return Box(arrays["low"], arrays["high"], dtype=arrays["low"].dtype.type)
    return Discrete(int(arrays["n"]), start=int(arrays["start"]), dtype=arrays["n"].dtype.type)
