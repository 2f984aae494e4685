"""Return and advantage maths, as pure functions of tensors laid out like `Batch`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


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


def corrected_advantages(
    *,
    rewards: Tensor,  # [n]
    discounts: Tensor,  # [n], gamma, or 0 at a termination
    values: Tensor,  # [n]
    ratios: Tensor,  # [n], probability of the action now over its probability when chosen
    last: Tensor,  # [s], each segment's last row
    last_values: Tensor,  # [s], of the observation after it
    longest: int,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets for stale data. With all ratios at 1, this is GAE.

    The targets are V-trace's (Espeholt et al. 2018, "IMPALA"), with both clips at 1. An advantage
    is conditional on its own action, so only the later steps' ratios enter it.
    """
    next_values = values.roll(-1)
    next_values[last] = last_values
    errors = rewards + discounts * next_values - values
    clipped = ratios.clamp(max=1)
    factors = discounts * gae_lambda * clipped.roll(-1)
    factors[last] = 0
    advantages = discounted_sums(errors, factors, longest)
    return advantages, values + clipped * advantages
