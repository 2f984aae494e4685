"""The user's own figures: counters, events and timers."""

import math
import statistics
import time
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.errors import SettingsError, require_int, require_number

RECENT_EVENTS = 100
MAX_NAMES = 1000


class Metrics:
    """What is recorded here appears in `Stats.user_metrics`, and wherever those are logged."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.events: dict[str, int] = {}  # how many there have been
        self.recent: dict[str, deque[float]] = {}
        self._calls: dict[str, int] = {}  # of each timer

    def count(self, name: str, amount: float = 1) -> None:
        """Add to a total."""
        amount = self._checked(name, amount, self.recent)
        self.totals[name] = self.totals.get(name, 0.0) + amount

    def event(self, name: str, value: float) -> None:
        """Record a value. The mean of the last 100 is reported."""
        value = self._checked(name, value, self.totals)
        if name not in self.recent:
            self.events[name], self.recent[name] = 0, deque(maxlen=RECENT_EVENTS)
        self.events[name] += 1
        self.recent[name].append(value)

    @contextmanager
    def timer(self, name: str, every: int = 1) -> Iterator[None]:
        """Record the block's seconds as an event; with `every`, one block in that many."""
        require_int("every", every)
        self._checked(name, 0, self.totals)
        calls = self._calls[name] = self._calls.get(name, -1) + 1
        started = time.perf_counter()
        try:
            yield
        finally:
            if calls % every == 0:
                self.event(name, time.perf_counter() - started)

    def summary(self) -> dict[str, float]:
        return self.totals | {name: statistics.fmean(v) for name, v in self.recent.items()}

    def _checked(self, name: str, value: Any, other_kind: Container[str]) -> float:
        if not isinstance(name, str) or not name:
            raise SettingsError(f"a metric's name must be text, not {name!r:.80}")
        number = value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value
        require_number(name, int(number) if isinstance(number, bool) else number)
        if name in other_kind:
            raise SettingsError(f"the metric {name!r} can't be both a counter and an event")
        is_new = name not in self.totals and name not in self.recent
        if is_new and len(self.totals) + len(self.recent) >= MAX_NAMES:
            raise SettingsError(f"there can be {MAX_NAMES} metrics, and {name!r} is one more")
        return float(number)
