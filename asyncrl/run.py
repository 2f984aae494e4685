"""Calls of `Trainer.run`: their limits, how each ends, and which is the current one."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import anyio

from asyncrl.cluster.fleet import Fleet
from asyncrl.errors import UsageError, require_int, require_number
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.monitor import Monitor, Score
from asyncrl.reporting.stats import Stats
from asyncrl.tasks import race, task_group

SCREENING_EPISODES = 10
CONFIRMING_EPISODES = 100
TRAINING_PER_EVALUATION = 3  # steps trained between evaluations, per step that the last one took
# Where training a step costs far more than playing one, that would be too long to wait.
WAIT_PER_EVALUATION = 4  # seconds at most, per second that the last one took
LEAST_WAIT = 1.0
SPOILED_STEPS = 50_000  # that an evaluation which an env's fault has spoiled counts for


@dataclass
class Goal:
    """A run's limits, checked."""

    steps: int | None = None
    seconds: float | None = None
    until_return: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.steps, float) and self.steps.is_integer():  # as in steps=1e6
            self.steps = int(self.steps)
        if self.steps is not None:
            require_int("steps", self.steps)
        if self.seconds is not None:
            require_number("seconds", self.seconds, above=0)
        if self.until_return is not None:
            require_number("until_return", self.until_return)


@dataclass
class Run(Goal):
    stopping: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)
    final: Stats | None = None
    _solution: Checkpoint | None = None  # that reached `until_return`

    def cancel(self) -> None:
        self.stopping.set()
        self.cancelled.set()

    async def execute(self, monitor: Monitor) -> Stats:
        """Train to the first limit. However that ends, pause the fleet and write a checkpoint."""
        fleet = monitor.fleet
        if fleet.end_of_training is not None:
            raise UsageError(f"this trainer's learner has {fleet.end_of_training}; make a new one")
        if self.seconds is not None and fleet.settings.reproducible:
            raise UsageError("a reproducible run can't have a time limit; give it steps instead")
        if self.until_return is not None:
            fleet.source.require_envs("until_return")
        total = self.steps and fleet.ledger.trained_steps + self.steps
        monitor.begin({"steps": total, "seconds": self.seconds, "until_return": self.until_return})
        fleet.ledger.start_run()
        errors: list[Exception] = []
        async with task_group() as group:
            group.start_soon(self._bound_cancellation, fleet)
            saving = (Monitor.save, Monitor.save_replay)
            for phase in (self._train, self._pause, *saving, self._evaluate, self._report):
                # A run that fails before learning anything shouldn't use up its folder.
                if phase is Monitor.save and errors and not fleet.ledger.stats().updates:
                    break
                if phase == self._evaluate and errors:
                    continue
                try:
                    await phase(monitor)
                except Exception as error:
                    errors.append(error)
            group.cancel_scope.cancel()
        self.final = fleet.ledger.stats()
        if errors:
            for later in errors[1:]:
                if str(later) != str(errors[0]):
                    errors[0].add_note(f"After that: {later}")
            raise errors[0]
        return self.final

    async def _bound_cancellation(self, fleet: Fleet) -> None:
        limits = fleet.settings.limits
        await self.cancelled.wait()
        await anyio.sleep(limits.grace + limits.unresponsive)
        fleet.kill(f"was killed: a cancelled run had not ended after {limits.unresponsive:g} s")

    async def _train(self, monitor: Monitor) -> None:
        await race(
            self.stopping.wait,
            lambda: self._learn(monitor),
            monitor.fleet.act,
            monitor.follow,
            lambda: anyio.sleep(self.seconds or math.inf),
        )

    async def _pause(self, monitor: Monitor) -> None:
        ledger = monitor.fleet.ledger
        try:
            await monitor.fleet.pause(restore=self._solution)
        finally:
            ledger.end_run()

    async def _evaluate(self, monitor: Monitor) -> None:
        """A run that reached its limit has its last weights scored, as they may be its best."""
        if self._solution is None and not self.stopping.is_set():
            await race(self.stopping.wait, monitor.evaluate)

    async def _report(self, monitor: Monitor) -> None:
        """Report the final statistics. A callback can't hold up a cancellation for long."""

        async def lose_patience() -> None:
            await self.cancelled.wait()
            await anyio.sleep(monitor.fleet.settings.limits.grace)

        await race(monitor.report, lose_patience)

    async def _learn(self, monitor: Monitor) -> None:
        """Train for `steps`, or until a snapshot reaches `until_return`."""
        fleet, ledger = monitor.fleet, monitor.fleet.ledger

        async def train(steps: int | None) -> None:
            await fleet.train(ledger.trained_steps + (steps or math.inf))

        async def evaluate_beside() -> None:
            while True:
                started, trained_steps = anyio.current_time(), ledger.trained_steps
                if (due := await self._try_snapshot(monitor)) is None:
                    return
                took = anyio.current_time() - started
                with anyio.move_on_after(max(WAIT_PER_EVALUATION * took, LEAST_WAIT)):
                    await fleet.wait_until_trained(due)
                await fleet.wait_until_trained(trained_steps + 1)

        if self.until_return is None:
            await train(self.steps)
        elif not fleet.settings.reproducible:
            await race(partial(train, self.steps), evaluate_beside)
        else:  # in turns, so that timing doesn't choose the snapshots
            end = ledger.trained_steps + (self.steps or math.inf)
            while (due := await self._try_snapshot(monitor)) and ledger.trained_steps < end:
                await train(int(min(due, end)) - ledger.trained_steps)
                await fleet.note_learner()

    async def _try_snapshot(self, monitor: Monitor) -> int | None:
        """None if the policy reaches `until_return`; else the trained steps to try again at."""
        assert self.until_return is not None
        fleet, stats = monitor.fleet, monitor.fleet.ledger.stats()
        checkpoint = await fleet.archive.checkpoint()
        likely = stats.mean_return is not None and stats.mean_return >= self.until_return
        # Async episodes that all run at once take about as long as a screening would.
        at_once = fleet.source.is_async and stats.actors >= CONFIRMING_EPISODES
        screens = fleet.settings.reproducible or not (likely or at_once)
        for episodes in [SCREENING_EPISODES] * screens + [CONFIRMING_EPISODES]:
            evaluation = fleet.examiner.evaluate((checkpoint.policy, checkpoint.version), episodes)
            if (result := await monitor.tolerating(evaluation, is_needed=True)) is None:
                return stats.trained_steps + SPOILED_STEPS
            if result.mean_return < self.until_return:
                return stats.trained_steps + TRAINING_PER_EVALUATION * sum(result.lengths)
            score = Score(True, result.mean_return)
        self._solution = checkpoint
        await monitor.offer(checkpoint, score)
        return None


