"""What each process reports, and the statistics that the reports add up to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

RECENT_EPISODES = 100
ACTOR_RECORD = np.dtype(
    [
        (name, np.int64)
        for name in ("id", "slot", "envs", "steps", "episodes", "restarts", "set_aside")
    ]
    + [(name, np.float64) for name in ("total_return", "seconds")]
)


@dataclass(frozen=True)
class CrewReport:
    actors: int = 0
    actor_records: bytes = b""  # an ACTOR_RECORD each
    failing: int = 0  # actors whose envs have not worked since they failed
    set_aside: int = 0
    rebuilds: int = 0
    last_rebuilt_for: str = ""
    faults: Sequence[tuple[int, str]] = ()  # of some of those, by slot
    steps: int = 0
    pending_steps: int = 0
    drop_reasons: dict[str, int] = field(default_factory=dict)
    episodes: int = 0
    recent_returns: list[float] = field(default_factory=list)
    events: dict[str, int] = field(default_factory=dict)  # counts, of values from infos
    recent_events: dict[str, list[float]] = field(default_factory=dict)
    inference_seconds: float = 0.0
    blocked_seconds: float = 0.0


@dataclass(frozen=True)
class LearnerReport:
    trained_steps: int = 0
    pending_steps: int = 0
    dropped_steps: int = 0  # with an update that failed
    stale_steps: int = 0
    updates: int = 0
    version: int = 0
    policy_lag: float = 0.0
    update_seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    visitors: CrewReport = field(default_factory=CrewReport)  # all the actors from outside


@dataclass(frozen=True)
class Stats:
    """A trainer's lifetime figures. docs/embedding.md defines each."""

    steps: int
    trained_steps: int
    pending_steps: int
    dropped_steps: int
    lost_steps: int
    updates: int
    episodes: int
    mean_return: float | None
    evaluation_return: float | None
    steps_per_second: float
    actors: int
    restarts: int
    policy_version: int
    policy_lag: float
    solved: bool
    seconds: float
    inference_seconds: float
    blocked_seconds: float
    update_seconds: float
    drop_reasons: Mapping[str, int]
    metrics: Mapping[str, float]
    user_metrics: Mapping[str, float]

    def figures(self) -> dict[str, float]:
        """Every finite number here, under the name that it is logged by."""
        figures = {name: v for name, v in vars(self).items() if type(v) in (int, float)}
        for group, values in (("train", self.metrics), ("user", self.user_metrics)):
            figures |= {f"{group}/{name}": value for name, value in values.items()}
        return {name: value for name, value in figures.items() if math.isfinite(value)}


@dataclass(frozen=True)
class ActorStats:
    """One actor's figures since it started. docs/embedding.md defines each."""

    id: int
    process: int
    envs: int
    steps: int
    episodes: int
    mean_return: float | None
    seconds: float
    steps_per_second: float
    restarts: int
    set_aside: bool
    error: str | None
