"""A language model in the learner, with its optimiser and its frozen reference."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.arrays import Array
from asyncrl.errors import SettingsError
from asyncrl.language.loading import (
    context_of,
    learned_tensors,
    load_model,
    with_adapters,
)
from asyncrl.language.packing import as_tree, in_parts
from asyncrl.models.checkpoint import ACTING
from asyncrl.models.config import LanguageModel
from asyncrl.models.optimizer import Adam
from asyncrl.models.transfers import has_mixed_precision, upload

# Tokens in one pass, besides its first sequence's. Attention's work grows with their square.
CPU_NODES, GPU_NODES = 480, 4096


class LanguageNetwork(nn.Module):
    """It scores `tokens`, [rows, columns], where `wanted` is true: column i scores token i."""

    fails_before_stepping = True  # so no copy of its optimiser is needed to undo an update

    def __init__(self, language: LanguageModel, device: torch.device) -> None:
        super().__init__()
        self._language, self._device = language, device
        self.has_adapters = language.lora_rank > 0
        model = load_model(language.name, device, is_frozen=self.has_adapters)
        self.policy = (
            with_adapters(model, language.lora_rank, False) if self.has_adapters else model
        )
        self.optimizer = Adam(self.policy.parameters(), epsilon=1e-8)
        self._reference: list[Any] = []  # loaded on first need
        self._vocabulary = model.get_input_embeddings().num_embeddings
        self._context = context_of(model, language.max_length)
        self._window = getattr(model.config, "sliding_window", None) or self._context

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:  # type: ignore[override]
        """Without the weights that are frozen."""
        learned = {ACTING + name: tensor for name, tensor in learned_tensors(self.policy).items()}
        return learned | self.optimizer.state_dict(prefix="optimizer.")

    def micro_batches(self, tokens: Array, wanted: Array, size: int | None) -> Iterator[list[int]]:
        """The rows that have something to score, in parts that fit in memory."""
        rows = np.flatnonzero(wanted.any(1))
        sequences = _inputs(tokens[rows], wanted[rows])
        # One mask for a tree would overrule a window that is shorter than a sequence.
        most = 1 if any(len(own) > self._window for own in sequences) else size or len(rows)
        for part in in_parts(
            sequences, most, CPU_NODES if self._device.type == "cpu" else GPU_NODES
        ):
            yield rows[part].tolist()

    def log_probs(self, tokens: Array, wanted: Array, temperature: float = 1) -> Tensor:
        """Of one micro-batch, row after row, as a vector."""
        return self._score(self.policy, tokens, wanted, temperature)

    @torch.no_grad()
    def reference_log_probs(
        self, tokens: Array, wanted: Array, micro_batch_size: int | None, temperature: float = 1
    ) -> Tensor:
        """Under the weights that it began with: [rows, columns], and 0 where not wanted."""
        scores = torch.zeros(wanted.shape, device=self._device)
        for rows in self.micro_batches(tokens, wanted, micro_batch_size):
            if self.has_adapters:
                with self.policy.disable_adapter():
                    own = self._score(self.policy, tokens[rows], wanted[rows], temperature)
            else:
                if not self._reference:
                    self._reference.append(load_model(self._language.name, self._device, True))
                own = self._score(self._reference[0], tokens[rows], wanted[rows], temperature)
            row, column = wanted[rows].nonzero()
            scores[self._tensor(np.array(rows)[row]), self._tensor(column)] = own
        return scores

    def score_reference(self, data: Mapping[str, Any], micro_batch_size: int | None) -> Array:
        """`reference_log_probs`, of a caller's rows, which may be padded on either side."""
        tokens, present = _checked_rows(data)
        if present.sum(1).max(initial=0) > self._context:
            raise SettingsError(f"a sequence can have at most {self._context} tokens")
        if not ((tokens[present] >= 0) & (tokens[present] < self._vocabulary)).all():
            raise SettingsError(f"input_ids must be from 0 to {self._vocabulary - 1}")
        to_left = np.argsort(~present, 1, kind="stable")
        tokens, wanted = (np.take_along_axis(x, to_left, 1) for x in (tokens, present))
        wanted[:, :1] = False
        scores = self.reference_log_probs(tokens, wanted, micro_batch_size).cpu().numpy()
        return np.take_along_axis(scores, to_left.argsort(1), 1)

    def _score(self, model: Any, tokens: Array, wanted: Array, temperature: float) -> Tensor:
        tree = as_tree(_inputs(tokens, wanted))
        before = [
            path[own[1 : len(path) + 1]] for path, own in zip(tree.paths, wanted, strict=True)
        ]
        nodes, places = np.unique(np.concatenate(before), return_inverse=True)
        mask = None
        if len(tokens) > 1:
            hidden = torch.finfo(torch.bfloat16).min
            mask = torch.where(self._tensor(tree.sees), 0.0, hidden).to(model.dtype)[None, None]
        is_mixed = has_mixed_precision(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=is_mixed):
            logits = (
                model(
                    input_ids=self._tensor(tree.tokens)[None],
                    attention_mask=mask,
                    position_ids=self._tensor(tree.positions)[None],
                    logits_to_keep=self._tensor(nodes),
                    use_cache=False,
                )
                .logits.squeeze(0)
                .float()
            )
        each: Tensor = (logits if temperature == 1 else logits / temperature).log_softmax(1)
        return each[self._tensor(places), self._tensor(tokens[wanted].astype(np.int64))]

    def _tensor(self, array: Array) -> Tensor:
        return upload(array, self._device)


def _checked_rows(data: Mapping[str, Any]) -> tuple[Array, Array]:
    try:
        tokens = np.asarray(data["input_ids"])
        present = np.asarray(data.get("attention_mask", np.ones_like(tokens))) != 0
        if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or present.shape != tokens.shape:
            raise ValueError
        if "input_lengths" in data:
            present &= np.arange(tokens.shape[1]) < np.reshape(
                data["input_lengths"], (len(tokens), 1)
            )
    except (LookupError, TypeError, ValueError):
        raise SettingsError(
            "data needs input_ids, integers of [batch, sequence]; and if they are padded, "
            "attention_mask of that shape, or input_lengths of [batch]"
        ) from None
    return tokens.astype(np.int64), present


def _inputs(tokens: Array, wanted: Array) -> list[Array]:
    """Each row, up to the last token that is scored."""
    return [row[: own.nonzero()[0][-1]] for row, own in zip(tokens, wanted, strict=True)]
