"""The order in which decisions go to the learner."""

from collections import deque
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")

PER_STRAGGLER = FEW = 16


class Order(Generic[T]):
    """Lets decisions pass in the order that they were made, and not in that of their outcomes.

    Otherwise a shop would train on its sales for a whole `ttl` before it heard of anyone who
    didn't buy. So that idle episodes hold nobody up, a run of decisions may pass with one in 16
    still open, or if at most 16 in all have then been overtaken.
    """

    def __init__(self) -> None:
        self.passed = 0  # every serial number below this
        self._is_open = bytearray()
        self._owners: deque[T] = deque()
        self._overtaken = 0  # passed, and still open
        self._may_advance = False

    def join(self, owner: T) -> int:
        """The serial number of a new, open decision."""
        self._is_open.append(True)
        self._owners.append(owner)
        return self.passed + len(self._owners) - 1

    def settle(self, serial: int) -> None:
        if serial >= self.passed:
            self._is_open[serial - self.passed] = False
        else:
            self._overtaken -= 1
        self._may_advance = True

    def advance(self) -> list[T]:
        """The owners of the decisions that pass now."""
        if not self._may_advance:
            return []
        self._may_advance = False
        stragglers = np.frombuffer(bytes(self._is_open), np.uint8).cumsum(dtype=np.int64)
        are_rare = stragglers * PER_STRAGGLER <= np.arange(1, len(stragglers) + 1)
        (ends,) = (are_rare | (stragglers + self._overtaken <= FEW)).nonzero()
        count = int(ends[-1]) + 1 if len(ends) else 0
        self._overtaken += int(stragglers[count - 1]) if count else 0
        self.passed += count
        del self._is_open[:count]
        return [self._owners.popleft() for _ in range(count)]
