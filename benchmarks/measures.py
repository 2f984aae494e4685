"""The ways in which a run is turned into a figure."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, linear_regression, median
from typing import ClassVar

import numpy as np

from benchmarks.job import Job
from benchmarks.plots import Curve
from benchmarks.process import Run, RunFailed
from benchmarks.scoring import TASKS, score, solves

WARM_UP = 2.0  # seconds after the first update


@dataclass(frozen=True)
class Result:
    """What one run gave. A time is infinite if the run did not get there."""

    value: float
    peak_bytes: int
    score: float = math.nan
    solved_after: float = math.inf
    median_lateness: float = math.nan
    max_lateness: float = math.nan
    curve: Curve = ()


class Measure(ABC):
    unit: ClassVar[str]
    is_speed: ClassVar[bool] = True

    def prepare(self, job: Job) -> Job:
        """Ask the runner for what this measure needs."""
        return job

    def speed(self, value: float) -> float:
        return 1 / value

    @abstractmethod
    def take(self, run: Run) -> Result:
        """Follow a run to its end."""

    @abstractmethod
    def format(self, value: float) -> str:
        """A value, without its unit."""

    @abstractmethod
    def notes(self, results: Sequence[Result]) -> str:
        """What else a reader needs to know of these runs."""


@dataclass(frozen=True)
class Throughput(Measure):
    """Trained steps per second after warm-up, with evidence that the run learned."""

    seconds: float = 8.0
    unit = "steps/s"

    def prepare(self, job: Job) -> Job:
        return replace(job, snapshot_interval=1.0)

    def speed(self, value: float) -> float:
        return value

    def take(self, run: Run) -> Result:
        rate = _rate(run, self.seconds)
        snapshots = run.folder.snapshots()
        final_score = score(snapshots[-1][1], run.job.env_id)
        return Result(rate, run.peak_bytes, final_score, _first_solved(run, snapshots))

    def format(self, value: float) -> str:
        return f"{value:,.0f}"

    def notes(self, results: Sequence[Result]) -> str:
        notes = f"final score {median(r.score for r in results):.0f}; {_solved_count(results)}"
        solved_after = median(r.solved_after for r in results)
        return f"{notes}, after {solved_after:.1f} s" if math.isfinite(solved_after) else notes


class TrainingThroughput(Throughput):
    """For policies that the common evaluator can't load. The evidence is the training return."""

    def prepare(self, job: Job) -> Job:
        return job

    def take(self, run: Run) -> Result:
        rate = _rate(run, self.seconds)
        return Result(rate, run.peak_bytes, run.folder.returns()[-1][2])

    def notes(self, results: Sequence[Result]) -> str:
        return f"training return {median(r.score for r in results):.0f}"


class Updates(TrainingThroughput):
    """Gradient steps per second of an algorithm that learns from replay."""

    unit = "updates/s"


class FinalScore(Measure):
    """The greedy score of the policy that a run has when its steps are spent."""

    unit = "return"
    is_speed = False

    def take(self, run: Run) -> Result:
        run.wait(math.inf)
        [(at, last)] = run.folder.snapshots()
        curve = [(run.age(when), *rest) for when, *rest in run.folder.returns()]
        greedy = score(last, run.job.env_id)
        return Result(greedy, run.peak_bytes, curve[-1][2], run.age(at), curve=curve)

    def format(self, value: float) -> str:
        return f"{value:,.0f}"

    def notes(self, results: Sequence[Result]) -> str:
        return (
            f"mean {fmean(r.value for r in results):,.1f}; "
            f"training return {fmean(r.score for r in results):,.1f}; "
            f"{median(r.solved_after for r in results):.0f} s"
        )


class Duration(Measure):
    """Seconds from process start until a number of steps are trained on and the policy is saved."""

    unit = "s"

    def take(self, run: Run) -> Result:
        run.wait(math.inf)
        [(at, last)] = run.folder.snapshots()
        return Result(run.age(at), run.peak_bytes, score(last, run.job.env_id))

    def format(self, value: float) -> str:
        return f"{value:.1f}"

    def notes(self, results: Sequence[Result]) -> str:
        return f"final score {median(r.score for r in results):.0f}"


