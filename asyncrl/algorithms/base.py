"""The contract between an algorithm and the runtime.

An algorithm is also built in the application's process, which has no need of torch. So its file
imports torch inside the methods that run in the learner.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.algorithms.views import SlidingWindows, Transform, require_transform
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number
from asyncrl.models.batch import Batch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from asyncrl.models.actor_critic import ActorCritic


@dataclass(frozen=True)
class Plan:
    """How to cut the stream of steps."""

    rollout_length: int  # steps per segment, at most
    batch_size: int  # new steps that the learner takes at a time
    publish_every: int = 1  # batches between the versions that actors get
    view: SlidingWindows | None = None  # how segments are cut again for `update`; it never changes
    max_lag: int | None = None  # versions, beyond which a segment is dropped and not trained on

    def __post_init__(self) -> None:
        for name in ("rollout_length", "batch_size", "publish_every"):
            require_int(name, getattr(self, name))
        if self.max_lag is not None:
            require_int("max_lag", self.max_lag)
        if not isinstance(self.view, SlidingWindows | None):
            raise SettingsError(
                f"view must be like asyncrl.WholeEpisodes() or SlidingWindows(32, 8), "
                f"not {self.view!r:.80}"
            )


@runtime_checkable
class Algorithm(Protocol):
    def plan(self, envs: int, model: Model) -> Plan:
        """The plan for this many live envs."""

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> torch.nn.Module:
        """All that is learned. The submodule `policy` is sent to the actors."""

    def update(self, network: Any, batch: Any) -> Mapping[str, Tensor | float]:
        """Learn from a `Batch`, changing what `build` returned in place. Returns metrics."""


@dataclass(frozen=True, kw_only=True)
class PolicyGradient:
    """What PPO and IMPALA have in common. Sizes left as None follow the number of live envs."""

    learning_rate: float | Schedule | None = None
    critic_learning_rate: float | Schedule | None = None
    gamma: float = 0.99
    gae_lambda: float = 0.95
    rollout_length: int | None = None
    batch_size: int | None = None
    value_coefficient: float = 0.5
    entropy_coefficient: float | Schedule = 0.0
    max_grad_norm: float = 0.5
    transform: Transform | None = None

    def __post_init__(self) -> None:
        require_transform(self.transform)
        for name in ("learning_rate", "critic_learning_rate"):
            if getattr(self, name) is not None:
                require_rate(name, getattr(self, name))
        require_rate("entropy_coefficient", self.entropy_coefficient, positive=False)
        for name in ("gamma", "gae_lambda"):
            require_number(name, getattr(self, name), 0, 1)
        require_number("value_coefficient", self.value_coefficient, 0)
        require_number("max_grad_norm", self.max_grad_norm, above=0)
        for name, minimum in (("rollout_length", 1), ("batch_size", 2)):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), minimum)

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> ActorCritic:
        from asyncrl.models.actor_critic import ActorCritic

        return ActorCritic(spaces, model, device)

    def _rollout_length(self, envs: int, model: Model, steps: int) -> int:
        """About `steps` over all envs. Memory learns only within a segment, so it gets more."""
        fits = max(steps // envs, 1)
        power_of_two = 1 << (fits.bit_length() - 1)  # so that scaling seldom changes it
        return self.rollout_length or min(max(power_of_two, 32 if model.memory else 8), 128)

    def _rates(self, batch: Batch) -> tuple[float | None, float | None]:
        rates = self.learning_rate, self.critic_learning_rate
        actor, critic = (Schedule.value(rate, batch.trained_steps) for rate in rates)
        return actor, critic
