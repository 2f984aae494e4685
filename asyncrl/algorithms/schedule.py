"""Hyperparameters that change as training goes on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from asyncrl.errors import SettingsError, require_number

T = TypeVar("T", float, float | None)


@dataclass(frozen=True)
class Schedule:
    """Values at counts of lifetime trained steps: linear between them, and level outside."""

    points: Mapping[int, float]

    def __post_init__(self) -> None:
        if not isinstance(self.points, Mapping) or not self.points:
            raise SettingsError(
                f"a Schedule takes steps and values, as in {{0: 3e-4, 1_000_000: 0}}, "
                f"not {self.points!r:.80}"
            )
        for steps, value in self.points.items():
            require_number("each step count of a Schedule", steps, 0)
            require_number("each value of a Schedule", value)
        points = {int(steps): float(value) for steps, value in sorted(self.points.items())}
        object.__setattr__(self, "points", points)

    def __hash__(self) -> int:
        return hash(tuple(self.points.items()))

    @staticmethod
    def value(rate: "T | Schedule", steps: int) -> T:
        """What a rate is after this many trained steps, whether or not it is a schedule."""
        if not isinstance(rate, Schedule):
            return rate
        return float(np.interp(steps, list(rate.points), list(rate.points.values())))


def require_rate(name: str, rate: Any, positive: bool = True, most: float = math.inf) -> None:
    """A schedule may pass through 0 even where a constant may not be 0."""
    for value in rate.points.values() if isinstance(rate, Schedule) else [rate]:
        require_number(name, value, 0, most)
    if positive and not isinstance(rate, Schedule):
        require_number(name, rate, above=0)
