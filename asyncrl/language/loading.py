"""Models and tokenizers from transformers, and the weights of theirs that asyncrl trains."""

import inspect
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import logging

from asyncrl.arrays import Array
from asyncrl.errors import CheckpointError, SettingsError, require_extra
from asyncrl.files import PathLike
from asyncrl.models.transfers import copy_into, has_mixed_precision

BASE = "base-"  # begins the name of an empty tensor that ties adapters to their model
LEAST_TOKENS = 16
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def load_model(name: PathLike, device: torch.device, is_frozen: bool) -> Any:
    """Frozen weights on a GPU are 16-bit. No code that comes with a model is run, nor a pickle."""
    dtype = torch.bfloat16 if is_frozen and has_mixed_precision(device) else torch.float32
    with _opening(name), no_progress_bars():
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=False
        )
    require_supported(model)
    return model.to(device).eval().requires_grad_(not is_frozen)


def load_for_weights(name: PathLike, lora_rank: int, device: torch.device) -> Any:
    """A frozen model, whose `learned_tensors` are to be set to a learner's."""
    model = load_model(name, device, is_frozen=True)
    return with_adapters(model, lora_rank, are_empty=True) if lora_rank else model


def load_tokenizer(name: PathLike) -> Any:
    with _opening(name):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) < LEAST_TOKENS:
            raise ValueError("it has no tokenizer's files")  # and transformers made up an empty one
    return tokenizer


def require_supported(model: Any) -> None:
    """Batching rests on positions and masks, which a recurrent layer or ALiBi would ignore."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(plain, transformers.PreTrainedModel):
        raise SettingsError(
            f"model must be a causal language model of transformers, not {model!r:.80}"
        )
    config, keywords = plain.config, inspect.signature(plain.forward).parameters
    if (
        not {"position_ids", "cache", "logits_to_keep"} <= set(keywords)
        or getattr(config, "alibi", False)
        or not set(getattr(config, "layer_types", None) or ()) <= ATTENTION_LAYERS
    ):
        raise SettingsError(
            f"a {type(plain).__name__} is not supported; use a decoder of attention layers with "
            "learned or rotary positions, such as GPT-2, Llama, Qwen or Gemma"
        )


def context_of(model: Any, most: int) -> int:
    return min(getattr(model.config, "max_position_embeddings", None) or most, most)


def with_adapters(model: Any, rank: int, are_empty: bool) -> Any:
    """LoRA on each linear layer but the last. Empty adapters draw no random numbers."""
    require_extra("language", "peft")
    import peft

    is_transposed = any(isinstance(layer, transformers.Conv1D) for layer in model.modules())
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=is_transposed
    )
    adapted: Any = peft.get_peft_model(model, config, low_cpu_mem_usage=are_empty)
    for layer in adapted.modules():
        if any(parameter.is_meta for parameter in layer.parameters(recurse=False)):
            layer.to_empty(device=model.device, recurse=False)
    return adapted.eval()


def learned_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All of its weights or, if it has adapters, those and the mark of the rest."""
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    adapters = {name: weight for name, weight in weights.items() if ".lora_" in name}
    if not adapters:
        return weights
    starts = [w.flatten()[:64].bfloat16().cpu() for n, w in weights.items() if n not in adapters]
    digest = zlib.crc32(torch.cat(starts).float().numpy().data)
    return adapters | {f"{BASE}{digest:08x}": torch.zeros(0)}


def set_weights(tensors: Mapping[str, Tensor], weights: Mapping[str, Array]) -> None:
    """Copy these into a model's `learned_tensors`."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if shapes != {name: weight.shape for name, weight in weights.items()}:
        raise CheckpointError("the trained weights are for another base model than the one found")
    for name, tensor in tensors.items():
        copy_into(tensor, weights[name])


@contextmanager
def no_progress_bars() -> Iterator[None]:
    were_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


@contextmanager
def _opening(name: PathLike) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SettingsError(f"can't open the language model {name}: {cause}") from error
