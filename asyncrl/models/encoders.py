"""From an observation's tensors to one vector of features per row."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from asyncrl.envs.fields import Items, Leaf, Tree
from asyncrl.errors import SettingsError
from asyncrl.models.config import Model, image_axes
from asyncrl.models.inputs import Inputs, Tensors, is_item
from asyncrl.models.transfers import Constant, convolves_in_bfloat16

NATURE_SIDE = 36  # the least that the Nature CNN's strides leave anything of
ITEM_FEATURES = 64


class Flat(nn.Module):
    """Leaves side by side, with choices one-hot."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self._leaves = leaves
        self._offsets = {
            leaf.name: Constant(leaf.offsets) for leaf in leaves if leaf.is_categorical
        }
        self.size = sum(leaf.width for leaf in leaves)

    def forward(self, tensors: Tensors) -> Tensor:
        parts = []
        for leaf in self._leaves:
            x = tensors[leaf.name]
            x = x.reshape(*x.shape[: x.ndim - len(leaf.own_shape)], leaf.size)
            if leaf.is_categorical:
                columns = x + self._offsets[leaf.name].beside(x)
                x = torch.zeros(*x.shape[:-1], leaf.width, device=x.device).scatter(-1, columns, 1)
            parts.append(x)
        return _joined(parts)


class Convolutions(nn.Module):
    """The Nature CNN (Mnih et al. 2015) for pictures, and 3x3 filters for small grids."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self._leaf = leaf
        self._axes = [axis + 1 for axis in image_axes(leaf.shape)]
        self._sides = sides = [leaf.shape[axis - 1] for axis in self._axes]
        self._channels = channels = leaf.size // math.prod(sides)
        self.is_large = min(sides) >= NATURE_SIDE
        # Filters, kernel, stride and padding.
        plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        if not self.is_large:
            plan = [(16, 3, 1, 1), (32, 3, 2, 1)]
        layers: list[nn.Module] = []
        while plan or max(sides) > 12:  # so that the linear layer stays small at any size
            filters, kernel, stride, padding = plan.pop(0) if plan else (64, 3, 2, 1)
            convolution = nn.Conv2d(channels, filters, kernel, stride, padding)
            layers += [_initialised(convolution), nn.ReLU(inplace=True)]
            channels, sides = filters, [(n + 2 * padding - kernel) // stride + 1 for n in sides]
        self.size = 512 if self.is_large else 128
        self.convolutions = nn.Sequential(*layers)
        self.linear = _initialised(nn.Linear(channels * math.prod(sides), self.size))

    def forward(self, tensors: Tensors) -> Tensor:
        # Channels last in memory, which convolutions are fastest on.
        x = tensors[self._leaf.name].movedim(self._axes, [1, 2]).contiguous()
        is_mixed = self.is_large and convolves_in_bfloat16(x.device, self.training)
        # A cache of cast weights would be out of date in a graph's second replay.
        with (
            torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
            if is_mixed
            else nullcontext()
        ):
            x = self.convolutions(x.view(-1, *self._sides, self._channels).permute(0, 3, 1, 2))
            features: Tensor = self.linear(x.permute(0, 2, 3, 1).flatten(1)).relu_()
        return features.float()


class Pooling(nn.Module):
    """Embeds each item of a Sequence with its position, and pools all but the padding."""

    size = 2 * ITEM_FEATURES + 1

    def __init__(self, items: Items) -> None:
        super().__init__()
        self._items = items
        self.flat = Flat(items.leaves)
        self.first = _initialised(nn.Linear(self.flat.size + 2, ITEM_FEATURES))
        self.second = _initialised(nn.Linear(ITEM_FEATURES, ITEM_FEATURES))

    def forward(self, tensors: Tensors) -> Tensor:
        lengths, most = tensors[self._items.name], self._items.most
        count = lengths[:, None].float()
        places = torch.arange(most, device=lengths.device) + torch.zeros_like(count)
        nearness_to_ends = 1 / torch.stack([places + 1, (count - places).clamp(min=1)], -1)
        x = torch.cat([self.flat(tensors), nearness_to_ends], -1)
        x = self.second(self.first(x).relu_()).relu_() * is_item(lengths, most)[..., None]
        return torch.cat([x.sum(1) / count.clamp(min=1), x.amax(1), count.log1p()], 1)


class Encoder(nn.Module):
    """The encoders that a space calls for, side by side."""

    def __init__(self, tree: Tree, model: Model, indices: bool) -> None:
        """With `indices`, a lone Discrete stays an index, which an `MLP` takes as one-hot."""
        super().__init__()
        plain = [leaf for leaf in tree.arrays if not model.sees_image(leaf)]
        parts: list[Flat | Convolutions | Pooling] = [Flat(plain)] if plain else []
        parts += [Convolutions(leaf) for leaf in tree.arrays if model.sees_image(leaf)]
        parts += [Pooling(items) for items in tree.sequences]
        self.parts = nn.ModuleList(parts)
        self._parts = parts
        self.size = sum(part.size for part in parts)
        self.is_large = any(isinstance(part, Convolutions) and part.is_large for part in parts)
        first, *others = tree.leaves
        self.gives_indices = indices and not others and isinstance(first.space, Discrete)

    def forward(self, tensors: Tensors) -> Tensor:
        if self.gives_indices:
            return next(iter(tensors.values()))
        return _joined([part.forward(tensors) for part in self._parts])


class CustomEncoder(nn.Module):
    """A copy of the user's module, from observations nested like their space to features."""

    is_large = gives_indices = False

    def __init__(self, tree: Tree, model: Model) -> None:
        super().__init__()
        assert isinstance(model.encoder, nn.Module)
        self._tree = tree
        if others := {p.dtype for p in model.encoder.parameters()} - {torch.float32}:
            raise SettingsError(f"the model's encoder has {others.pop()} weights; call its float()")
        contract = "the model's encoder must map a batch of observations to [batch, features]"
        with torch.device("cpu"), torch.no_grad():
            # Dropout or batch statistics would make the learner disagree with the actors.
            self.module = deepcopy(model.encoder).to("cpu").eval()
            blank = {name: torch.from_numpy(array) for name, array in tree.blank(3).items()}
            try:
                trial = self.forward(Inputs(tree, model).forward(blank))
            except Exception as error:
                raise SettingsError(f"{contract}, but it raised {error!r}") from error
        if not isinstance(trial, Tensor) or trial.ndim != 2 or len(trial) != 3:
            found = list(trial.shape) if isinstance(trial, Tensor) else type(trial).__name__
            raise SettingsError(f"{contract}, but for a batch of 3 it returned {found}")
        self.size = trial.shape[1]

    def forward(self, tensors: Tensors) -> Tensor:
        copies = {name: x.clone() for name, x in tensors.items()}  # it may work in place
        features: Tensor = self.module(self._tree.nest(copies))
        return features.float() if isinstance(features, Tensor) else features


def encoder_for(tree: Tree, model: Model, indices: bool) -> Encoder | CustomEncoder:
    return CustomEncoder(tree, model) if model.is_custom else Encoder(tree, model, indices)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _initialised(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    assert layer.bias is not None
    if not layer.weight.is_meta:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return layer
