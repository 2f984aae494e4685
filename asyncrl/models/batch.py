"""What an algorithm learns from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """n steps on the learner's device, in s segments of consecutive steps laid end to end."""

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

    def __len__(self) -> int:
        return len(self.reward)
