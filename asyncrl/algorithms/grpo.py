"""Group relative policy optimisation (Shao et al. 2024, "DeepSeekMath"), for language models.

A batch gives one gradient step, so there is nothing for PPO's clip to hold back. What differs from
the policy that wrote a token is made up for by a truncated importance weight.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from asyncrl.algorithms.base import Plan
from asyncrl.algorithms.returns import group_advantages
from asyncrl.algorithms.schedule import Schedule, require_rate
from asyncrl.algorithms.views import SlidingWindows
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_extra, require_int, require_number
from asyncrl.models.batch import Batch
from asyncrl.models.config import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from asyncrl.language.network import LanguageNetwork

USUAL_RATE, ADAPTER_RATE = 5e-6, 2e-4
GROUPS_PER_BATCH = 4
LARGEST_GAP = 10.0  # in nats; one token that the reference would have preferred can't swamp a batch


@dataclass(frozen=True, kw_only=True)
class GRPO:
    """GRPO's hyperparameters. docs/language.md describes each."""

    learning_rate: float | Schedule | None = None
    group_size: int = 8
    batch_size: int | None = None
    micro_batch_size: int | None = None
    max_new_tokens: int = 256
    temperature: float = 1.0
    kl_coefficient: float | Schedule = 0.02
    max_lag: int = 8
    max_importance_weight: float = 2.0
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        if self.learning_rate is not None:
            require_rate("learning_rate", self.learning_rate)
        require_rate("kl_coefficient", self.kl_coefficient, positive=False)
        for name, least in (("group_size", 2), ("max_new_tokens", 1), ("max_lag", 1)):
            require_int(name, getattr(self, name), least)
        for name in ("batch_size", "micro_batch_size"):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name))
        require_number("temperature", self.temperature, 0.01)
        require_number("max_grad_norm", self.max_grad_norm, above=0)
        require_number("max_importance_weight", self.max_importance_weight, 1)
        if (self.batch_size or 0) % self.group_size:
            raise SettingsError(
                f"batch_size ({self.batch_size}) must be a multiple of "
                f"group_size ({self.group_size})"
            )

    def plan(self, envs: int, model: Model) -> Plan:
        """A segment is a group, and the view keeps it whole."""
        size = self.group_size
        view = SlidingWindows(size, size, across_episodes=True)
        return Plan(
            size, self.batch_size or GROUPS_PER_BATCH * size, view=view, max_lag=self.max_lag
        )

    def build(self, spaces: Spaces, model: Model, device: torch.device) -> LanguageNetwork:
        require_extra("language", "transformers")
        from asyncrl.language.network import LanguageNetwork

        assert model.language is not None
        return LanguageNetwork(model.language, device)

    def update(self, network: LanguageNetwork, batch: Batch) -> dict[str, Tensor | float]:
        """The loss is a mean over all of the tokens that the model wrote."""
        import torch

        from asyncrl.models.joint import total

        tokens, is_own = batch.observation.cpu().numpy(), ~batch.action.isnan()
        advantages = group_advantages(batch.reward, batch.last).float()[:, None].expand_as(is_own)
        count = total(is_own.sum())
        penalty = Schedule.value(self.kl_coefficient, batch.trained_steps)
        # Without one, a sample that is no better or worse than its group has no gradient.
        wanted = is_own if penalty else is_own & (advantages != 0)
        flags, sums = wanted.cpu().numpy(), torch.zeros(2, device=count.device)
        reference = None
        if penalty:
            reference = network.reference_log_probs(
                tokens, flags, self.micro_batch_size, self.temperature
            )

        def losses() -> Iterator[Tensor]:
            for rows in network.micro_batches(tokens, flags, self.micro_batch_size):
                log_prob = network.log_probs(tokens[rows], flags[rows], self.temperature)
                own = wanted[rows]
                staleness = log_prob.detach() - batch.action[rows][own]
                weight = staleness.exp().clamp(max=self.max_importance_weight)
                slope = -advantages[rows][own]
                if reference is not None:
                    # The divergence is estimated by exp(gap) - gap - 1, whose slope this is.
                    gap = (reference[rows][own] - log_prob.detach()).clamp(max=LARGEST_GAP)
                    slope = slope - penalty * gap.expm1()
                    sums[0] += (gap.expm1() - gap).sum()
                sums[1] += staleness.abs().sum()
                yield (weight * slope * log_prob).sum() / count

        rate = self.learning_rate or (ADAPTER_RATE if network.has_adapters else USUAL_RATE)
        rates = [Schedule.value(rate, batch.trained_steps)]
        norm = network.optimizer.step_on_sum(losses(), rates, self.max_grad_norm)
        kl, staleness = sums / wanted.sum().clamp(min=1)
        return {
            **({} if reference is None else {"kl": kl}),
            "staleness": staleness,
            "grad_norm": norm,
            "tokens": is_own.sum(1),
            "truncated": ~batch.terminated,
        }
