"""Proximal policy optimisation (Schulman et al. 2017), made for stale data.

The policy that chose an action is a few updates old by the time the step is trained on. So the
clip is anchored to the policy at the start of the update, and an importance weight bridges from
there to the one that acted (Hilton et al. 2022, "Batch size-invariance for policy optimization").
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.base import Plan, PolicyGradient
from asyncrl.algorithms.returns import estimate_advantages
from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.errors import SettingsError, require_int
from asyncrl.models.batch import Batch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    from torch import Tensor

    from asyncrl.models.actor_critic import ActorCritic

MAX_IMPORTANCE_WEIGHT = 2.0
USUAL_BATCH, LARGE_BATCH = 2048, 8192
# Of a small network's usual rate. A high one finds a good policy soon, and a low one refines it.
SHARE_OF_RATE = Schedule({200_000: 1, 1_000_000: 0.2})


@dataclass(frozen=True, kw_only=True)
class PPO(PolicyGradient):
    """PPO's hyperparameters. docs/algorithms.md describes each."""

    clip_range: float | Schedule = 0.2
    epochs: int = 4
    minibatch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_rate("clip_range", self.clip_range)
        require_int("epochs", self.epochs)
        if self.minibatch_size is not None:
            require_int("minibatch_size", self.minibatch_size)
        if self.batch_size and self.minibatch_size and self.minibatch_size > self.batch_size:
            raise SettingsError(
                f"minibatch_size ({self.minibatch_size}) can't exceed "
                f"batch_size ({self.batch_size})"
            )

    def plan(self, envs: int, model: Model) -> Plan:
        """A batch has a segment from each env, or from half of them when that is still large.

        So steps are one or two updates old when they are trained on, however many envs there are.
        """
        rollout_length = self._rollout_length(envs, model, self.batch_size or USUAL_BATCH)
        one_each = rollout_length * envs
        derived = max(min(one_each, LARGE_BATCH), one_each // 2, 512, self.minibatch_size or 0)
        return Plan(rollout_length, self.batch_size or derived)

    def update(self, network: ActorCritic, batch: Batch) -> dict[str, Tensor]:
        clip_range = Schedule.value(self.clip_range, batch.trained_steps)
        bonus = Schedule.value(self.entropy_coefficient, batch.trained_steps)

        network.observe(batch)
        anchor = network.assess(batch)
        staleness = batch.ratios(anchor.log_prob)
        advantages, returns = estimate_advantages(
            network, batch, anchor.value, staleness, self.gamma, self.gae_lambda
        )
        network.critic.adapt(returns)
        targets = network.critic.normalize(returns)
        advantages *= staleness.clamp(max=MAX_IMPORTANCE_WEIGHT)

        minibatch_size = self.minibatch_size or min(max(batch.joined // 4, 128), 512)
        aims, weights = (anchor.log_prob, advantages, targets), (clip_range, bonus or None)
        rate, critic_rate = self._rates(batch)
        if rate is None and not network.policy.is_large:  # a larger batch counts as a usual one
            progress = batch.trained_steps * USUAL_BATCH // max(batch.joined, USUAL_BATCH)
            rate = network.usual_rate * Schedule.value(SHARE_OF_RATE, progress)
        constants = network, batch, aims, weights, (rate, critic_rate)
        for _ in range(self.epochs):
            for rows in network.minibatches(batch, minibatch_size):
                last = network.graphs.run(self._descend, *constants, rows)

        ratio, clipped, gain, limit, value_loss = last
        return {
            "policy_loss": -gain.minimum(limit).mean(),
            "value_loss": value_loss,
            "entropy": anchor.entropy,
            "approx_kl": (ratio - 1 - ratio.log()).mean(),
            "clip_fraction": (ratio != clipped).float().mean(),
            "staleness": staleness.log().abs().mean(),
        }

    def _descend(
        self,
        network: ActorCritic,
        batch: Batch,
        aims: tuple[Tensor, Tensor, Tensor],
        weights: tuple[float, float | None],
        rates: tuple[float | None, float | None],
        rows: Tensor,
    ) -> tuple[Tensor, ...]:
        """One minibatch's step."""
        from torch.nn.functional import mse_loss

        (anchor, advantage, target), (clip_range, bonus) = (aim.take(rows) for aim in aims), weights
        log_prob, entropy, value = network.score(batch, rows, entropy=bonus is not None)
        ratio = (log_prob.detach() - anchor).exp_()
        if batch.sampled is not None:  # an override may lie so far out that it overflows
            ratio = ratio.where(batch.sampled.take(rows), 1)
        clipped = ratio.clamp(1 - clip_range, 1 + clip_range)
        gain, limit = ratio * advantage, clipped * advantage
        # The objective is min(gain, limit), and this is its slope in log_prob. Autograd would take
        # as long to find that as to go back through a small network.
        slope = gain.masked_fill(gain > limit, 0)
        value_loss = mse_loss(value, target)
        loss = log_prob.dot(slope / -len(rows)).add(value_loss, alpha=self.value_coefficient)
        network.step(loss if bonus is None else loss - bonus * entropy, *rates, self.max_grad_norm)
        return ratio, clipped, gain, limit, value_loss.detach()
