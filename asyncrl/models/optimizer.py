"""Adam over one flat vector."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class Adam(nn.Module):
    """Makes the parameters views of one vector, so that a step is a handful of kernels.

    It calls torch's functional Adam because building a `torch.optim.Optimizer` imports the
    compiler, which takes longer than solving CartPole.
    """

    steps: Tensor
    momentum: Tensor
    variance: Tensor

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self._parameters_in_order = parameters
        self._flat = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(self._flat, parameters)
        self.register_buffer("steps", self._flat.new_zeros(()))
        self.register_buffer("momentum", torch.zeros_like(self._flat))
        self.register_buffer("variance", torch.zeros_like(self._flat))

    def step(self, loss: Tensor, learning_rate: float, max_grad_norm: float) -> None:
        """Descend on `loss`, with the gradient's norm clipped."""
        gradients = torch.autograd.grad(loss, self._parameters_in_order)
        gradient = torch.cat([part.reshape(-1) for part in gradients])
        gradient /= (torch.linalg.vector_norm(gradient) / max_grad_norm).clamp_(min=1)
        adam(
            params=[self._flat],
            grads=[gradient],
            exp_avgs=[self.momentum],
            exp_avg_sqs=[self.variance],
            max_exp_avg_sqs=[],
            state_steps=[self.steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=0.0,
            eps=1e-5,
            maximize=False,
        )
