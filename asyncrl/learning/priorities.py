"""Sampling in proportion to priority (Schaul et al. 2016, "Prioritized experience replay")."""

import math

import numpy as np

from asyncrl.arrays import Array

FAN_OUT = 32  # a wide tree is shallow, and so takes few numpy calls
# Of their mean, which is added to errors. A step with no error would never be drawn again, or when
# it was, its importance weight would leave nothing of the rest of its batch.
LEAST_SHARE = 0.01
TINY = 1e-12


class Priorities:
    """A tree of sums. Each is added up afresh when it changes, so rounding never accumulates."""

    def __init__(self, capacity: int, exponent: float) -> None:
        self._exponent = exponent
        self._levels: list[Array] = []  # the leaves first; each [nodes above, FAN_OUT]
        while capacity > 1 or not self._levels:
            capacity = math.ceil(capacity / FAN_OUT)
            self._levels.append(np.zeros((capacity, FAN_OUT)))
        self.of_places = self._levels[0].reshape(-1)
        self.highest = 1.0  # so far: new steps get it, so that they are soon drawn

    def set(self, places: Array, priorities: Array | float) -> None:
        self.of_places[places] = priorities
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            places = np.unique(places // FAN_OUT)
            above.reshape(-1)[places] = below[places].sum(1)

    def set_errors(self, places: Array, errors: Array) -> None:
        sizes = np.abs(errors, dtype=np.float64)
        priorities = (sizes + LEAST_SHARE * sizes.mean() + TINY) ** self._exponent
        self.highest = max(self.highest, float(priorities.max()))
        self.set(places, priorities)

    def find(self, fractions: Array) -> Array:
        """The places that these fractions of the total fall in, with priorities laid end to end."""
        rows = np.arange(len(fractions))
        places, left = np.zeros(len(fractions), np.int64), fractions * self._levels[-1].sum()
        for level in reversed(self._levels):
            sums = np.zeros((len(places), FAN_OUT + 1))
            np.cumsum(level[places], 1, out=sums[:, 1:])
            left = np.minimum(left, np.nextafter(sums[:, -1], 0))  # rounding may pass the end
            child = (sums[:, 1:] > left[:, None]).argmax(1)
            places, left = places * FAN_OUT + child, left - sums[rows, child]
        return places
