"""Learning curves across seeds."""

import difflib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from asyncrl.arrays import Array
from asyncrl.errors import SettingsError

POINTS = 400
# Of a run's settings, those that tell one experiment from another.
_DEFINING = ("env", "algo", "algorithm", "model", "actors", "envs_per_actor", "reproducible")


@dataclass(frozen=True)
class Curve:
    settings: Mapping[str, str]
    x: Array
    y: Array

    @classmethod
    def of(
        cls,
        run: str,
        settings: Mapping[str, Any],
        rows: Sequence[Mapping[str, float]],
        against: str,
        metric: str,
    ) -> Self:
        if not rows:
            raise SettingsError(f"{run} is not a run folder, or has logged nothing yet")
        points = np.array([(r[against], r[metric]) for r in rows if metric in r and against in r])
        if not len(points):
            names = sorted({name for row in rows for name in row})
            close = difflib.get_close_matches(metric, names, 1, cutoff=0.8)
            mend = f"did you mean {close[0]}?" if close else f"it has {', '.join(names)}"
            raise SettingsError(f"{run} has no {metric}; {mend}")
        flat: dict[str, Any] = {}
        for name in _DEFINING:
            value = settings.get(name)
            flat |= value if isinstance(value, dict) else {name: value}
        return cls({name: str(value) for name, value in flat.items()}, *points.T)


def draw(curves: Sequence[Curve], against: str, metric: str, path: Path) -> None:
    """A panel per env. A line is the mean of its runs, and its band their range."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    panels: defaultdict[str, list[Curve]] = defaultdict(list)
    for curve in curves:
        panels[curve.settings["env"]].append(curve)
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(6 * columns, 4 * rows), dpi=130, layout="constrained")
    colours: dict[str, str] = {}
    for index, (env, own) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, group in grouped(own).items():
            x, y = aligned(group)
            colour = colours.setdefault(label, f"C{len(colours)}")
            runs = f"{len(group)} run{'s' * (len(group) > 1)}"
            marker = "o" if len(x) == 1 else None
            axes.plot(x, y.mean(0), color=colour, marker=marker, label=_text(f"{label} ({runs})"))
            axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, lw=0)
            if np.isnan(y).any():  # where some runs have no data, the others stand alone
                axes.plot(x, y.T, color=colour, alpha=0.35, lw=0.7)
        axes.set_title(_text(env))
        axes.set_xlabel(against.replace("_", " "))
        axes.set_ylabel(_text(metric.replace("_", " ")))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if against != "seconds" else "{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise SettingsError(f"can't write {path}: {error}") from error


def grouped(curves: Sequence[Curve]) -> dict[str, list[Curve]]:
    """By label: the algorithm, and the settings in which its runs differ."""
    groups = defaultdict(list)
    for curve in curves:
        algo = curve.settings["algo"]
        peers = [other.settings for other in curves if other.settings["algo"] == algo]
        differences = [
            f"{name}={value}"
            for name, value in curve.settings.items()
            if any(peer.get(name) != value for peer in peers)
        ]
        groups[", ".join([algo.rpartition(".")[2].upper(), *differences])].append(curve)
    return groups


def aligned(curves: Sequence[Curve]) -> tuple[Array, Array]:
    """Common x values, and each curve's y at them: NaN where that run has no data."""
    x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = x[np.unique(np.linspace(0, len(x) - 1, POINTS).round().astype(int))]
    return x, np.array([np.interp(x, c.x, c.y, left=np.nan, right=np.nan) for c in curves])


def _text(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read it as mathematics
