"""Deep Q-learning (Mnih et al. 2015).

With double estimation (van Hasselt et al. 2016), a dueling network (Wang et al. 2016) and, if asked
for, a different epsilon in each env (Horgan et al. 2018).
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.envs.actions import Actions
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number, require_one_of
from asyncrl.models.batch import ReplayBatch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from asyncrl.models.action_values import QNetwork

# A high rate finds a good policy soon, and a low one keeps it.
USUAL_RATE, LARGE_NETWORK_RATE = Schedule({0: 1e-3, 200_000: 1e-4, 400_000: 2e-5}), 1e-4
USUAL_EPSILON = Schedule({0: 1.0, 50_000: 0.01})


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """DQN's hyperparameters. docs/algorithms.md describes each."""

    head = "values"

    learning_rate: float | Schedule | None = None
    n_step: int = 3
    batch_size: int = 64
    replay_ratio: float = 0.125
    epsilon: float | Schedule = USUAL_EPSILON
    epsilon_spread: float = 0.0
    target_interval: int = 250
    double: bool = True
    dueling: bool = True
    max_grad_norm: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is not None:
            require_rate("learning_rate", self.learning_rate)
        require_rate("epsilon", self.epsilon, positive=False, most=1)
        require_number("epsilon_spread", self.epsilon_spread, 0)
        require_int("target_interval", self.target_interval)
        require_number("max_grad_norm", self.max_grad_norm, above=0)
        for name in ("double", "dueling"):
            require_one_of(name, getattr(self, name), (True, False))

    def require_for(self, spaces: Spaces, model: Model, resumed: Mapping[str, Any]) -> None:
        super().require_for(spaces, model, resumed)
        actions = Actions(spaces.action_space)
        if not actions.is_one_choice:
            others = "SAC or PPO" if actions.are_bounded_reals else "PPO"
            raise SettingsError(
                f"DQN makes one Discrete choice, but the action space is {actions.space!s:.200}; "
                f"use {others}"
            )
        if resumed.get("dueling", self.dueling) != self.dueling:
            raise SettingsError(f"the checkpoint's network has dueling={not self.dueling}; keep it")

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> QNetwork:
        from asyncrl.models.action_values import QNetwork

        return QNetwork(spaces, model, device, self.dueling)

    def explore(self, network: QNetwork, trained_steps: int) -> None:
        is_warm = trained_steps >= self.warmup_steps
        network.policy.epsilon.fill_(Schedule.value(self.epsilon, trained_steps) if is_warm else 1)
        network.policy.epsilon_spread.fill_(self.epsilon_spread)

    def update(self, network: QNetwork, batch: ReplayBatch) -> dict[str, Tensor]:
        if batch.updates % self.target_interval == 0:
            network.update_target(1)
        rate = self.learning_rate or (LARGE_NETWORK_RATE if network.policy.is_large else USUAL_RATE)
        return network.graphs.run(
            self._descend, network, batch, Schedule.value(rate, batch.trained_steps)
        )

    def _descend(self, network: QNetwork, batch: ReplayBatch, rate: float) -> dict[str, Tensor]:
        import torch

        with torch.no_grad():
            next_values = network.target.values(batch.next_observation)  # [actions, rows]
            judged = network.preferences(batch.next_observation) if self.double else next_values
            if batch.next_mask is not None:
                judged = judged.where(batch.next_mask.t(), -torch.inf)
            best = judged.max(0, keepdim=True).indices
            targets = batch.reward.addcmul(batch.discount, next_values.gather(0, best))

        values = network.values(batch.observation).gather(0, batch.action[None])
        loss = batch.squared_error(values, targets)
        network.optimizer.step(loss, [rate], self.max_grad_norm)
        return {"value_loss": loss.detach(), "value": targets, "epsilon": network.policy.epsilon}
