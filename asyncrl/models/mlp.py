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

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """If `frozen`, a gradient passes through the layers and leaves them alone."""
        activation = torch.tanh if self._tanh else torch.relu
        layers: list[Any] = list(self.layers._parameters.values())  # iterating it is much slower
        if self.training:
            layers = [layer.detach() for layer in layers] if frozen else layers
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
        count, x = len(rows), rows
        if rows.is_floating_point():
            x = torch.cat([rows.t(), rows.new_ones(1, count)])
        ctx.tanh, ctx.layers, ctx.inputs, ctx.hidden = tanh, layers, [x], []
        for layer in layers[:-1]:
            following = layer.new_empty(len(layer) + 1, count)
            following[-1].fill_(1)
            # tanh(z) = 2 sigmoid(2z) - 1, which on a CPU takes less than half of tanh's time.
            z = _product(layer, x, 2 if tanh else 1, following[:-1])
            ctx.hidden.append(
                torch.add(_MINUS_ONE, z.sigmoid_(), alpha=2, out=z) if tanh else z.relu_()
            )
            ctx.inputs.append(x := following)
        return _product(layers[-1], x, 1, layers[-1].new_empty(len(layers[-1]), count))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradients[0]
        of_layers: list[Tensor | None] = []
        for depth in reversed(range(len(ctx.layers))):
            x, layer = ctx.inputs[depth], ctx.layers[depth]
            if not ctx.needs_input_grad[2 + depth]:
                of_layers.append(None)
            elif x.is_floating_point():
                of_layers.append(torch.mm(gradient, x.t()))
            else:
                of_layers.append(of_layer := torch.zeros_like(layer).index_add_(1, x, gradient))
                of_layer[:, -1] = gradient.sum(1)
            if depth:
                gradient, hidden = torch.mm(layer.t()[:-1], gradient), ctx.hidden[depth - 1]
                if ctx.tanh:
                    _tanh_backward(gradient, hidden, grad_input=gradient)
                else:
                    _relu_backward(gradient, hidden, 0, grad_input=gradient)
        of_rows = gradient.t() @ layer[:, :-1] if ctx.needs_input_grad[0] else None
        return of_rows, None, *reversed(of_layers)


def _product(layer: Tensor, x: Tensor, gain: int, out: Tensor) -> Tensor:
    if x.is_floating_point():
        return out.addmm_(layer, x, beta=0, alpha=gain)
    return torch.add(layer.index_select(1, x), layer[:, -1:], out=out).mul_(gain)
