"""The array type that every layer shares."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


def grown(array: Array, rows: int) -> Array:
    """A copy of `array` with zeros appended, up to `rows` rows."""
    larger = np.zeros((rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
