"""What all of a desk's episodes share: the clock, the registers and the counts."""

import asyncio
import time
from collections import Counter, OrderedDict, deque
from typing import Generic, TypeVar

from asyncrl.episodes.order import Order
from asyncrl.reporting.stats import RECENT_EPISODES

Story = TypeVar("Story")

RESUME_SHARE = 0.75  # of `capacity`; resuming at once would cut episodes into single steps


class Books(Generic[Story]):
    def __init__(self, capacity: int, patience: float) -> None:
        """It holds `capacity` decisions. A short segment waits `patience` seconds for more."""
        self.patience = patience
        self.epoch = time.monotonic()
        self.open: dict[int, Story] = {}  # those that take calls, by key
        self.named: dict[str, Story] = {}
        self.under_way: set[Story] = set()  # active, recorded and past their first step
        self.holding: set[Story] = set()  # those with steps that the learner hasn't got
        self.order: Order[Story] = Order()
        self.ripe: OrderedDict[Story, None] = OrderedDict()  # those that may have some to send
        self.closed_streams: list[int] = []
        self.stirred = asyncio.Event()  # there may be something to send

        self.steps = self.pending_steps = self.held = self.episodes = 0
        self.drops: Counter[str] = Counter()
        self.recent_returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._capacity = capacity
        self._is_full = False

    @property
    def now(self) -> float:
        """Seconds, on a clock that stands still while the trainer is down."""
        return time.monotonic() - self.epoch

    def has_room(self) -> bool:
        self._is_full = self.held >= self._capacity * (RESUME_SHARE if self._is_full else 1)
        return not self._is_full

    def drop(self, reason: str) -> None:
        """Count a decision that never became a step to train on."""
        self.steps += 1
        self.drops[reason] += 1
