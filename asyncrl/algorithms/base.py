"""The contract between an algorithm and the runtime.

An algorithm is also built in the application's process, which never imports torch. So its file
imports torch inside the methods that run in the learner.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Plan:
    """How to cut the stream of steps."""

    rollout_length: int  # steps per segment, at most
    batch_size: int  # steps per update, exactly


@dataclass(frozen=True)
class Batch:
    """`wire.segments.Segments` on the learner's device: n steps in s segments, end to end."""

    observation: Tensor  # [n, ...]
    action: Tensor  # [n, ...]
    log_prob: Tensor  # [n], under the policy that acted
    reward: Tensor  # [n]
    terminated: Tensor  # [n]
    last: Tensor  # [s], the row of each segment's last step
    next_observation: Tensor  # [s, ...], which follows that step
    longest: int  # the greatest segment length


@runtime_checkable
class Algorithm(Protocol):
    def plan(self, envs: int) -> Plan:
        """The plan for this many live envs."""

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> torch.nn.Module:
        """All that is learned. The submodule `policy` is sent to the actors."""

    def update(self, network: Any, batch: Batch) -> Mapping[str, Tensor]:
        """Learn from a batch, changing what `build` returned in place. Returns metrics."""
