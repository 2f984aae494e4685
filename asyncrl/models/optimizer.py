"""Adam over one flat vector."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from asyncrl.models.joint import average, total

Rate = float | Tensor  # a graph's is a tensor


class Adam(nn.Module):
    """Makes the parameters views of one vector, so that a step is a handful of kernels.

    It calls torch's fused kernel because building a `torch.optim.Optimizer` imports the
    compiler, which takes longer than solving CartPole.
    """

    steps: Tensor
    momentum: Tensor
    variance: Tensor

    def __init__(self, *groups: Iterable[nn.Parameter], epsilon: float = 1e-5) -> None:
        """Each group has a learning rate of its own."""
        super().__init__()
        trained = [[p for p in group if p.requires_grad] for group in groups]
        self._trained = trained
        self._epsilon = epsilon
        self._tensors = [parameter for group in trained for parameter in group]
        self._sizes = [sum(parameter.numel() for parameter in group) for group in trained]
        flat = torch.cat([parameter.detach().ravel() for parameter in self._tensors])
        nn.utils.vector_to_parameters(flat, self._tensors)
        self.register_buffer("steps", flat.new_zeros(len(groups)))
        self.register_buffer("momentum", torch.zeros_like(flat))
        self.register_buffer("variance", torch.zeros_like(flat))
        self._gradient = torch.zeros_like(flat)
        vectors = (
            torch.split(v, self._sizes)
            for v in (flat, self._gradient, self.momentum, self.variance)
        )
        self._groups = list(zip(*vectors, self.steps, strict=True))

    def step(
        self, loss: Tensor, learning_rates: Sequence[Rate], max_grad_norm: float | None = None
    ) -> None:
        """Descend on `loss`, with the norm of the whole gradient clipped."""
        gradient = average(_gradient(loss, self._tensors, self._gradient))
        if max_grad_norm is None:
            self.descend(learning_rates)
        else:
            self.descend(learning_rates, _excess(torch.linalg.vector_norm(gradient), max_grad_norm))

    def step_on_sum(
        self, losses: Iterable[Tensor], learning_rates: Sequence[Rate], max_grad_norm: float
    ) -> Tensor:
        """`step`, with one loss's graph in memory at a time. Returns the gradient's norm.

        Among several learners, the sum is over all their losses.
        """
        parts = torch.split(self._gradient.zero_(), [tensor.numel() for tensor in self._tensors])
        for parameter, part in zip(self._tensors, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        for loss in losses:
            torch.autograd.backward(loss)
        norm: Tensor = torch.linalg.vector_norm(total(self._gradient))
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; lower learning_rate")
        self.descend(learning_rates, _excess(norm, max_grad_norm))
        return norm

    def free(self) -> None:
        """Give up all but the weights, for good."""
        for parameter in self._tensors:
            parameter.grad = None
        self._groups = []
        self.momentum, self.variance, self._gradient = torch.zeros(3, 0)

    def differentiate(self, loss: Tensor, group: int) -> None:
        """Find one group's gradient, for `descend`. Threads may do so for different groups."""
        _gradient(loss, self._trained[group], self._groups[group][1])

    def descend(self, learning_rates: Sequence[Rate], excess: Tensor | None = None) -> None:
        """Follow the gradient, divided by `excess`."""
        self.steps.add_(1)
        for group, learning_rate in zip(self._groups, learning_rates, strict=True):
            weights, part, momentum, variance, steps = ([tensor] for tensor in group)
            torch._fused_adam_(
                *(weights, part, momentum, variance, [], steps),
                lr=learning_rate,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0.0,
                eps=self._epsilon,
                amsgrad=False,
                maximize=False,
                grad_scale=excess,
            )


def _excess(norm: Tensor, most: float) -> Tensor:
    return (norm / most).clamp_(min=1)


def _gradient(loss: Tensor, parameters: Sequence[Tensor], out: Tensor) -> Tensor:
    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([part.ravel() for part in parts], out=out)