@dataclass(frozen=True)
class TimeToScore(Measure):
    """Seconds from process start to the first snapshot that solves the task.

    Training return lags the greedy score by minutes on slow envs, so it can't say when to stop.
    Instead the run is frozen now and then, and its new snapshots are scored off its clock.
    """

    cap: float
    snapshot_interval: float = 0.1
    check_interval: float = 8.0
    unit = "s"

    def prepare(self, job: Job) -> Job:
        return replace(job, snapshot_interval=self.snapshot_interval)

    def speed(self, value: float) -> float:
        return 1 / min(value, self.cap)

    def take(self, run: Run) -> Result:
        seconds, scored, more = math.inf, 0, True
        while more and math.isinf(seconds):
            run.wait(self.check_interval)
            more = run.running and run.age(time.monotonic()) < self.cap
            with run.paused():
                snapshots = run.folder.snapshots()
                seconds = _first_solved(run, snapshots[scored:])
            scored = len(snapshots)
        run.stop()
        seconds = seconds if seconds <= self.cap else math.inf
        return Result(seconds, run.peak_bytes, solved_after=seconds)

    def format(self, value: float) -> str:
        return f"{value:.1f}" if math.isfinite(value) else f"> {self.cap:.0f}"

    def notes(self, results: Sequence[Result]) -> str:
        return _solved_count(results)


class UntilReturn(TimeToScore):
    """Seconds from process start until asyncrl says it has solved the task, then a check of it."""

    def prepare(self, job: Job) -> Job:
        return replace(job, until_return=TASKS[job.env_id].goal)

    def take(self, run: Run) -> Result:
        run.wait(self.cap)
        run.stop()
        if not run.folder.solved_file.exists():
            return Result(math.inf, run.peak_bytes)
        [(at, kept)] = run.folder.snapshots()
        return Result(run.age(at), run.peak_bytes, score(kept, run.job.env_id), run.age(at))

    def notes(self, results: Sequence[Result]) -> str:
        scores = ", ".join(f"{r.score:.0f}" for r in results if not math.isnan(r.score))
        return _solved_count(results) + (f"; re-scored {scores}" if scores else "")


@dataclass(frozen=True)
class Lateness(Measure):
    """The 99th percentile of how late a 1 ms timer fires on the loop that hosts the actors."""

    seconds: float = 60.0
    unit = "ms at p99"

    def prepare(self, job: Job) -> Job:
        return replace(job, probe_loop=True)

    def take(self, run: Run) -> Result:
        start, end = _run_window(run, self.seconds)
        at, lateness = np.load(run.folder.lateness_file).T
        milliseconds = 1000 * lateness[(start <= at) & (at <= end)]
        p50, p99, worst = np.percentile(milliseconds, [50, 99, 100]).tolist()
        return Result(p99, run.peak_bytes, median_lateness=p50, max_lateness=worst)

    def format(self, value: float) -> str:
        return f"{value:.1f}"

    def notes(self, results: Sequence[Result]) -> str:
        p50 = median(r.median_lateness for r in results)
        return f"p50 {p50:.1f} ms; max {max(r.max_lateness for r in results):.1f} ms"


def _run_window(run: Run, seconds: float) -> tuple[float, float]:
    """Let a run warm up, go on for `seconds` and stop. Return when those began and ended."""
    run.wait_for_first_update()
    run.wait(WARM_UP)
    start = time.monotonic()
    run.wait(seconds)
    end = time.monotonic()
    run.stop()
    return start, end


def _rate(run: Run, seconds: float) -> float:
    start, end = _run_window(run, seconds)
    points = [(at, steps) for at, steps in run.folder.progress() if start <= at <= end]
    if len(points) < 2:
        raise RunFailed(f"the runner made fewer than two updates in {seconds} s")
    # Slow envs finish their rollouts in bursts, which a fitted slope evens out.
    return linear_regression(*zip(*points, strict=True)).slope


def _first_solved(run: Run, snapshots: Sequence[tuple[float, Path]]) -> float:
    return next((run.age(at) for at, path in snapshots if solves(path, run.job.env_id)), math.inf)


def _solved_count(results: Sequence[Result]) -> str:
    return f"solved {sum(math.isfinite(r.solved_after) for r in results)} of {len(results)}"
