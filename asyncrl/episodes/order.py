"""The order in which decisions go to the learner."""

import math
from array import array
from collections import deque
from typing import Generic, TypeVar

import numpy as np

from asyncrl.arrays import Array

T = TypeVar("T")

PER_STRAGGLER = FEW = 16
HEAVIEST = 100  # enough to guard an action that is taken once in 1,600 decisions


class Order(Generic[T]):
    """Lets decisions pass in the order that they were made, and not in that of their outcomes.

    Otherwise a shop would train on its sales for a whole `ttl` before it heard of anyone who
    didn't buy. So that idle episodes hold nobody up, a run of decisions may pass with one in 16
    still open, or if at most 16 in all have then been overtaken.

    The share must also hold with each decision weighed by one over its probability. By count
    alone, every failure of a rare action could be overtaken while its successes went on.
    """

    def __init__(self) -> None:
        self.passed = 0  # every serial number below this
        self._is_open = bytearray()
        self._weights = array("d")
        self._owners: deque[T] = deque()
        self._overtaken = 0  # passed, and still open
        self._may_advance = False

    def join(self, owner: T, log_prob: float) -> int:
        """The serial number of a new, open decision. `log_prob` is NaN if it wasn't drawn."""
        surprise = -log_prob if log_prob < 0 else 0.0
        self._weights.append(math.exp(min(surprise, math.log(HEAVIEST))))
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
        is_open = np.frombuffer(bytes(self._is_open), np.uint8)
        stragglers = is_open.cumsum(dtype=np.int64)
        are_rare = stragglers * PER_STRAGGLER <= np.arange(1, len(stragglers) + 1)
        reach = _end_of_last(are_rare)
        weights = np.array(self._weights[:reach])
        are_rare[:reach] &= (weights * is_open[:reach]).cumsum() * PER_STRAGGLER <= weights.cumsum()
        count = _end_of_last(are_rare | (stragglers + self._overtaken <= FEW))
        self._overtaken += int(stragglers[count - 1]) if count else 0
        self.passed += count
        del self._is_open[:count], self._weights[:count]
        return [self._owners.popleft() for _ in range(count)]


def _end_of_last(flags: Array) -> int:
    (places,) = flags.nonzero()
    return int(places[-1]) + 1 if len(places) else 0
