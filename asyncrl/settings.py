"""A trainer's settings: what the user gave, checked, and the rest derived."""

import math
import os
import re
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from asyncrl.algorithms.base import Algorithm
from asyncrl.envs.source import EnvSource
from asyncrl.errors import SettingsError, require_int, require_number
from asyncrl.models.config import Model

DEFAULT_ENVS = 64
MAX_DEFAULT_PROCESSES = 8
MAX_ACTORS = 1_000_000

Transport = Literal["ipc", "tcp"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How long a trainer waits, in seconds."""

    grace: float = 2.0  # for a step in flight, when its actor leaves or a run ends
    unresponsive: float = 60.0  # for one env call in an actor process, and for a cancelled run

    def __post_init__(self) -> None:
        require_number("grace", self.grace, 0)
        require_number("unresponsive", self.unresponsive, above=0)


@dataclass(frozen=True)
class Settings:
    """The settings in force. Rollout length and batch size follow the number of actors."""

    env: str
    reward_threshold: float | None  # as registered with Gymnasium
    algorithm: Algorithm
    model: Model
    actors: int
    envs_per_actor: int
    processes: int
    device: str
    seed: int
    run_dir: Path | None
    transport: Transport
    limits: Limits
    rollout_length: int = 0
    batch_size: int = 0

    def with_actors(self, actors: int) -> "Settings":
        plan = self.algorithm.plan(max(actors * self.envs_per_actor, 1))
        return replace(
            self, actors=actors, rollout_length=plan.rollout_length, batch_size=plan.batch_size
        )


@dataclass(frozen=True)
class Wishes:
    """The settings as given, before the env has been seen. None leaves one to be derived."""

    algorithm: Algorithm
    model: Model
    actors: int | None
    envs_per_actor: int | None
    processes: int | None
    device: str
    seed: int | None
    run_dir: Path | None
    transport: Transport
    limits: Limits

    def __post_init__(self) -> None:
        if isinstance(self.algorithm, type) or not isinstance(self.algorithm, Algorithm):
            raise SettingsError(f"algorithm must be like asyncrl.PPO(), not {self.algorithm!r}")
        for name, kind in (("model", Model), ("limits", Limits)):
            if not isinstance(value := getattr(self, name), kind):
                raise SettingsError(f"{name} must be an asyncrl.{kind.__name__}, not {value!r}")
        for name, minimum in (("envs_per_actor", 1), ("processes", 0), ("seed", 0)):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), minimum)
        if self.actors is not None:
            require_actors(self.actors)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SettingsError(
                f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {self.device!r}"
            )
        if self.transport not in ("ipc", "tcp"):
            raise SettingsError(f"transport must be 'ipc' or 'tcp', not {self.transport!r}")

    def settle(self, source: EnvSource) -> Settings:
        processes = self._processes(source)
        loops = max(processes, 1)
        if source.vector_size or source.is_async:
            width = source.vector_size or 1
            if self.envs_per_actor not in (None, width):
                kind = "a vector env" if source.vector_size else "async"
                raise SettingsError(
                    f"env {source.name} is {kind}, so envs_per_actor is {width}, "
                    f"not {self.envs_per_actor}; raise actors to run more"
                )
            actors = loops if source.vector_size else DEFAULT_ENVS
        elif self.actors is None and self.envs_per_actor is None:
            actors = loops * math.ceil(8 / loops)
            width = math.ceil(DEFAULT_ENVS / actors)
        else:
            actors, width = loops, self.envs_per_actor or 1
        settings = Settings(
            env=source.name,
            reward_threshold=source.reward_threshold,
            algorithm=self.algorithm,
            model=self.model,
            actors=0,
            envs_per_actor=int(width),
            processes=int(processes),
            device=self.device,
            seed=secrets.randbits(31) if self.seed is None else int(self.seed),
            run_dir=self.run_dir,
            transport=self.transport,
            limits=self.limits,
        )
        return settings.with_actors(actors if self.actors is None else int(self.actors))

    def _processes(self, source: EnvSource) -> int:
        if self.processes is not None:
            return self.processes
        if source.is_async:
            return 0
        most = min(cores(), MAX_DEFAULT_PROCESSES)  # the learner's core too, at a lower priority
        return min(most, self.actors or 1) if source.vector_size else most


def require_actors(actors: int) -> None:
    require_int("actors", actors, 0)
    if actors > MAX_ACTORS:
        raise SettingsError(f"actors can be at most {MAX_ACTORS:,}, not {actors:,}")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
