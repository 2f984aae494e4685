"""The network that estimates returns."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from asyncrl.models.config import Model
from asyncrl.models.encoders import Encoder, encoder_for
from asyncrl.models.inputs import Inputs, Tensors
from asyncrl.models.mlp import MLP
from asyncrl.models.moments import Moments
from asyncrl.models.network import PolicyNetwork


class Critic(nn.Module):
    """A value function that learns normalised targets, so that the scale of rewards is moot.

    When the targets' moments move, the last layer moves so that the values don't (PopArt:
    van Hasselt et al. 2016, "Learning values across many orders of magnitude").
    """

    def __init__(self, policy: PolicyNetwork, model: Model) -> None:
        super().__init__()
        layout = policy.layout
        self.encoder = self.central = None
        self._recalled = 0  # how many of the policy's features are its memory
        size, hidden = policy.size, policy.hidden
        if policy.has_body and model.critic in ("separate", "central"):
            self.encoder = encoder_for(layout.observation, model, indices=False)
            self._recalled = model.memory_size if model.memory else 0
            size = self.encoder.size + self._recalled
        self._width = size
        if layout.central is not None:
            built_in = replace(model, encoder="auto") if model.is_custom else model
            self.inputs = Inputs(layout.central, built_in)
            self.central = Encoder(layout.central, built_in, indices=False)
            size, hidden = size + self.central.size, hidden or model.usual_hidden
        indices = policy.gives_indices and self.central is None
        self.mlp = MLP([size, *hidden, 1], model.nonlinearity, 0.0, indices)
        self.moments = Moments(1, memory=100)

    def forward(self, features: Tensor, inputs: Tensors, fields: Tensors) -> Tensor:
        """Normalised values, from the policy's features and what those were made of."""
        x = features
        if self.encoder is not None:
            x = self.encoder.forward(inputs)
            if self._recalled:  # actors keep no state for a critic, so it reads the policy's
                x = torch.cat([x, features[:, -self._recalled :].detach()], 1)
        if self.central is not None:
            x = x if x.is_floating_point() else nn.functional.one_hot(x, self._width).float()
            x = torch.cat([x, self.central.forward(self.inputs.forward(fields))], 1)
        return self.mlp.forward(x).squeeze(0)

    def observe(self, fields: Tensors) -> None:
        if self.central is not None:
            self.inputs.observe(fields)

    def normalize(self, returns: Tensor) -> Tensor:
        return ((returns - self.moments.mean) * self.moments.scale).float()

    def denormalize(self, values: Tensor) -> Tensor:
        """In the reward's units."""
        return values / self.moments.scale + self.moments.mean

    def shift(self, amount: Tensor) -> None:
        """Add this to every value. Normalised ones stay as they are."""
        self.moments.mean += amount

    def adapt(self, returns: Tensor) -> None:
        """Follow the moments of the returns."""
        moments, layer = self.moments, self.mlp.layers[-1].data
        old_bias, old_scale = self.denormalize(layer[:, -1]), moments.scale.clone()
        moments.update(returns[:, None])
        layer *= moments.scale / old_scale
        layer[:, -1] = self.normalize(old_bias)
