"""What an algorithm learns from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """n steps on the learner's device, in s segments of consecutive steps laid end to end."""

    UNGRAPHED: ClassVar = ("last", "next_observation", "longest", "trained_steps")

    observation: Tensor  # [n, ...], with its mask and recurrent state; for the network to read
    action: Tensor  # [n, ...], as sampled
    log_prob: Tensor  # [n], under the policy that acted
    reward: Tensor  # [n]
    terminated: Tensor  # [n]
    first: Tensor  # [n], true where a step doesn't follow from the row before
    last: Tensor  # [s], the row of each segment's last step
    next_observation: Tensor  # [s, ...], which follows that step
    longest: int  # the greatest segment length
    trained_steps: int  # in the batches before this one, over the run's life
    joined: int  # n, and the steps that any other learners have of this batch
    sampled: Tensor | None = None  # [n], false for a greedy or overridden action; None if none is

    def __len__(self) -> int:
        return len(self.reward)

    def ratios(self, log_prob: Tensor) -> Tensor:
        """Each action's probability now over its probability when chosen; 1 if it wasn't sampled.

        So the critic, and the steps before, take such an action as part of the env.
        """
        ratios = (log_prob - self.log_prob).exp()
        return ratios if self.sampled is None else ratios.where(self.sampled, 1)


@dataclass(frozen=True)
class ReplayBatch:
    """n transitions from the replay buffer, on the learner's device."""

    UNGRAPHED: ClassVar = ("trained_steps", "updates")

    observation: dict[str, Tensor]  # normalised, for the network to read
    action: Tensor  # [n, ...], as sampled
    reward: Tensor  # [n], discounted and summed over each transition's steps
    discount: Tensor  # [n], of the next observation's value; 0 after a termination
    next_observation: dict[str, Tensor]
    trained_steps: int  # taken into the buffer, over the run's life
    updates: int  # before this one
    next_mask: Tensor | None = None  # [n, logits], of the actions that are allowed then
    weight: Tensor | None = None  # [n], which undoes the bias of prioritised sampling
    error: Tensor | None = None  # [n], from which the priorities are renewed

    def squared_error(self, values: Tensor, targets: Tensor) -> Tensor:
        """The loss of one or more estimates per row, [k, n]. Their errors become the priorities."""
        errors = values - targets
        if self.weight is None or self.error is None:
            return (errors * errors).mean()
        self.error.copy_(errors.detach().abs().view(-1, len(self.error)).mean(0))
        return (self.weight * errors * errors).mean()
