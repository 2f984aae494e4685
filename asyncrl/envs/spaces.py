"""The spaces that asyncrl supports, as trees with arrays at their leaves."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Space, Tuple

from asyncrl.arrays import Array
from asyncrl.errors import SettingsError, require_one_of

MAX_DEPTH = 32

Path = tuple[str | int, ...]  # the keys from a tree's root to one of its nodes
ArraySpace = Box | Discrete[Any] | MultiDiscrete | MultiBinary
_ARRAY_SPACES = (Box, Discrete, MultiDiscrete, MultiBinary)


@dataclass(frozen=True)
class Spaces:
    """As a trainer's env, it means that the application supplies the episodes."""

    observation_space: Space[Any]
    action_space: Space[Any]
    masked: bool = field(default=False, compare=False)  # observations come with action masks
    state_space: Space[Any] | None = field(default=None, compare=False)  # for a central critic

    def __post_init__(self) -> None:
        require_one_of("masked", self.masked, (True, False))
        _require_supported("observation_space", self.observation_space, sequences=True)
        _require_supported("action_space", self.action_space, sequences=False)
        if self.state_space is not None:
            _require_supported("state_space", self.state_space, sequences=True)

    def __str__(self) -> str:
        return f"observations {self.observation_space} and actions {self.action_space}"

    def describe(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """As JSON, which refers by name to what this adds to `arrays`."""
        first = len(arrays)

        def store(array: Array) -> str:
            arrays[name := f"space.{len(arrays) - first}"] = array
            return name

        roles = {role: s for role, s in vars(self).items() if isinstance(s, Space)}
        return {"spaces": {r: describe(s, store) for r, s in roles.items()}, "masked": self.masked}

    @classmethod
    def rebuild(cls, description: Mapping[str, Any], arrays: Mapping[str, Array]) -> "Spaces":
        roles = {role: rebuild(s, arrays) for role, s in description["spaces"].items()}
        return cls(masked=bool(description["masked"]), **roles)


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The spaces inside any Dicts and Tuples, in an order that ignores the order of keys."""
    if len(path) > MAX_DEPTH:
        raise SettingsError(f"its spaces nest more than {MAX_DEPTH} deep")
    if isinstance(space, Dict):
        for key in sorted(space.spaces, key=repr):
            yield from leaves(space[key], (*path, key))
    elif isinstance(space, Tuple):
        for index, child in enumerate(space.spaces):
            yield from leaves(child, (*path, index))
    else:
        yield path, space


def assemble(space: Space[Any], leaf: Callable[[Path], Any], path: Path = ()) -> Any:
    """The dicts and tuples that `space` describes, with `leaf(path)` at each leaf."""
    if isinstance(space, Dict):
        return {key: assemble(child, leaf, (*path, key)) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(child, leaf, (*path, i)) for i, child in enumerate(space.spaces))
    return leaf(path)


def name_of(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def choices_of(space: ArraySpace) -> tuple[Array, Array]:
    """For each element of a space that isn't a Box, its number of values and the first of them."""
    if isinstance(space, Discrete):
        return np.array([space.n], np.int64), np.array([space.start], np.int64)
    if isinstance(space, MultiDiscrete):
        return space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64)
    return np.full(space.shape, 2).ravel(), np.zeros(space.shape, np.int64).ravel()


def describe(space: Space[Any], store: Callable[[Array], str]) -> dict[str, Any]:
    """The space as JSON. `store` keeps an array, and returns the name to find it by."""
    if isinstance(space, Dict):
        return {"Dict": [[key, describe(child, store)] for key, child in space.items()]}
    if isinstance(space, Tuple):
        return {"Tuple": [describe(child, store) for child in space.spaces]}
    if isinstance(space, Sequence):
        return {"Sequence": [describe(space.feature_space, store), space.stack]}
    if isinstance(space, Box):
        return {"Box": [store(space.low), store(space.high)]}
    if isinstance(space, Discrete):
        return {"Discrete": [int(space.n), int(space.start), str(space.dtype)]}
    if isinstance(space, MultiDiscrete):
        return {"MultiDiscrete": [store(space.nvec), store(space.start)]}
    assert isinstance(space, MultiBinary)
    return {"MultiBinary": np.asarray(space.n).tolist()}


def rebuild(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Space[Any]:
    """The inverse of `describe`."""
    match dict(description):
        case {"Dict": items}:
            return Dict([(key, rebuild(child, arrays)) for key, child in items])
        case {"Tuple": children}:
            return Tuple(rebuild(child, arrays) for child in children)
        case {"Sequence": [child, stack]}:
            return Sequence(rebuild(child, arrays), stack=stack)
        case {"Box": [low, high]}:
            return Box(arrays[low], arrays[high], dtype=arrays[low].dtype.type)
        case {"Discrete": [n, start, dtype]}:
            return Discrete(n, start=start, dtype=dtype)
        case {"MultiDiscrete": [nvec, start]}:
            return MultiDiscrete(arrays[nvec], start=arrays[start], dtype=arrays[nvec].dtype.type)
        case {"MultiBinary": n}:
            return MultiBinary(n)
    raise ValueError(f"{description!r:.80} is not a space")


def _require_supported(role: str, space: Space[Any], sequences: bool) -> None:
    found = list(leaves(space))
    if not found:
        raise SettingsError(f"its {role} is {space}, which is empty")
    for path, leaf in found:
        name = name_of(role, path)
        if not all(type(key) in (str, int) for key in path):
            raise SettingsError(f"its {name} has a key that is neither a str nor an int")
        if sequences and isinstance(leaf, Sequence):
            _require_supported(f"{name}'s item", leaf.feature_space, sequences=False)
        elif type(leaf).__module__.startswith("gym."):
            raise SettingsError(
                f"its {name} comes from the old gym package; port the env to Gymnasium, or wrap "
                "it with shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0"
            )
        elif not isinstance(leaf, _ARRAY_SPACES) or 0 in (leaf.shape or ()):
            raise SettingsError(
                f"its {name} is {leaf!s:.200}, but only Box, Discrete, MultiDiscrete and "
                "MultiBinary are supported, in any Dict or Tuple, and in an observation's "
                "Sequence; wrap the env to convert or drop it (gymnasium.wrappers."
                "FilterObservation, TransformObservation, TransformAction)"
            )
