"""What the algorithms that learn from a replay buffer have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from asyncrl.algorithms.base import Plan
from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.algorithms.views import Transform, require_transform
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number, require_one_of
from asyncrl.models.batch import ReplayBatch
from asyncrl.models.config import Head, Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# A round takes in new steps and makes the updates that they earn. The learner is deaf meanwhile.
ROUND_UPDATES, ROUND_STEPS = 32, 4096
LONGEST_PUSH = 32
LONGEST_WINDOW = 1000
RATIOS = (1e-6, 1000)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(ABC):
    """The settings of replay. docs/replay.md describes each."""

    head: ClassVar[Head]

    gamma: float = 0.99
    n_step: int = 1
    transform: Transform | None = None
    batch_size: int = 256
    replay_ratio: float = 1.0
    buffer_size: int | None = None
    warmup_steps: int = 1000
    samples_per_push: int | None = None
    sync_interval: int = 32
    prioritized: bool = False
    priority_exponent: float = 0.6
    importance_exponent: float | Schedule = 0.5

    def __post_init__(self) -> None:
        for name in ("n_step", "batch_size", "sync_interval"):
            require_int(name, getattr(self, name))
        require_int("warmup_steps", self.warmup_steps, 0)
        for name in ("buffer_size", "samples_per_push"):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name))
        for name in ("gamma", "priority_exponent"):
            require_number(name, getattr(self, name), 0, 1)
        require_number("n_step", self.n_step, 1, LONGEST_WINDOW)
        require_number("replay_ratio", self.replay_ratio, *RATIOS)
        require_rate("importance_exponent", self.importance_exponent, positive=False, most=1)
        require_one_of("prioritized", self.prioritized, (True, False))
        require_transform(self.transform)

    def plan(self, envs: int, model: Model) -> Plan:
        """Credit keeps the actors within two rounds, which is what holds the replay ratio."""
        between_syncs = self.sync_interval / self.replay_ratio  # in steps
        longest = max(min(ROUND_UPDATES / self.replay_ratio, ROUND_STEPS), 1)
        rounds = math.ceil(between_syncs / longest)
        steps = math.ceil(between_syncs / rounds)
        push = min(max(steps // envs, 1), LONGEST_PUSH)
        return Plan(self.samples_per_push or push, steps, publish_every=rounds)

    def require_for(self, spaces: Spaces, model: Model, resumed: Mapping[str, Any]) -> None:
        """Refuse what it can't learn, or can't go on from with the `resumed` hyperparameters."""
        name = type(self).__name__
        if model.memory:
            raise SettingsError(
                f"{name} learns from single transitions, which can't train a model's memory; "
                "use PPO or IMPALA, or stack frames (gymnasium.wrappers.FrameStackObservation)"
            )
        if model.critic in ("separate", "central"):
            raise SettingsError(f"{name} has no {model.critic} critic; PPO and IMPALA have")

    def explore(self, network: Any, trained_steps: int) -> None:  # noqa: B027
        """Set what, besides its weights, steers the policy that the actors get next."""

    @abstractmethod
    def build(self, spaces: Spaces, model: Model, device: torch.device) -> torch.nn.Module:
        """All that is learned. The submodule `policy` is sent to the actors."""

    @abstractmethod
    def update(self, network: Any, batch: ReplayBatch) -> Mapping[str, Tensor | float]:
        """Make one gradient step. Returns metrics."""
