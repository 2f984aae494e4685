"""IMPALA (Espeholt et al. 2018): one gradient step per batch, corrected by V-trace."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.base import Plan, PolicyGradient
from asyncrl.algorithms.returns import estimate_advantages
from asyncrl.algorithms.schedule import Schedule
from asyncrl.models.batch import Batch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    from torch import Tensor

    from asyncrl.models.actor_critic import ActorCritic

SMALL_BATCH, LARGE_BATCH = 256, 1024


@dataclass(frozen=True, kw_only=True)
class IMPALA(PolicyGradient):
    """IMPALA's hyperparameters. docs/algorithms.md describes each."""

    def plan(self, envs: int, model: Model) -> Plan:
        """Batches are small, because each gives one step only."""
        rollout_length = self._rollout_length(envs, model, LARGE_BATCH)
        derived = min(max(rollout_length * envs // 8, SMALL_BATCH), LARGE_BATCH)
        return Plan(rollout_length, self.batch_size or derived)

    def update(self, network: ActorCritic, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import mse_loss

        network.observe(batch)
        log_prob, entropy, value = network.score(batch)
        staleness = batch.ratios(log_prob.detach())
        advantages, returns = estimate_advantages(
            network, batch, value, staleness, self.gamma, self.gae_lambda
        )
        advantages *= staleness.clamp(max=1)

        policy_loss = -(advantages * log_prob).mean()
        value_loss = mse_loss(value, network.critic.normalize(returns))
        bonus = Schedule.value(self.entropy_coefficient, batch.trained_steps)
        loss = policy_loss + self.value_coefficient * value_loss - bonus * entropy
        network.step(loss, *self._rates(batch), self.max_grad_norm)
        network.critic.adapt(returns)  # after the step, which needs the weights as they were scored
        return {
            "policy_loss": policy_loss.detach(),
            "value_loss": value_loss.detach(),
            "entropy": entropy.detach(),
            "staleness": staleness.log().abs().mean(),
        }
