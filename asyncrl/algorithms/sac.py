"""Soft actor-critic, with twin critics and a learned temperature (Haarnoja et al. 2018)."""

from __future__ import annotations

from collections.abc import Mapping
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
        """The actor and the critics each learn from the other as it was, so both can at once."""
        import torch

        optimizer, target = network.optimizer, network.target
        features = network.features(batch.observation)
        fixed_features = features.detach()  # an encoder learns from the critics alone
        temperature = network.log_temperature.detach().exp()

        @torch.no_grad()
        def choose_next() -> tuple[Tensor, Tensor]:
            return network.sample(network.features(batch.next_observation))

        def judge_actor() -> Tensor:
            action, log_prob = choice()
            values = network.values(fixed_features, action, frozen=True).min(0).values
            loss = (temperature * log_prob - values).mean()
            optimizer.differentiate(loss, network.ACTOR)
            return loss

        next_choice = network.start(choose_next)
        choice = network.start(lambda: network.sample(fixed_features))
        policy_loss = network.start(judge_actor)

        values = network.values(features, batch.action)
        with torch.no_grad():
            action, log_prob = next_choice()
            next_values = target.values(target.features(batch.next_observation), action)
            soft_values = next_values.amin(0).addcmul_(temperature, log_prob, value=-1)
            targets = batch.reward.addcmul(batch.discount, soft_values)
        value_loss = batch.squared_error(values, targets)
        optimizer.differentiate(value_loss, network.CRITICS)
        network.update_target(self.tau)

        entropy = -choice()[1].detach().mean()
        wanted = -action.shape[1] if self.target_entropy is None else self.target_entropy
        optimizer.differentiate(network.log_temperature * (entropy - wanted), network.TEMPERATURE)

        rates = (self.learning_rate, self.critic_learning_rate, self.critic_learning_rate)
        losses = {"value_loss": value_loss, "policy_loss": policy_loss()}
        optimizer.descend([Schedule.value(rate, batch.trained_steps) for rate in rates])
        return losses | {"value": values, "entropy": entropy, "temperature": temperature}
