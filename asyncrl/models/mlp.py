"""A multilayer perceptron that is one node of the autograd graph.

For small networks, a node per operation costs as much as the arithmetic. Activations are laid out
[features, rows], which makes the products with a narrow output layer several times faster.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MINUS_ONE = torch.tensor(-1.0)


class MLP(nn.Module):
    """From [rows, inputs], or from indices that stand for one-hot rows, to [outputs, rows]."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        output_gain: float | None,
        indices: bool = False,
    ) -> None:
        """Without an `output_gain`, the last layer is a hidden one like the others."""
        super().__init__()
        gains = [math.sqrt(2)] * (len(sizes) - 2)
        gains.append(math.sqrt(2) if output_gain is None else output_gain)
        if indices and len(sizes) > 2:  # one column is the whole input, however many there are
            gains[0] *= math.sqrt(max(sizes[0] / sizes[1], 1) * 8)
        self.weights = nn.ParameterList(
            nn.init.orthogonal_(torch.empty(outputs, inputs), gain)
            for (inputs, outputs), gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(size, 1) for size in sizes[1:])
        self._tanh = activation == "tanh"
        self._activate_output = output_gain is None

    def forward(self, x: Tensor) -> Tensor:
        activation = torch.tanh if self._tanh else torch.relu
        if not self._tensors[0].requires_grad:  # acting or exporting, where plain steps serve best
            depth = len(self._tensors) // 2
            for layer in range(depth):
                weight, bias = self._tensors[layer], self._tensors[depth + layer][:, 0]
                x = activation(x) if layer else x
                x = F.linear(x, weight, bias) if x.is_floating_point() else weight.t()[x] + bias
            x = x.t()
        else:
            x = _Layers.apply(x, self._tanh, *self._tensors)  # type: ignore[no-untyped-call]
        return activation(x) if self._activate_output else x

    @property
    def _tensors(self) -> list[Any]:
        return [*self.weights._parameters.values(), *self.biases._parameters.values()]


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tanh: bool, *tensors: Tensor) -> Tensor:
        depth = len(tensors) // 2
        x, inputs = rows.t(), []
        for layer, (weight, bias) in enumerate(zip(tensors[:depth], tensors[depth:], strict=True)):
            inputs.append(x)
            # tanh(z) = 2 sigmoid(2z) - 1, which on a CPU takes less than half of tanh's time.
            gain = 2 if tanh and layer < depth - 1 else 1
            if x.is_floating_point():
                x = torch.addmm(bias, weight, x, beta=gain, alpha=gain)
            else:
                x = weight.index_select(1, x).add_(bias).mul_(gain)
            if layer < depth - 1:
                x = torch.add(_MINUS_ONE, x.sigmoid_(), alpha=2, out=x) if tanh else x.relu_()
        ctx.tanh, ctx.inputs, ctx.weights = tanh, inputs, tensors[:depth]
        return x

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, weights, biases = gradients[0], [], []
        for layer in reversed(range(len(ctx.weights))):
            x, weight = ctx.inputs[layer], ctx.weights[layer]
            biases.append(gradient.sum(1, keepdim=True))
            if x.is_floating_point():
                weights.append(gradient @ x.t())
            else:
                weights.append(torch.zeros_like(weight).index_add_(1, x, gradient))
            if layer and ctx.tanh:
                gradient = torch.ops.aten.tanh_backward.default(weight.t() @ gradient, x)
            elif layer:
                gradient = torch.ops.aten.threshold_backward(weight.t() @ gradient, x, 0)
        of_rows = gradient.t() @ weight if ctx.needs_input_grad[0] else None
        return of_rows, None, *reversed(weights), *reversed(biases)
