"""A trainer's keywords that come in groups."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from asyncrl.errors import SettingsError, require_int, require_number, require_one_of
from asyncrl.reporting.stats import Stats


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How long a trainer waits, and how much of the machine it takes."""

    grace: float = 2.0  # seconds for a step in flight, when its actor leaves or a run ends
    unresponsive: float = 60.0  # seconds for an env call in an actor process, or a cancelled run
    cpus: int | Sequence[int] | None = None  # how many its processes may use, or which
    serial_builds: bool = False  # whether envs are built one at a time, across all processes
    open_episodes: int = 100_000  # of the application's, that are active or wait for rewards
    held_steps: int | None = None  # of theirs, that wait for rewards or for the learner
    batch_wait: float = 5.0  # seconds for them to fill a segment, and then a batch

    def __post_init__(self) -> None:
        require_number("grace", self.grace, 0)
        require_number("unresponsive", self.unresponsive, above=0)
        require_one_of("serial_builds", self.serial_builds, (True, False))
        require_int("open_episodes", self.open_episodes)
        if self.held_steps is not None:
            require_int("held_steps", self.held_steps)
        require_number("batch_wait", self.batch_wait, above=0)
        if isinstance(self.cpus, list | tuple | range):
            for cpu in self.cpus:
                require_int("each of cpus", cpu, 0)
            object.__setattr__(self, "cpus", tuple(sorted({int(cpu) for cpu in self.cpus})))
            if not self.cpus or not set(self.cpus) <= _own_cpus():
                raise SettingsError(f"cpus must be among {sorted(_own_cpus())}, not {self.cpus}")
        elif self.cpus is not None:
            require_int("cpus", self.cpus)

    @property
    def pinned_cpus(self) -> Sequence[int] | None:
        return self.cpus if isinstance(self.cpus, Sequence) else None

    @property
    def cores(self) -> int:
        """How many processes and threads to plan for."""
        available = len(_own_cpus()) or os.cpu_count() or 1
        if isinstance(self.cpus, Sequence):
            return len(self.cpus)
        return min(int(self.cpus or available), available)


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """What a trainer does about faults. docs/faults.md describes each field."""

    retries: int = 4  # in a row, of an env or a process; with 0, any fault ends the run
    min_healthy: float = 0.5  # the share of actors that must not be set aside
    step_deadline: float = 300.0  # seconds for a step of an async env
    frozen_after: float = 30.0  # seconds for which a process may show no sign of life
    snapshot_interval: float = 5.0  # seconds between the states that a new learner can start from

    def __post_init__(self) -> None:
        require_int("retries", self.retries, 0)
        require_number("min_healthy", self.min_healthy, 0, 1)
        for name in ("step_deadline", "frozen_after", "snapshot_interval"):
            require_number(name, getattr(self, name), above=0)

    @staticmethod
    def backoff(earlier_failures: int) -> float:
        """Seconds before the next try."""
        return min(0.25 * (1 << min(earlier_failures, 10)), 30)


@dataclass(frozen=True, kw_only=True)
class Logging:
    """What a trainer does periodically during a run. docs/runs.md describes each field."""

    interval: float = 1.0  # seconds between rows of metrics, and between callbacks
    checkpoint_interval: float = 60.0
    evaluate_every: int = 0  # trained steps; 0 is never
    evaluation_episodes: int = 10
    info_keys: Sequence[str] = ()
    tensorboard: bool = False
    wandb: bool = False
    callbacks: Sequence[Callable[[Stats], object]] = ()

    def __post_init__(self) -> None:
        for name in ("interval", "checkpoint_interval"):
            require_number(name, getattr(self, name), above=0)
        require_int("evaluate_every", self.evaluate_every, 0)
        require_int("evaluation_episodes", self.evaluation_episodes)
        for name in ("tensorboard", "wandb"):
            require_one_of(name, getattr(self, name), (True, False))
        for name, what, fits in (
            ("info_keys", "keys", lambda key: isinstance(key, str) and key),
            ("callbacks", "functions", callable),
        ):
            items = getattr(self, name)
            if not isinstance(items, list | tuple) or not all(map(fits, items)):
                raise SettingsError(f"{name} must be a list of {what}, not {items!r:.80}")
            object.__setattr__(self, name, tuple(items))


@dataclass(frozen=True)
class Rank:
    """One of `world_size` trainers whose learners train one policy. See docs/learners.md."""

    rank: int
    world_size: int
    address: str = ""  # HOST:PORT on the machine of rank 0; by default, as torchrun sets it

    def __post_init__(self) -> None:
        require_int("world_size", self.world_size)
        require_int("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise SettingsError(
                f"rank must be below world_size ({self.world_size}), not {self.rank}"
            )
        host, port = (
            os.environ.get("MASTER_ADDR", "127.0.0.1"),
            os.environ.get("MASTER_PORT", 29500),
        )
        object.__setattr__(self, "address", self.address or f"{host}:{port}")
        found = re.fullmatch(r"[\w.-]+:(\d{1,5})", str(self.address), re.ASCII)
        if found is None or not 0 < int(found[1]) < 65536:
            raise SettingsError(
                f"a rank's address is like 10.0.0.1:29500, not {self.address!r:.80}"
            )

    @classmethod
    def from_torchrun(cls) -> Self | None:
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


@dataclass(frozen=True, kw_only=True)
class Ray:
    """Places a trainer's processes on a Ray cluster. docs/ray.md describes each field."""

    address: str = "auto"
    actor_options: Mapping[str, Any] = field(default_factory=dict)  # for Ray's `.options()`
    learner_options: Mapping[str, Any] = field(default_factory=dict)
    patience: float = 300.0  # seconds for the cluster to find room for a process

    def __post_init__(self) -> None:
        require_number("patience", self.patience, above=0)
        if not isinstance(self.address, str) or self.address.partition("://")[0] in (
            "ray",
            "local",
        ):
            raise SettingsError(
                f"address must be 'auto' or a cluster's HOST:PORT, not {self.address!r:.80}; "
                "a trainer runs on one of the cluster's machines"
            )
        for name in ("actor_options", "learner_options"):
            if not isinstance(options := getattr(self, name), Mapping):
                raise SettingsError(f"{name} must be like {{'num_cpus': 2}}, not {options!r:.80}")


def _own_cpus() -> set[int]:
    """Empty where the system can't tell."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
