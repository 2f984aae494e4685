"""The user's transform, and the checks on what it returns."""

import numpy as np

from asyncrl.algorithms.views import Trajectories, Transform
from asyncrl.arrays import every
from asyncrl.envs.layout import Layout
from asyncrl.wire.segments import Segments

FIXED = ("log_prob", "version", "stream", "start", "length")


def transformed(segments: Segments, transform: Transform, layout: Layout) -> Segments:
    """In the dtypes that it was given. A wrong shape could broadcast unseen, so it is refused."""
    given = {name: column.copy() for name, column in vars(segments).items()}
    made = transform(Trajectories(**given, layout=layout))
    if not isinstance(made, Trajectories):
        raise TypeError(f"its transform must return asyncrl.Trajectories, not {made!r:.80}")
    columns = {}
    for name, like in vars(segments).items():
        column = columns[name] = np.array(getattr(made, name), like.dtype, order="C")
        if column.shape != like.shape:
            raise ValueError(f"its transform's {name} has shape {column.shape}, not {like.shape}")
        if name in FIXED and not np.array_equal(column, like, equal_nan=True):
            raise ValueError(f"its transform changed {name}, which must stay as it is")
        if name not in FIXED and not every(np.isfinite(column)):
            raise ValueError(f"its transform's {name} is not finite")
    for name in ("observation", "next_observation"):
        layout.require_usable(columns[name], ended=True)
    return Segments(**columns)
