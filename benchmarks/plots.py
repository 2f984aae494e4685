"""Speed against the best peer, and learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

GOAL = 2
COLUMNS = 4
Curve = Sequence[tuple[float, int, float]]  # seconds from process start, steps and training return


def draw_ratios(ratios: Mapping[str, float], path: Path) -> None:
    figure = Figure(figsize=(9, 0.9 + 0.24 * len(ratios)), dpi=110, layout="constrained")
    axes, values = figure.add_subplot(), np.array([*ratios.values()])
    colours = np.where(values >= GOAL, "#1f77b4", "#e8933a")
    bars = axes.barh([*ratios], values - 1, left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}x" for value in values], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(GOAL, color="grey", linestyle="--", linewidth=0.8, zorder=0)
    axes.set(xscale="log", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xticks([0.5, 1, 2, 4, 8, 16], ["0.5x", "1x", "2x", "4x", "8x", "16x"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(values.min(), 1) / 1.25, max(values.max(), GOAL) * 1.4)
    axes.set_xlabel("asyncrl's speed over the fastest peer's; the goal is 2x")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path)


def draw_curves(curves: Mapping[str, Sequence[Curve]], path: Path) -> None:
    """A line for each seed. Each task has a panel against steps, and beside it one against time."""
    rows = -(-2 * len(curves) // COLUMNS)
    figure = Figure(figsize=(3 * COLUMNS, 2 * rows), dpi=90, layout="constrained")
    for index, (title, runs) in enumerate(curves.items()):
        by_steps = figure.add_subplot(rows, COLUMNS, 2 * index + 1, xlabel="trained steps")
        by_time = figure.add_subplot(
            rows, COLUMNS, 2 * index + 2, xlabel="seconds", sharey=by_steps
        )
        for seconds, steps, returns in (np.transpose(run) for run in runs if run):
            by_steps.plot(steps, returns, linewidth=1)
            by_time.plot(seconds, returns, linewidth=1)
        by_steps.set_title(title, loc="left", fontsize=9)
        by_steps.set_ylabel("training return")
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        for axes in (by_steps, by_time):
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
    figure.savefig(path)
