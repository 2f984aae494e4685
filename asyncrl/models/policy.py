"""The acting half of a network, evaluated in numpy.

At the sizes that actors run, torch spends most of a forward pass on dispatch, and importing it
would cost each process over a second. `network.PolicyNetwork` is the trainable twin of this.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, final

import numpy as np
from gymnasium.spaces import Box

from asyncrl.arrays import Array
from asyncrl.envs.spaces import Spaces, to_batch
from asyncrl.models.config import CLIP, Model
from asyncrl.models.samplers import Sampler, sampler_for


@final
class Policy:
    """An immutable policy: weights, normaliser and spaces."""

    initial_state: Array | None = None

    def __init__(self, spaces: Spaces, model: Model, weights: Mapping[str, Array]) -> None:
        self.observation_space = spaces.observation_space
        self.action_space = spaces.action_space
        self.model = model
        self.weights = weights
        self._spaces = spaces

    def with_weights(self, weights: Mapping[str, Array]) -> "Policy":
        return Policy(self._spaces, self.model, weights)

    def act(self, observation: Any, deterministic: bool = True) -> tuple[Any, None]:
        """The action for one observation or a batch, and the recurrent state (there is none)."""
        batch, single = to_batch(self.observation_space, observation)
        parameters, _ = self.forward(batch, None)
        samples, _ = self._sampler.sample(parameters, float(not deterministic))
        actions = self._sampler.to_actions(samples)
        return (actions[0] if single else actions), None

    def forward(self, observations: Array, state: Array | None) -> tuple[Array, None]:
        """The parameters of each row's action distribution."""
        (weight, bias), *rest = self._layers
        if isinstance(self.observation_space, Box):
            x = observations.reshape(len(observations), -1) - self.weights["normalizer.mean"]
            x *= self.weights["normalizer.scale"]
            x = np.maximum(np.minimum(x, CLIP, out=x), -CLIP, out=x).astype(np.float32).dot(weight)
        else:
            x = weight[observations - self.observation_space.start]
        x += bias
        for weight, bias in rest:
            x = np.tanh(x, out=x) if self.model.activation == "tanh" else np.maximum(x, 0, out=x)
            x = x.dot(weight)
            x += bias
        if isinstance(self.action_space, Box):
            x = np.concatenate([x, self.weights["log_std"][None].repeat(len(x), 0)], axis=1)
        return x, None

    @cached_property
    def _sampler(self) -> Sampler:
        return sampler_for(self.action_space, seed=None)

    @cached_property
    def _layers(self) -> list[tuple[Array, Array]]:
        """Weights as [inputs, outputs], and biases as [outputs]."""
        return [
            (self.weights[f"actor.weights.{i}"].T, self.weights[f"actor.biases.{i}"][:, 0])
            for i in range(len(self.model.hidden) + 1)
        ]
