"""How an algorithm may ask to see the stream of steps, and change it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from asyncrl.arrays import Array
from asyncrl.envs.layout import Layout
from asyncrl.errors import SettingsError, require_int, require_one_of
from asyncrl.wire.segments import Segments


@dataclass(frozen=True)
class SlidingWindows:
    """A segment of `length` steps begins every `interval` steps, so segments may overlap."""

    length: int
    interval: int
    across_episodes: bool = False  # whether one runs on past a termination

    def __post_init__(self) -> None:
        require_int("length", self.length)
        require_int("interval", self.interval)
        require_one_of("across_episodes", self.across_episodes, (True, False))
        if self.interval > self.length:
            raise SettingsError(
                f"an interval of {self.interval} would skip steps; it is at most the length, "
                f"{self.length}"
            )


class WholeEpisodes(SlidingWindows):
    """A segment is an episode. One of over `max_length` steps comes in pieces of that length."""

    def __init__(self, max_length: int = 10_000) -> None:
        require_int("max_length", max_length)
        super().__init__(max_length, max_length)


@dataclass(frozen=True)
class Trajectories(Segments):
    """Segments as a transform gets them, in arrays that it may write to."""

    layout: Layout = field(repr=False)

    def unpack(self, observations: Array) -> Any:
        """Views of rows of observations, nested like their space."""
        return self.layout.observation.nest(self.layout.split(observations))


Transform = Callable[[Trajectories], Trajectories]


def require_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise SettingsError(f"transform must be a function, not {transform!r:.80}")
