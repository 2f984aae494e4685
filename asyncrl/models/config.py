"""The user's description of a network."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium.spaces import Box

from asyncrl.envs.fields import Leaf
from asyncrl.envs.layout import Layout
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number, require_one_of
from asyncrl.files import PathLike

if TYPE_CHECKING:
    from torch import nn

CLIP = 10.0  # normalised observations stay within this many standard deviations
LONGEST_TEXT = 1 << 17  # tokens
CUSTOM = "custom"  # stands for the user's module where a model is described

# What a policy's outputs are: logits and means, with learned log standard deviations; the values of
# a choice's actions; or the means and log standard deviations of reals that tanh then squashes.
Head = Literal["distribution", "values", "squashed"]
_USUAL_HIDDEN = {"distribution": (64, 64), "values": (128, 128), "squashed": (256, 256)}


@dataclass(frozen=True)
class LanguageModel:
    """A causal language model from transformers. docs/language.md describes each field."""

    name: PathLike  # on the Hugging Face hub, or a folder
    _: KW_ONLY
    lora_rank: int = 0
    max_length: int = 1024

    def __post_init__(self) -> None:
        if not isinstance(self.name, str | os.PathLike):
            raise SettingsError(f"a language model is a name or a folder, not {self.name!r:.80}")
        name = os.path.expanduser(self.name)
        object.__setattr__(self, "name", os.path.abspath(name) if os.path.isdir(name) else name)
        for field_name, least in (("lora_rank", 0), ("max_length", 2)):
            require_int(field_name, getattr(self, field_name), least)
            object.__setattr__(self, field_name, int(getattr(self, field_name)))
        require_number("max_length", self.max_length, 2, LONGEST_TEXT)


@dataclass(frozen=True, kw_only=True)
class Model:
    """How to build a network for an env's spaces. docs/models.md describes each field."""

    hidden: Sequence[int] | None = None
    activation: Literal["tanh", "relu"] | None = None
    encoder: Literal["auto", "mlp", "cnn"] | nn.Module = "auto"
    memory: Literal["gru", "lstm"] | None = None
    memory_size: int = 64
    critic: Literal["auto", "separate", "shared", "central"] = "auto"
    max_items: int = 32
    normalize: bool = True
    head: Head = field(default="distribution", repr=False)  # the algorithm sets it
    language: LanguageModel | None = field(default=None, repr=False)  # in place of all the rest

    def __post_init__(self) -> None:
        if isinstance(self.language, dict):  # as `describe` gives it
            object.__setattr__(self, "language", LanguageModel(**self.language))
        if self.hidden is not None:
            if not isinstance(self.hidden, tuple | list):
                raise SettingsError(f"hidden must list layer sizes, not {self.hidden!r}")
            for size in self.hidden:
                require_int("each size in hidden", size)
            object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))
        require_one_of("activation", self.activation, (None, "tanh", "relu"))
        require_one_of("head", self.head, tuple(_USUAL_HIDDEN))
        if not is_module(self.encoder):
            require_one_of("encoder, unless it is a torch module,", self.encoder, _ENCODERS)
        require_one_of("memory", self.memory, (None, "gru", "lstm"))
        require_one_of("critic", self.critic, ("auto", "separate", "shared", "central"))
        require_one_of("normalize", self.normalize, (True, False))
        for name in ("memory_size", "max_items"):
            require_int(name, getattr(self, name))
            object.__setattr__(self, name, int(getattr(self, name)))

    @property
    def is_custom(self) -> bool:
        return not isinstance(self.encoder, str)

    @property
    def usual_hidden(self) -> Sequence[int]:
        return _USUAL_HIDDEN[self.head]

    @property
    def nonlinearity(self) -> str:
        """Values grow without bound, which suits ReLU; a policy gradient is steadier with tanh."""
        return self.activation or ("tanh" if self.head == "distribution" else "relu")

    def describe(self) -> dict[str, Any]:
        """The fields, as JSON holds them."""
        if self.language is not None:
            return {"encoder": self.encoder, "language": asdict(self.language)}
        hidden = None if self.hidden is None else list(self.hidden)
        fields = {name: value for name, value in vars(self).items() if name != "language"}
        return fields | {"hidden": hidden} | ({"encoder": CUSTOM} if self.is_custom else {})

    def layout(self, spaces: Spaces) -> Layout:
        vectors = {None: 0, "gru": 1, "lstm": 2}[self.memory]
        state = np.zeros(vectors * self.memory_size, np.float32) if vectors else None
        return Layout(spaces, self.max_items, state)

    def sees_image(self, leaf: Leaf) -> bool:
        """Whether this leaf is a picture, to be normalised by channel and convolved."""
        shape = leaf.shape
        if self.encoder == "mlp" or not isinstance(leaf.space, Box) or not 2 <= len(shape) <= 4:
            return False
        if shape != leaf.own_shape:  # an item of a Sequence
            return False
        height, width = (shape[axis] for axis in image_axes(shape))
        if len(shape) == 2:
            return self.encoder == "cnn" or (leaf.dtype == np.uint8 and min(shape) >= 16)
        return self.encoder == "cnn" or min(height, width) >= 5


def image_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """The axes of height and width. The others are channels, or a stack of frames."""
    if len(shape) == 2:
        return 0, 1
    first, middle, last = shape[-3:]
    is_square = middle in (first, last)
    channels_first = (middle == last) if is_square else (first < last)
    start = len(shape) - 3 + channels_first
    return start, start + 1


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has imported torch
    return torch is not None and isinstance(value, torch.nn.Module)


def as_model(model: object) -> Model:
    """A `Model`, from one, from a module to use as its encoder, or from a language model."""
    if isinstance(model, str | os.PathLike):
        model = LanguageModel(model)
    if isinstance(model, LanguageModel):
        return Model(language=model)
    if is_module(model):
        return Model(encoder=model)  # type: ignore[arg-type]
    if not isinstance(model, Model):
        raise SettingsError(
            "model must be an asyncrl.Model, a torch module, or a language model's name or folder, "
            f"not {model!r:.80}"
        )
    return model


_ENCODERS = ("auto", "mlp", "cnn")
