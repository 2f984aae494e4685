"""A batch of replies that grow by a token at a time, which rows join and leave as they go."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache


@dataclass(eq=False)
class Draft:
    prompt: tuple[int, ...]
    most_tokens: int
    temperature: float  # 0 takes the likeliest token
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(
        default_factory=list
    )  # under the distribution that was drawn from
    is_wanted: bool = True


class Decoder:
    """Rows are padded on the left, so that each one's next token goes in the same column."""

    def __init__(self, model: Any, stops: Container[int], seed: int) -> None:
        self.drafts: list[Draft] = []
        self._model = model
        self._stops = stops
        self._device = model.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._cache: Any = None
        self._mask: Tensor  # [rows, columns], false at padding
        self._logits: Tensor  # [rows, vocabulary], of each row's next token

    @torch.inference_mode()
    def admit(self, drafts: Sequence[Draft]) -> None:
        """Those with the same prompt share one pass over it."""
        prompts = {prompt: row for row, prompt in enumerate({d.prompt: None for d in drafts})}
        width = max(map(len, prompts))
        tokens = self._tensor([(-1,) * (width - len(prompt)) + prompt for prompt in prompts])
        cache, mask = DynamicCache(), tokens >= 0
        logits = self._forward(tokens.clamp(min=0), mask, cache)
        rows = self._tensor([prompts[draft.prompt] for draft in drafts])
        for index, layer in enumerate(cache.layers):
            for name in ("keys", "values"):
                old = getattr(self._cache.layers[index], name) if self.drafts else None
                setattr(layer, name, _stacked(old, getattr(layer, name)[rows], -2))
        self._mask = _stacked(self._mask if self.drafts else None, mask[rows], -1)
        self._logits = _stacked(self._logits if self.drafts else None, logits[rows], -1)
        self._cache, self.drafts = cache, [*self.drafts, *drafts]

    @torch.inference_mode()
    def draw(self) -> list[Draft]:
        """Give each row a token. Those that it finishes leave, and are returned."""
        temperatures = self._tensor([draft.temperature for draft in self.drafts])[:, None]
        is_greedy = temperatures == 0
        chances = (self._logits.float() / temperatures.where(~is_greedy, 1)).softmax(1)
        totals = chances.cumsum(1)
        lots = torch.rand(temperatures.shape, generator=self._generator, device=self._device)
        tokens = torch.searchsorted(totals, (1 - lots) * totals[:, -1:]).clamp_(
            max=totals.shape[1] - 1
        )
        if not all(draft.temperature for draft in self.drafts):
            tokens = chances.argmax(1, keepdim=True).where(is_greedy, tokens)
        log_probs = chances.gather(1, tokens).log()
        if not log_probs.isfinite().all():
            raise FloatingPointError("its logits are not finite")
        finished, staying = [], []
        for row, (token, log_prob) in enumerate(
            zip(tokens.tolist(), log_probs.tolist(), strict=True)
        ):
            draft = self.drafts[row]
            draft.tokens += token
            draft.log_probs += log_prob
            if (
                draft.is_wanted
                and token[0] not in self._stops
                and len(draft.tokens) < draft.most_tokens
            ):
                staying.append(row)
            else:
                finished.append(draft)
        if finished:
            self._keep(staying)
        return finished

    @torch.inference_mode()
    def advance(self) -> None:
        """Read the tokens that were just drawn."""
        if self.drafts:
            self._mask = F.pad(self._mask, (0, 1), value=True)
            tokens = self._tensor([draft.tokens[-1:] for draft in self.drafts])
            self._logits = self._forward(tokens, self._mask, self._cache)

    def _keep(self, rows: list[int]) -> None:
        self.drafts = [self.drafts[row] for row in rows]
        if not rows:
            self._cache = None
            return
        longest = max(len(draft.prompt) + len(draft.tokens) - 1 for draft in self.drafts)
        kept = self._tensor(rows)
        self._mask = self._mask[kept, -longest:]
        for layer in self._cache.layers:
            layer.keys, layer.values = (x[kept, :, -longest:] for x in (layer.keys, layer.values))

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            cache=cache,
            use_cache=True,
            logits_to_keep=1,
        )
        logits: Tensor = output.logits[:, 0]
        return logits

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)


def _stacked(upper: Tensor | None, lower: Tensor, axis: int) -> Tensor:
    """The rows of both, with the narrower padded at the start of `axis`."""
    if upper is None:
        return lower
    width, after = max(upper.shape[axis], lower.shape[axis]), (0, 0) * (-1 - axis)
    return torch.cat([F.pad(x, (*after, width - x.shape[axis], 0)) for x in (upper, lower)])
