"""Adds up the processes' reports, over a run's whole life."""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import (
    ACTOR_RECORD,
    RECENT_EPISODES,
    ActorStats,
    CrewReport,
    LearnerReport,
    Stats,
)
from asyncrl.reporting.stopwatch import Stopwatch

EPISODES = -1  # their place, after the crews and each learner's actors from outside
RATE_SECONDS = 2.0  # the window of `steps_per_second`


@dataclass(frozen=True)
class History:
    """The counts that a checkpoint carries, besides the learner's."""

    steps: int = 0
    drop_reasons: Mapping[str, int] = field(default_factory=dict)
    episodes: int = 0
    restarts: int = 0
    recent_returns: Sequence[float] = ()
    evaluation_return: float | None = None
    seconds: float = 0.0
    counters: Mapping[str, float] = field(default_factory=dict)


class Ledger:
    """The latest report from each process."""

    def __init__(self, crews: int, learners: int = 1, metrics: Metrics | None = None) -> None:
        self._crews = [CrewReport()] * (crews + learners + 1)
        self._visitors = range(crews, crews + learners)
        self.report_episodes: Callable[[], CrewReport] = CrewReport
        self._learner = LearnerReport()
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._crashed = False
        self._clock = Stopwatch()
        self._progress: deque[tuple[float, int]] = deque(maxlen=256)  # seconds, trained steps
        self._past = History()
        self._lost = 0
        self.solved = False
        self.evaluation_return: float | None = None
        self.metrics = metrics or Metrics()

    def resume(self, past: History, trained_steps: int) -> None:
        """Go on from a checkpoint. The steps that were pending then are lost."""
        accounted = trained_steps + sum(past.drop_reasons.values())
        self._past = replace(past, steps=max(past.steps, accounted))
        self._lost = self._past.steps - accounted
        self._returns.extend(past.recent_returns)
        self._clock, self.evaluation_return = Stopwatch(past.seconds), past.evaluation_return
        for name, total in past.counters.items():
            self.metrics.count(name, total)

    def recover(self, steps: int) -> None:
        """Take back some of the steps that `resume` counted as lost: they are held here again."""
        steps = min(steps, self._lost)
        self._lost -= steps
        self._past = replace(self._past, steps=self._past.steps - steps)

    def history(self) -> History:
        stats = self.stats()
        return History(
            steps=stats.steps,
            drop_reasons=stats.drop_reasons,
            episodes=stats.episodes,
            restarts=stats.restarts,
            recent_returns=list(self._returns),
            evaluation_return=self.evaluation_return,
            seconds=stats.seconds,
            counters=dict(self.metrics.totals),
        )

    @property
    def trained_steps(self) -> int:
        return self._learner.trained_steps

    @property
    def version(self) -> int:
        return self._learner.version

    @property
    def is_running(self) -> bool:
        return self._clock.is_running

    def start_run(self) -> None:
        self.solved = False
        self._clock.start()
        self._measure_rate_from(self._learner.trained_steps)

    def _measure_rate_from(self, trained_steps: int) -> None:
        self._progress.clear()
        self._progress.append((self._clock.seconds, trained_steps))

    def end_run(self) -> None:
        self._clock.stop()

    def note_crew(self, index: int, report: CrewReport) -> None:
        new_episodes = report.episodes - self._crews[index].episodes
        if new_episodes > 0:
            self._returns.extend(report.recent_returns[-new_episodes:])
        for name, count in report.events.items():
            if (new := count - self._crews[index].events.get(name, 0)) > 0:
                for value in report.recent_events[name][-new:]:
                    self.metrics.event(name, value)
        self._crews[index] = report

    def note_learners(self, reports: Sequence[LearnerReport]) -> None:
        """Each counts all that is trained on, but holds and drops steps of its own."""
        report = replace(
            reports[0],
            pending_steps=sum(own.pending_steps for own in reports),
            dropped_steps=sum(own.dropped_steps for own in reports),
            stale_steps=sum(own.stale_steps for own in reports),
            policy_lag=max(own.policy_lag for own in reports),
        )
        if report.trained_steps < self._learner.trained_steps:  # a new learner has gone back
            self._crashed = True
            self._measure_rate_from(report.trained_steps)
        elif report.trained_steps > self._learner.trained_steps and self._clock.is_running:
            now, progress = self._clock.seconds, self._progress
            progress.append((now, report.trained_steps))
            while len(progress) > 2 and progress[1][0] < now - RATE_SECONDS:
                progress.popleft()
        self._learner = report
        for index, own in zip(self._visitors, reports, strict=True):
            self.note_crew(index, own.visitors)

    @property
    def crews(self) -> Sequence[CrewReport]:
        return self._crews[: self._visitors.start]

    def write_off_crew(self, index: int) -> None:
        """Keep a dead actor process's counts, with what it last held as lost."""
        past, last = self._past, self._crews[index]
        self._crashed, self._crews[index] = True, CrewReport()
        self._past = replace(
            past,
            steps=past.steps + last.steps,
            drop_reasons=Counter(past.drop_reasons) + Counter(last.drop_reasons),
            episodes=past.episodes + last.episodes,
            restarts=past.restarts + last.rebuilds,
        )

    def write_off_learners(self) -> None:
        for index in self._visitors:
            self.write_off_crew(index)
        self._learner = replace(self._learner, pending_steps=0)

    def settle(self) -> None:
        """After a crash, count as lost what the survivors lack. Call this when nothing moves."""
        if self._crashed:
            self._crashed, stats = False, self.stats()
            missing = stats.steps - stats.trained_steps - stats.pending_steps - stats.dropped_steps
            unreported = max(self._lost - missing, 0)  # by a process that had delivered them
            self._past = replace(self._past, steps=self._past.steps + unreported)
            self._lost = missing + unreported

    def note_restart(self) -> None:
        self._past = replace(self._past, restarts=self._past.restarts + 1)

    def stats(self) -> Stats:
        self.note_crew(EPISODES, self.report_episodes())
        crews, learner = self._crews, self._learner
        drops = Counter(self._past.drop_reasons)
        for crew in crews:
            drops.update(crew.drop_reasons)
        drops["failed_update"] += learner.dropped_steps
        drops["stale"] += learner.stale_steps
        acting = [crew for crew in crews if crew.steps and crew.inference_seconds] or crews
        since, trained_then = self._progress[0] if self._progress else (0.0, learner.trained_steps)
        seconds = self._clock.seconds
        steps = self._past.steps + sum(crew.steps for crew in crews)
        pending = sum(crew.pending_steps for crew in crews) + learner.pending_steps
        return Stats(
            steps=steps,
            trained_steps=learner.trained_steps,
            pending_steps=pending,
            dropped_steps=sum(drops.values()),
            lost_steps=self._lost,
            updates=learner.updates,
            episodes=self._past.episodes + sum(crew.episodes for crew in crews),
            mean_return=statistics.fmean(self._returns) if self._returns else None,
            evaluation_return=self.evaluation_return,
            steps_per_second=(learner.trained_steps - trained_then) / max(seconds - since, 1e-9),
            actors=sum(crew.actors for crew in crews),
            restarts=self._past.restarts + sum(crew.rebuilds for crew in crews),
            policy_version=learner.version,
            policy_lag=learner.policy_lag,
            solved=self.solved,
            seconds=seconds,
            inference_seconds=statistics.fmean(crew.inference_seconds for crew in acting),
            blocked_seconds=statistics.fmean(crew.blocked_seconds for crew in acting),
            update_seconds=learner.update_seconds,
            drop_reasons={reason: count for reason, count in drops.items() if count},
            metrics=dict(learner.metrics),
            user_metrics=self.metrics.summary(),
        )

    def actor_stats(self) -> list[ActorStats]:
        everyone = []
        for process, crew in enumerate(self._crews):
            faults = dict(crew.faults)
            for record in np.frombuffer(crew.actor_records, ACTOR_RECORD).tolist():
                identity, slot, envs, steps, episodes, restarts, aside, total, seconds = record
                own = ActorStats(
                    id=identity,
                    process=process,
                    envs=envs,
                    steps=steps,
                    episodes=episodes,
                    mean_return=total / episodes if episodes else None,
                    seconds=seconds,
                    steps_per_second=steps / seconds if seconds else 0.0,
                    restarts=restarts,
                    set_aside=bool(aside),
                    error=faults.get(slot),
                )
                everyone.append(own)
        return everyone
