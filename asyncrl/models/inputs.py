"""From recorded rows to tensors that an encoder can take."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from asyncrl.envs.fields import Leaf, Tree
from asyncrl.envs.layout import OBSERVATION, Layout
from asyncrl.models.config import CLIP, Model, image_axes
from asyncrl.models.joint import evenly_spaced
from asyncrl.models.moments import Moments
from asyncrl.models.transfers import Constant

Tensors = dict[str, Tensor]

IMAGES_OBSERVED = 16  # per batch: each holds thousands of samples of its channels


def split(layout: Layout, rows: Tensor) -> Tensors:
    """`Layout.split`, for rows on a device."""
    if not layout.packed:
        return {OBSERVATION: rows}
    return {
        name: rows[:, span].view(getattr(torch, dtype.name)).reshape(len(rows), *shape)
        for name, (span, shape, dtype) in layout.slots.items()
    }


class Inputs(nn.Module):
    """Standardises Boxes and counts choices from zero. Every field keeps its shape."""

    def __init__(self, tree: Tree, model: Model) -> None:
        super().__init__()
        self._leaves = tree.leaves
        self._is_custom = model.is_custom
        self._lengths = {leaf.name: items.name for items in tree.sequences for leaf in items.leaves}
        self._images = {leaf.name for leaf in tree.arrays if model.sees_image(leaf)}
        self.is_cheap_to_keep = not self._images
        self._counts = {items.name for items in tree.sequences}
        choices = (leaf for leaf in tree.leaves if leaf.is_categorical and leaf.blank.any())
        self._firsts = {leaf.name: Constant(leaf.blank.astype(np.int64)) for leaf in choices}
        self._moments: dict[str, Moments] = {}
        self.moments = nn.ModuleDict()
        for index, leaf in enumerate(tree.leaves):
            if model.normalize and isinstance(leaf.space, Box) and leaf.name not in self._counts:
                size = math.prod(_channels(leaf)) if leaf.name in self._images else leaf.size
                self._moments[leaf.name] = self.moments[str(index)] = Moments(size)

    def observe(self, fields: Tensors) -> None:
        """Add raw observations to the running moments."""
        for leaf in self._leaves:
            if leaf.name not in self._moments:
                continue
            moments, x, counted = self._moments[leaf.name], fields[leaf.name], None
            if leaf.name in self._images:
                axes = [axis + 1 for axis in image_axes(leaf.shape)]
                x = x[evenly_spaced(len(x), IMAGES_OBSERVED)].double().movedim(axes, [1, 2])
            elif leaf.name in self._lengths:
                counted = is_item(fields[self._lengths[leaf.name]], leaf.shape[0]).ravel()
            moments.update(x.reshape(-1, len(moments.mean)), counted)

    def forward(self, fields: Tensors) -> Tensors:
        return {leaf.name: self._prepare(leaf, fields[leaf.name]) for leaf in self._leaves}

    def _prepare(self, leaf: Leaf, x: Tensor) -> Tensor:
        if leaf.name in self._counts:
            return x
        if leaf.is_categorical:
            first = self._firsts.get(leaf.name)
            return x.long() if first is None else x.long() - first.beside(x)
        if (moments := self._moments.get(leaf.name)) is None:
            return x.float()
        if leaf.name not in self._images:
            mean, scale = moments.mean.to(_precision(leaf)), moments.scale.to(_precision(leaf))
            rows = (x.reshape(-1, leaf.size).to(mean.dtype) - mean).mul_(scale)
            return rows.float().clamp_(-CLIP, CLIP).view(x.shape)
        return self._standardise_image(leaf, moments, x)

    def _standardise_image(self, leaf: Leaf, moments: Moments, x: Tensor) -> Tensor:
        """For our own encoder the channels go last in memory, while a pixel is still a byte."""
        axes = [axis + 1 for axis in image_axes(leaf.shape)]
        places = axes if self._is_custom else [1, 2]
        precision = _precision(leaf)
        # Whole images of each, since broadcasting over a few channels is several times slower.
        mean, scale = (
            m.to(precision).view(_channels(leaf)).expand(1, *leaf.shape).movedim(axes, places)
            for m in (moments.mean, moments.scale)
        )
        x = x.movedim(axes, places).contiguous().to(precision, copy=True)
        x = x.sub_(mean.contiguous()).mul_(scale.contiguous()).float().clamp_(-CLIP, CLIP)
        return x.movedim(places, axes)


def is_item(lengths: Tensor, most: int) -> Tensor:
    """[n, most]: true at a Sequence's items, and false at its padding."""
    return torch.arange(most, device=lengths.device) < lengths[:, None]


def _precision(leaf: Leaf) -> torch.dtype:
    return torch.float32 if leaf.precision == np.float32 else torch.float64


def _channels(image: Leaf) -> list[int]:
    """Its shape, with height and width at 1."""
    return [1 if axis in image_axes(image.shape) else n for axis, n in enumerate(image.shape)]
