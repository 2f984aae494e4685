"""Returns and advantages, of tensors that are laid out like `Batch`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncrl.models.batch import Batch

if TYPE_CHECKING:
    from torch import Tensor

    from asyncrl.models.actor_critic import ActorCritic

STANDARD_ERRORS = 3  # within which a batch's mean error may be luck


def estimate_advantages(
    network: ActorCritic,
    batch: Batch,
    value: Tensor,  # [n], normalised, as the critic gives it
    ratios: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Scaled advantages, and returns in the reward's units. It first levels the critic's values."""
    values, ratios = network.critic.denormalize(value.detach()), ratios.detach()
    last_values = network.last_values(batch)
    shift = common_error(batch, values, last_values, ratios, gamma)
    network.critic.shift(shift)
    advantages, returns = vtrace(
        batch, values + shift, last_values + shift, ratios, gamma, gae_lambda
    )
    return network.advantage_scaler.forward(advantages, batch.sampled), returns


def discounted_sums(terms: Tensor, factors: Tensor, longest: int) -> Tensor:
    """Solve x[t] = terms[t] + factors[t] * x[t + 1], in log2(longest) passes.

    `factors` must be zero at the last row, and at least once in any `longest` rows in a row.
    """
    sums, factors = terms.clone(), factors.clone()
    reach = 1
    while reach < longest:
        sums[:-reach] += factors[:-reach] * sums[reach:]
        factors[:-reach] = factors[:-reach] * factors[reach:]
        reach *= 2
    return sums


def group_advantages(rewards: Tensor, last: Tensor) -> Tensor:
    """Each reward less its group's mean, over the group's standard deviation; 0 if all are equal.

    `last` has the row at which each group ends.
    """
    import torch

    groups = torch.bucketize(torch.arange(len(rewards), device=last.device), last)

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(len(last)).index_add_(0, groups, values)[groups]

    rewards = rewards - rewards[last][groups]  # so that equal ones have no rounding error to scale
    sizes = summed(torch.ones_like(rewards))
    centred = rewards - summed(rewards) / sizes
    spread = (summed(centred.square()) / (sizes - 1).clamp(min=1)).sqrt()
    return centred / spread.where(spread > 0, 1)


def vtrace(
    batch: Batch,
    values: Tensor,  # [n], in the reward's units
    last_values: Tensor,  # [s], of the observation after each segment
    ratios: Tensor,  # [n], probability of the action now over its probability when chosen
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets for stale data. With all ratios at 1, this is GAE.

    The targets are V-trace's (Espeholt et al. 2018, "IMPALA"), with both clips at 1. An advantage
    is conditional on its own action, so only the later steps' ratios enter it.
    """
    errors, discounts = _errors(batch, values, last_values, gamma)
    clipped = ratios.clamp(max=1)
    factors = discounts * gae_lambda * clipped.roll(-1)
    factors[batch.last] = 0
    advantages = discounted_sums(errors, factors, batch.longest)
    return advantages, values + clipped * advantages


def common_error(
    batch: Batch, values: Tensor, last_values: Tensor, ratios: Tensor, gamma: float
) -> Tensor:
    """What to add to all values so that their one-step errors cancel, to within chance.

    Gradient steps would move the visited states first, and until the rest followed, those would
    look better or worse than they are (Naik et al. 2024, "Reward centering"). It is 0 where all
    steps before an episode's last earn the same: only such optimism can then lead to a goal.
    """
    import torch

    from asyncrl.models.joint import moments_of, total

    errors, discounts = _errors(batch, values, last_values, gamma)
    weights = ratios.clamp(max=1)
    errors, leaks = weights * errors, weights * (1 - discounts)  # adding 1 takes `leaks` from them
    error, squares, leak = total(torch.stack([errors, errors.square(), leaks]).sum(1))
    chance = STANDARD_ERRORS * squares.sqrt()
    # With a leak below 1, the batch is shorter than the horizon, and is trusted only that far.
    shift = (error - error.clamp(-chance, chance)) / leak.clamp(min=1)

    goes_on = (~batch.terminated).index_fill_(0, batch.last, False)
    _, mean, variance = moments_of(batch.reward.to(torch.float64, copy=True), goes_on)
    return torch.where((variance > (1e-6 * mean) ** 2) & (leak > 0), shift, 0)


def _errors(
    batch: Batch, values: Tensor, last_values: Tensor, gamma: float
) -> tuple[Tensor, Tensor]:
    """Each step's temporal-difference error, and the discount of what follows it."""
    discounts, next_values = gamma * ~batch.terminated, values.roll(-1)
    next_values[batch.last] = last_values
    return batch.reward + discounts * next_values - values, discounts
