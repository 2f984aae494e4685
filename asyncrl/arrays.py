"""The array type that every layer shares, and two operations on it."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


def every(flags: Array) -> bool:
    """`flags.all()`, which on small arrays takes several times as long as this."""
    return bool(np.count_nonzero(flags) == flags.size)


def grown(array: Array, rows: int) -> Array:
    """A copy of `array` with zeros appended, up to `rows` rows."""
    larger = np.zeros((rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
