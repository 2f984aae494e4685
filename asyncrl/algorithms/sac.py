"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al. 2018)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.envs.actions import Actions
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_number
from asyncrl.models.batch import ReplayBatch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from asyncrl.models.action_values import SoftActorCritic


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """SAC's hyperparameters. docs/algorithms.md describes each."""

    head = "squashed"

    learning_rate: float | Schedule = 3e-4
    critic_learning_rate: float | Schedule = 1e-3
    tau: float = 0.005
    initial_temperature: float = 1.0
    target_entropy: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("learning_rate", "critic_learning_rate"):
            require_rate(name, getattr(self, name))
        require_number("tau", self.tau, 0, 1, above=0)
        require_number("initial_temperature", self.initial_temperature, above=0)
        if self.target_entropy is not None:
            require_number("target_entropy", self.target_entropy)

    def require_for(self, spaces: Spaces, model: Model, resumed: Mapping[str, Any]) -> None:
        super().require_for(spaces, model, resumed)
        actions = Actions(spaces.action_space)
        if not actions.are_bounded_reals:
            others = "DQN or PPO" if actions.is_one_choice else "PPO"
            raise SettingsError(
                "SAC chooses within Boxes that have finite bounds, but the action space is "
                f"{actions.space!s:.200}; use {others}"
            )

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> SoftActorCritic:
        from asyncrl.models.action_values import SoftActorCritic

        return SoftActorCritic(spaces, model, device, self.initial_temperature)

    def update(self, network: SoftActorCritic, batch: ReplayBatch) -> dict[str, Tensor]:
        each = (self.learning_rate, self.critic_learning_rate, self.critic_learning_rate)
        rates = [Schedule.value(rate, batch.trained_steps) for rate in each]
        return network.graphs.run(self._descend, network, batch, rates)

    def _descend(
        self, network: SoftActorCritic, batch: ReplayBatch, rates: Sequence[float]
    ) -> dict[str, Tensor]:
        """The actor and the critics each learn from the other as it was, so both can at once."""
        import torch

        @torch.no_grad()
        def choose_next() -> tuple[Tensor, Tensor]:
            return network.sample(network.features(batch.next_observation))

        features = network.features(batch.observation)
        next_choice = network.start(choose_next)
        actor_metrics = network.start(lambda: self._judge_actor(network, features.detach()))

        values = network.values(features, batch.action)
        with torch.no_grad():
            temperature, target = network.log_temperature.exp(), network.target
            action, log_prob = next_choice()
            next_values = target.values(target.features(batch.next_observation), action)
            soft_values = next_values.amin(0).addcmul_(temperature, log_prob, value=-1)
            targets = batch.reward.addcmul(batch.discount, soft_values)
        loss = batch.squared_error(values, targets)
        network.optimizer.differentiate(loss, network.CRITICS)
        network.update_target(self.tau)
        metrics = {"value_loss": loss.detach(), "temperature": temperature, **actor_metrics()}

        network.optimizer.descend(rates)
        return metrics

    def _judge_actor(self, network: SoftActorCritic, features: Tensor) -> dict[str, Tensor]:
        """Find the gradients of the actor and the temperature."""
        action, log_prob = network.sample(features)
        values = network.lower_values(features, action)
        loss = (network.log_temperature.detach().exp() * log_prob - values).mean()
        network.optimizer.differentiate(loss, network.ACTOR)

        entropy = -log_prob.detach().mean()
        wanted = -action.shape[1] if self.target_entropy is None else self.target_entropy
        surplus = network.log_temperature * (entropy - wanted)
        network.optimizer.differentiate(surplus, network.TEMPERATURE)
        return {"policy_loss": loss.detach(), "value": values.detach(), "entropy": entropy}
