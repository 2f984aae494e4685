"""Proximal policy optimisation (Schulman et al. 2017), made for stale data.

The policy that chose an action is a few updates old by the time the step is trained on. So the
clip is anchored to the policy at the start of the update, and an importance weight bridges from
there to the one that acted (Hilton et al. 2022, "Batch size-invariance for policy optimization").
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.base import Batch, Plan
from asyncrl.algorithms.returns import corrected_advantages
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from asyncrl.models.network import ActorCritic

MAX_IMPORTANCE_WEIGHT = 2.0
USUAL_BATCH, LARGE_BATCH = 2048, 8192


@dataclass(frozen=True, kw_only=True)
class PPO:
    """PPO's hyperparameters. Sizes left as None follow the number of live envs."""

    learning_rate: float = 1e-3
    critic_learning_rate: float | None = None  # by default, four times `learning_rate`
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.2
    epochs: int = 4
    rollout_length: int | None = None
    batch_size: int | None = None
    minibatch_size: int | None = None
    value_coefficient: float = 0.5
    entropy_coefficient: float = 0.0
    max_grad_norm: float = 0.5

    def __post_init__(self) -> None:
        for name in ("learning_rate", "clip_range", "max_grad_norm"):
            require_number(name, getattr(self, name), above=0)
        if self.critic_learning_rate is not None:
            require_number("critic_learning_rate", self.critic_learning_rate, above=0)
        for name in ("gamma", "gae_lambda"):
            require_number(name, getattr(self, name), 0, 1)
        for name in ("value_coefficient", "entropy_coefficient"):
            require_number(name, getattr(self, name), 0)
        require_int("epochs", self.epochs)
        for name, minimum in (("rollout_length", 1), ("batch_size", 2), ("minibatch_size", 1)):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), minimum)
        if self.batch_size and self.minibatch_size and self.minibatch_size > self.batch_size:
            raise SettingsError(
                f"minibatch_size ({self.minibatch_size}) can't exceed "
                f"batch_size ({self.batch_size})"
            )

    def plan(self, envs: int) -> Plan:
        """A batch has a segment from each env, or from half of them when that is still large.

        So steps are one or two updates old when they are trained on, however many envs there are.
        """
        fits = max((self.batch_size or USUAL_BATCH) // envs, 1)
        power_of_two = 1 << (fits.bit_length() - 1)  # so that scaling seldom changes it
        rollout_length = self.rollout_length or min(max(power_of_two, 8), 128)
        one_each = rollout_length * envs
        derived = max(min(one_each, LARGE_BATCH), one_each // 2, 512, self.minibatch_size or 0)
        return Plan(rollout_length, self.batch_size or derived)

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> ActorCritic:
        from asyncrl.models.network import ActorCritic

        return ActorCritic(spaces, model, device)

    def update(self, network: ActorCritic, batch: Batch) -> dict[str, Tensor]:
        import torch

        policy, critic, steps = network.policy, network.critic, len(batch.reward)
        with torch.no_grad():
            policy.observe(batch.observation)
            features = policy.features(batch.observation)
            anchor, entropy = policy.score(features, batch.action, entropy=True)
            staleness = (anchor - batch.log_prob).exp()
            advantages, targets = corrected_advantages(
                rewards=batch.reward,
                discounts=self.gamma * ~batch.terminated,
                values=critic.values(features),
                ratios=staleness,
                last=batch.last,
                last_values=critic.values(policy.features(batch.next_observation)),
                longest=batch.longest,
                gae_lambda=self.gae_lambda,
            )
            targets = critic.adapt(targets)
            advantages = network.advantage_scaler.forward(advantages)
            advantages *= staleness.clamp(max=MAX_IMPORTANCE_WEIGHT)

        minibatch_size = self.minibatch_size or min(max(steps // 4, 128), 512)
        minibatches = max(round(steps / minibatch_size), 1)
        rates = (self.learning_rate, self.critic_learning_rate or 4 * self.learning_rate)
        columns = (features, batch.action, anchor, advantages, targets)
        for _ in range(self.epochs):
            order = torch.randperm(steps, device=features.device)
            shuffled = (c.index_select(0, order).tensor_split(minibatches) for c in columns)
            for x, action, old_log_prob, advantage, target in zip(*shuffled, strict=True):
                log_prob, bonus = policy.score(x, action, entropy=self.entropy_coefficient > 0)
                ratio = (log_prob - old_log_prob).exp()
                clipped = ratio.detach().clamp(1 - self.clip_range, 1 + self.clip_range)
                gain = (ratio * advantage).clamp(max=clipped * advantage).mean()
                value_loss = torch.nn.functional.mse_loss(critic.forward(x), target)
                loss = self.value_coefficient * value_loss - gain - self.entropy_coefficient * bonus
                network.optimizer.step(loss, rates, self.max_grad_norm)

        ratio = ratio.detach()
        return {
            "policy_loss": -gain.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy,
            "approx_kl": (ratio - 1 - ratio.log()).mean(),
            "clip_fraction": (ratio != clipped).float().mean(),
        }
