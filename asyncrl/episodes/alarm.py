"""A timer for a deadline that moves often, and mostly away."""

import asyncio
import math
from collections.abc import Callable

MARGIN = 0.001  # seconds


class Alarm:
    """It is set again only to ring sooner, so whoever it wakes must see what is really due."""

    __slots__ = ("_timer", "at")

    def __init__(self) -> None:
        self.at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def ring_by(self, deadline: float, now: float, wake: Callable[[], None]) -> None:
        if deadline == math.inf:
            self.silence()
        elif deadline < self.at:
            self.silence()
            delay = max(deadline - now, 0) + MARGIN
            self.at = deadline
            self._timer = asyncio.get_running_loop().call_later(delay, self._ring, wake)

    def silence(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self.at = None, math.inf

    def _ring(self, wake: Callable[[], None]) -> None:
        self.at = -math.inf  # a loop's timer may be a little early
        wake()