class Runs:
    """Knows which run `stop` and `watch` mean."""

    def __init__(self) -> None:
        self.current: Run | None = None
        self._latest: Run | None = None  # requested, whether or not its task has started
        self._requester: object = None  # the task that left that run to another, until it watches
        self._next: asyncio.Future[Run | None] | None = None
        self._closed = False

    def request(self, run: Run) -> Run:
        self._latest, self._requester = run, asyncio.current_task()
        return run

    @contextmanager
    def running(self, run: Run) -> Iterator[None]:
        if self._requester is asyncio.current_task():
            self._requester = None
        if self.current is not None:
            raise UsageError("this trainer is already running; await that run, or stop it")
        self.current = run
        self._announce(run)
        try:
            yield
        finally:
            self.current = None
            run.ended.set()

    def stop(self) -> None:
        for run in (self.current, self._latest):
            if run is not None:
                run.stopping.set()

    async def to_watch(self) -> Run | None:
        """This run, or else the next; None if the trainer closes first."""
        if self._requester is asyncio.current_task():
            self._requester = None
            if self.current is None and self._latest is not None and self._latest.ended.is_set():
                return self._latest  # it ended before the task that started it came to watch
        if self.current is not None or self._closed:
            return self.current
        self._next = self._next or asyncio.get_running_loop().create_future()
        return await asyncio.shield(self._next)

    def close(self) -> None:
        self._closed = True
        self._announce(None)

    def _announce(self, run: Run | None) -> None:
        if self._next is not None:
            self._next.set_result(run)
            self._next = None
