"""What goes on beside a run: logging, callbacks, checkpoints and periodic evaluation."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from logging import getLogger
from typing import Any, NamedTuple, Self

import anyio
import numpy as np

from asyncrl.acting.evaluation import Evaluation
from asyncrl.cluster.fleet import Fleet
from asyncrl.envs.adapters import resolved
from asyncrl.envs.source import is_left_open
from asyncrl.errors import EnvError
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.reporting.sinks import Sink, TensorBoard, WeightsAndBiases
from asyncrl.reporting.stats import Stats
from asyncrl.run_folder import RunFolder
from asyncrl.tasks import natively, off_loop, race

EVALUATION_SEED = 7 << 28  # periodic evaluations play the same episodes, so that they compare


class Score(NamedTuple):
    """What the best checkpoint is chosen by. Any evaluation outranks a training return."""

    evaluated: bool
    mean_return: float


class Monitor:
    def __init__(self, fleet: Fleet, folder: RunFolder | None) -> None:
        self.fleet = fleet
        self._folder = folder
        self._logging = fleet.settings.logging
        self._sinks: list[Sink] = []
        self._best = Score(False, -math.inf)
        self._limits: Mapping[str, Any] = {}
        self._saving = anyio.Lock()
        self._has_saved = False
        self._spoiled = 0  # evaluations in a row, that a run's goal depends on
        self._evaluated_at = fleet.ledger.trained_steps

    @classmethod
    @asynccontextmanager
    async def open(cls, fleet: Fleet, folder: RunFolder | None) -> AsyncIterator[Self]:
        monitor = cls(fleet, folder)
        try:
            if folder is not None:
                await off_loop(monitor._open, folder)
            yield monitor
        finally:
            await monitor._close()

    def begin(self, limits: Mapping[str, Any]) -> None:
        """Note a new run's limits, for the command line to resume it with."""
        self._limits = limits

    async def follow(self) -> None:
        """Do the periodic work until cancelled, or until a callback returns False."""
        await race(self._keep_reporting, self._keep_saving, self._keep_evaluating)

    async def save(self) -> None:
        """Write the latest checkpoint and the settings."""
        if self._folder is None:
            return
        async with self._saving:
            checkpoint = await self.fleet.archive.checkpoint()
            await off_loop(checkpoint.write, self._folder.latest)
            settings = self.fleet.settings.describe() | dict(self._limits)
            await off_loop(self._folder.write_settings, settings)
            self._has_saved = True
        if (mean_return := self.fleet.ledger.stats().mean_return) is not None:
            await self.offer(checkpoint, Score(False, mean_return))

    async def save_replay(self) -> None:
        if self._folder is not None:
            await self.fleet.archive.save_replay(self._folder.path)

    async def offer(self, checkpoint: Checkpoint, score: Score) -> None:
        """Keep it as the best checkpoint, if it is, even if the run ends meanwhile."""
        with anyio.CancelScope(shield=True):
            await self._save_once()
            async with self._saving:
                if self._folder is not None and score >= self._best:
                    scored = replace(
                        checkpoint, about={**checkpoint.about, "score": score._asdict()}
                    )
                    self._best = score
                    await off_loop(scored.write, self._folder.best)

    async def evaluate(self) -> None:
        """Score the newest weights, if evaluation is on and they have no score yet."""
        fleet, logging = self.fleet, self._logging
        if not logging.evaluate_every or self._evaluated_at >= fleet.ledger.trained_steps:
            return
        checkpoint = await fleet.archive.checkpoint()
        snapshot, episodes = (checkpoint.policy, checkpoint.version), logging.evaluation_episodes
        result = await self.tolerating(
            fleet.examiner.evaluate(snapshot, episodes, seed=EVALUATION_SEED, cut=True),
            is_needed=False,
        )
        self._evaluated_at = checkpoint.about["trained_steps"]
        if result is not None:
            fleet.ledger.evaluation_return = result.mean_return
            await self.offer(checkpoint, Score(True, result.mean_return))

    async def tolerating(
        self, evaluation: Awaitable[Evaluation], is_needed: bool
    ) -> Evaluation | None:
        """None if an env failed. Playing that episode again would favour the short ones."""
        retries = self.fleet.settings.supervision.retries
        try:
            result = await evaluation
        except EnvError as error:
            self._spoiled += is_needed
            if not retries or is_left_open(error) or self._spoiled > retries:
                self._spoiled = 0
                raise
            getLogger("asyncrl").warning("%r. That evaluation is skipped.", str(error))
            return None
        self._spoiled = 0
        return result

    async def report(self) -> bool:
        """Log the statistics and call the callbacks. False if one of those asks to stop."""
        stats = self.fleet.ledger.stats()
        if self._folder is not None and stats.updates:
            await self._save_once()
            await off_loop(self._write, self._folder, stats.figures())
        answers = [await natively(partial(_call, c, stats)) for c in self._logging.callbacks]
        return not any(answer is False or answer is np.False_ for answer in answers)

    async def _save_once(self) -> None:
        """The latest checkpoint is a folder's first file, so that any used folder can resume."""
        if not self._has_saved:
            await self.save()

    async def _keep_reporting(self) -> None:
        await anyio.sleep(self._logging.interval)
        while await self.report():
            await anyio.sleep(self._logging.interval)

    async def _keep_saving(self) -> None:
        while True:
            await anyio.sleep(self._logging.checkpoint_interval)
            if self.fleet.ledger.stats().updates:
                await self.save()

    async def _keep_evaluating(self) -> None:
        while True:
            every = self._logging.evaluate_every or math.inf
            await self.fleet.wait_until_trained(self._evaluated_at + every)
            await self.evaluate()

    def _open(self, folder: RunFolder) -> None:
        settings = self.fleet.settings
        if folder.best.exists():
            score = Checkpoint.read(folder.best, settings.model).about.get("score")
            self._best = Score(**score) if score else self._best
        if self._logging.tensorboard:
            self._sinks.append(TensorBoard(folder.path, self.fleet.ledger.trained_steps))
        if self._logging.wandb:
            self._sinks.append(
                WeightsAndBiases(folder.path, self.fleet.archive.run_id, settings.describe())
            )

    def _write(self, folder: RunFolder, figures: Mapping[str, float]) -> None:
        folder.append_metrics(figures)
        for sink in self._sinks:
            sink.write(figures)

    async def _close(self) -> None:
        with anyio.CancelScope(shield=True):
            for sink in self._sinks:
                await off_loop(sink.close)


async def _call(callback: Callable[[Stats], object], stats: Stats) -> object:
    return await resolved(callback(stats))
