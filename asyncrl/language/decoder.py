"""A batch of replies that grow by a token at a time, which rows join and leave as they go."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.cache_utils import Cache, DynamicLayer

T = TypeVar("T")

SPARE_COLUMNS, FEW_ROWS = 32, 128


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


class _RoomyLayer(DynamicLayer):
    """It leaves room for the next tokens, where the plain one copies all that it has for each."""

    _rooms: Sequence[Tensor] = ()
    _filled: Tensor | None = None  # its keys, unless the decoder has put others in their place

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if self.keys is None or self.values is None:
            return super().update(key_states, value_states)
        width = self.keys.shape[2]
        if self.keys is not self._filled or width == self._rooms[0].shape[2]:
            self._rooms = [F.pad(x, (0, 0, 0, SPARE_COLUMNS)) for x in (self.keys, self.values)]
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            room[:, :, width : width + 1] = new
        self.keys, self.values = (room[:, :, : width + 1] for room in self._rooms)
        self._filled = self.keys
        return self.keys, self.values


class FewRowsLinear(nn.Linear):
    """With the weight on the left, a CPU's threads share a product of few rows much better."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        if not 1 < len(rows) <= FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ rows.t()).t().contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


class Decoder:
    """Drafts share a row for as long as their tokens are the same, so a prompt is read once.

    Rows are padded on the left, so that each one's next token goes in the same column.
    """

    def __init__(self, model: Any, stops: Container[int], seed: int) -> None:
        self._model = model
        self._stops = stops
        self._device = model.device
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._rows: dict[Draft, int] = {}
        self._cache: Any = None
        self._mask: Tensor  # [rows, columns], false at padding
        self._logits: Tensor  # [rows, vocabulary], of each row's next token

    def clear(self) -> None:
        self._rows, self._cache = {}, None

    @torch.inference_mode()
    def admit(self, drafts: Sequence[Draft]) -> None:
        prompts = _numbered(draft.prompt for draft in drafts)
        width, first = max(map(len, prompts)), 0
        tokens = self._tensor([(-1,) * (width - len(prompt)) + prompt for prompt in prompts])
        cache: Any = Cache(layer_class_to_replicate=_RoomyLayer)
        mask = tokens >= 0
        logits = self._forward(tokens.clamp(min=0), mask, cache)
        if self._rows:
            for old, new in zip(self._cache.layers, cache.layers, strict=True):
                new.keys = _stacked(old.keys, new.keys, -2)
                new.values = _stacked(old.values, new.values, -2)
            first = len(self._mask)
            mask, logits = _stacked(self._mask, mask, -1), torch.cat([self._logits, logits])
        self._cache, self._mask, self._logits = cache, mask, logits
        self._rows |= {draft: first + prompts[draft.prompt] for draft in drafts}

    @torch.inference_mode()
    def draw(self) -> list[Draft]:
        """Give each draft a token. Those that it finishes leave, and are returned."""
        drafts = list(self._rows)
        temperatures = self._tensor([[float(draft.temperature)] for draft in drafts])
        logits = self._logits[self._tensor(list(self._rows.values()))].float()
        is_greedy = temperatures == 0
        chances = logits.div_(temperatures.where(~is_greedy, 1)).softmax(1)
        totals = chances.cumsum(1)
        lots = 1 - torch.rand(temperatures.shape, generator=self._generator, device=self._device)
        tokens = torch.searchsorted(totals, lots * totals[:, -1:]).clamp_(max=totals.shape[1] - 1)
        if not all(draft.temperature for draft in drafts):
            tokens = chances.argmax(1, keepdim=True).where(is_greedy, tokens)
        log_probs = chances.gather(1, tokens).log().ravel().tolist()
        if not all(map(math.isfinite, log_probs)):
            raise FloatingPointError("its logits are not finite")
        for draft, token, log_prob in zip(drafts, tokens.ravel().tolist(), log_probs, strict=True):
            draft.tokens.append(token)
            draft.log_probs.append(log_prob)
            is_whole = token in self._stops or len(draft.tokens) == draft.most_tokens
            if is_whole or not draft.is_wanted:
                del self._rows[draft]
        if not self._rows:
            self.clear()
        return [draft for draft in drafts if draft not in self._rows]

    @torch.inference_mode()
    def advance(self) -> None:
        """Read the tokens that were just drawn. Rows part where those differ."""
        if not self._rows:
            return
        paths = {draft: (row, draft.tokens[-1]) for draft, row in self._rows.items()}
        numbers = _numbered(sorted(paths.values()))
        parents = [row for row, _ in numbers]
        if parents != list(range(len(self._mask))):
            kept = self._tensor(parents)
            longest = max(len(draft.prompt) + len(draft.tokens) - 1 for draft in paths)
            self._mask = self._mask[kept, -longest:]
            for layer in self._cache.layers:
                layer.keys = layer.keys[:, :, -longest:].index_select(0, kept)
                layer.values = layer.values[:, :, -longest:].index_select(0, kept)
        self._rows = {draft: numbers[path] for draft, path in paths.items()}
        self._mask = F.pad(self._mask, (0, 1), value=True)
        tokens = self._tensor([[token] for _, token in numbers])
        self._logits = self._forward(tokens, self._mask, self._cache)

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


def _numbered(items: Iterable[T]) -> dict[T, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _stacked(upper: Tensor, lower: Tensor, axis: int) -> Tensor:
    """The rows of both, with the narrower padded at the start of `axis`."""
    width, after = max(upper.shape[axis], lower.shape[axis]), (0, 0) * (-1 - axis)
    return torch.cat([F.pad(x, (*after, width - x.shape[axis], 0)) for x in (upper, lower)])
