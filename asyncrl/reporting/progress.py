"""Progress: a live display on a terminal, log lines anywhere else."""

import sys
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import structlog
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from asyncrl.reporting.stats import Stats
from asyncrl.tasks import gather


def logger() -> Any:
    """One that writes to standard error."""
    renderer: Any = structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"])
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(sort_keys=False, pad_event_to=0)
    return structlog.wrap_logger(
        structlog.PrintLogger(sys.stderr),
        processors=[structlog.processors.TimeStamper(fmt="iso"), renderer],
    )


class Display:
    """Writes events and progress to standard error."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self.interval = 0.1 if self._is_terminal else 2.0
        self.log = logger()

    async def follow(
        self, training: Awaitable[Stats], updates: AsyncIterator[Stats], total_steps: int | None
    ) -> None:
        """Await a run, and show its progress meanwhile."""
        await gather([lambda: self._show(updates, total_steps), lambda: training])

    async def _show(self, updates: AsyncIterator[Stats], total_steps: int | None) -> None:
        if self._is_terminal:
            await _show_live(updates, total_steps)
            return
        async for stats in updates:
            self.log.info(
                "progress",
                trained_steps=stats.trained_steps,
                mean_return=stats.mean_return and round(stats.mean_return, 2),
                evaluation_return=stats.evaluation_return and round(stats.evaluation_return, 2),
                episodes=stats.episodes,
                steps_per_second=round(stats.steps_per_second),
                policy_lag=round(stats.policy_lag, 1),
                restarts=stats.restarts,
            )


async def _show_live(updates: AsyncIterator[Stats], total_steps: int | None) -> None:
    columns = (SpinnerColumn(), BarColumn(), TextColumn("{task.description}"), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("starting", total=total_steps)
        async for stats in updates:
            score = "-" if stats.mean_return is None else f"{stats.mean_return:,.1f}"
            progress.update(
                task,
                completed=stats.trained_steps,
                description=f"{stats.trained_steps:,} steps  {stats.steps_per_second:,.0f}/s  "
                f"{stats.episodes:,} episodes  mean return {score}",
                refresh=True,
            )
