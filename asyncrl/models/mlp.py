"""A multilayer perceptron that is one node of the autograd graph.

For small networks, a node per operation costs as much as the arithmetic. Activations are laid out
[features, rows], which makes the products with a narrow output layer several times faster, and end
in a row of ones, which makes a bias part of its layer's product, forwards and backwards.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MINUS_ONE = torch.tensor(-1.0)
_tanh_backward = torch.ops.aten.tanh_backward.grad_input
_relu_backward = torch.ops.aten.threshold_backward.grad_input


class MLP(nn.Module):
    """From [rows, inputs], or from indices that stand for one-hot rows, to [outputs, rows].

    A layer is one matrix, [outputs, inputs + 1], whose last column is the bias.
    """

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
        self.layers = nn.ParameterList()
        for (inputs, outputs), gain in zip(pairwise(sizes), gains, strict=True):
            layer = torch.zeros(outputs, inputs + 1)
            layer[:, :-1] = nn.init.orthogonal_(torch.empty(outputs, inputs), gain)
            self.layers.append(layer)
        self._tanh = activation == "tanh"
        self._activate_output = output_gain is None

    def forward(self, x: Tensor) -> Tensor:
        activation = torch.tanh if self._tanh else torch.relu
        layers: list[Any] = list(self.layers._parameters.values())  # iterating it is much slower
        if self.training and not torch.is_grad_enabled():
            x = _through(layers, x, self._tanh, [], [])
        elif self.training:
            x = _Layers.apply(x, self._tanh, *layers)  # type: ignore[no-untyped-call]
        else:  # acting or exporting, where plain steps serve best
            for depth, layer in enumerate(layers):
                x, weight, bias = activation(x) if depth else x, layer[:, :-1], layer[:, -1]
                x = F.linear(x, weight, bias) if x.is_floating_point() else weight.t()[x] + bias
            x = x.t()
        return activation(x) if self._activate_output else x


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tanh: bool, *layers: Tensor) -> Tensor:
        ctx.tanh, ctx.layers, ctx.inputs, ctx.hidden = tanh, layers, [], []
        return _through(layers, rows, tanh, ctx.inputs, ctx.hidden)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient, of_layers = gradients[0], []
        for depth in reversed(range(len(ctx.layers))):
            x, layer = ctx.inputs[depth], ctx.layers[depth]
            if x.is_floating_point():
                of_layers.append(F.linear(gradient, x))
            else:
                of_layers.append(torch.zeros_like(layer).index_add_(1, x, gradient))
                of_layers[-1][:, -1] = gradient.sum(1)
            if depth:
                gradient, hidden = torch.mm(layer.t()[:-1], gradient), ctx.hidden[depth - 1]
                if ctx.tanh:
                    _tanh_backward(gradient, hidden, grad_input=gradient)
                else:
                    _relu_backward(gradient, hidden, 0, grad_input=gradient)
        of_rows = gradient.t() @ layer[:, :-1] if ctx.needs_input_grad[0] else None
        return of_rows, None, *reversed(of_layers)


def _through(
    layers: Sequence[Tensor], rows: Tensor, tanh: bool, inputs: list[Tensor], hidden: list[Tensor]
) -> Tensor:
    """The forward pass. It lists each layer's input, and each hidden layer's activations."""
    x, count = rows, rows.shape[0]
    if rows.is_floating_point():  # as a view, since copying wide rows into columns is slow
        x = torch.cat([rows, rows.new_ones(count, 1)], 1).t()
    for layer in layers[:-1]:
        inputs.append(x)
        following = layer.new_empty(layer.shape[0] + 1, count)
        following[-1].fill_(1)
        # tanh(z) = 2 sigmoid(2z) - 1, which on a CPU takes less than half of tanh's time.
        z = _product(layer, x, 2 if tanh else 1, following[:-1])
        hidden.append(torch.add(_MINUS_ONE, z.sigmoid_(), alpha=2, out=z) if tanh else z.relu_())
        x = following
    inputs.append(x)
    if x.is_floating_point():
        return torch.mm(layers[-1], x)
    return layers[-1].index_select(1, x) + layers[-1][:, -1:]


def _product(layer: Tensor, x: Tensor, gain: int, out: Tensor) -> Tensor:
    if x.is_floating_point():
        return out.addmm_(layer, x, beta=0, alpha=gain)
    return torch.add(layer.index_select(1, x), layer[:, -1:], out=out).mul_(gain)
