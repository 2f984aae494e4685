"""A trainer's settings, with those that were derived."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.catalog import describe_algorithm
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.models.config import Model
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision

Transport = Literal["ipc", "tcp"]
Inference = Literal["local", "central"]


@dataclass(frozen=True)
class Settings:
    """The settings in force. Rollout length and batch size follow the number of actors."""

    env: str  # its name, which says so if it comes from a factory
    reward_threshold: float | None  # as registered with Gymnasium
    algorithm: Algorithm
    model: Model
    actors: int
    envs_per_actor: int
    processes: int
    learners: int  # of its own
    rank: Rank | None  # among other trainers
    launcher: Ray | None
    device: str
    seed: int
    run_dir: Path | None
    reproducible: bool
    transport: Transport
    inference: Inference
    limits: Limits
    supervision: Supervision
    logging: Logging
    rollout_length: int = 0
    batch_size: int = 0

    def describe(self) -> dict[str, Any]:
        """As plain data, laid out like a configuration file."""
        names = ("actors", "envs_per_actor", "processes", "device", "seed", "reproducible")
        learners = {"learners": self.learners} if self.learners > 1 else {}
        return {
            **{name: getattr(self, name) for name in ("env", *names, "transport", "inference")},
            **learners,
            **({} if self.launcher is None else {"launcher": "ray"}),
            **describe_algorithm(self.algorithm),
            "model": {k: v for k, v in self.model.describe().items() if k != "head"},
            "limits": dict(vars(self.limits)),
            "supervision": dict(vars(self.supervision)),
            "logging": {k: v for k, v in vars(self.logging).items() if k != "callbacks"},
        }

    def with_actors(self, actors: int) -> "Settings":
        plan = self.algorithm.plan(max(actors * self.envs_per_actor, 1), self.model)
        sizes = self.algorithm if isinstance(self.algorithm, OffPolicy) else plan
        return replace(
            self, actors=actors, rollout_length=plan.rollout_length, batch_size=sizes.batch_size
        )
