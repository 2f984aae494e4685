"""The acting half of a network, evaluated in numpy.

At the sizes that actors run, torch spends most of a forward pass on dispatch, and importing it
would cost each process over a second. `network.PolicyNetwork` is the trainable twin of this.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box

from asyncrl.arrays import Array
from asyncrl.envs.spaces import Spaces, to_batch
from asyncrl.models.config import CLIP, Model
from asyncrl.models.samplers import sampler_for


class Policy:
    """An immutable policy: weights, normaliser and spaces."""

    initial_state: Array | None = None

    def __init__(self, spaces: Spaces, model: Model, weights: Mapping[str, Array]) -> None:
        self.observation_space = spaces.observation_space
        self.action_space = spaces.action_space
        self.model = model
        self.weights = weights
        self._sampler = sampler_for(spaces.action_space)
        self._rng = np.random.default_rng()

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        policy = copy(self)
        policy.weights = weights
        return policy

    def act(self, observation: Any, deterministic: bool = True) -> tuple[Any, None]:
        """The action for one observation or a batch, and the recurrent state (there is none)."""
        batch, single = to_batch(self.observation_space, observation)
        parameters, _ = self.forward(batch, None)
        samples, _ = self._sampler.sample(parameters, float(not deterministic), self._rng)
        actions = self._sampler.to_actions(samples)
        return (actions[0] if single else actions), None

    def forward(self, observations: Array, state: Array | None) -> tuple[Array, None]:
        """The parameters of each row's action distribution."""
        weights, space = self.weights, self.observation_space
        if isinstance(space, Box):
            x = observations.reshape(len(observations), -1) - weights["normalizer.mean"]
            x *= weights["normalizer.scale"]
            x = np.minimum(np.maximum(x, -CLIP, out=x), CLIP, out=x).astype(np.float32)
            x = x @ weights["actor.weights.0"]
        else:
            x = weights["actor.weights.0"][observations - space.start]
        x += weights["actor.biases.0"]
        for layer in range(1, len(self.model.hidden) + 1):
            x = np.tanh(x, out=x) if self.model.activation == "tanh" else np.maximum(x, 0, out=x)
            x = x @ weights[f"actor.weights.{layer}"]
            x += weights[f"actor.biases.{layer}"]
        if isinstance(self.action_space, Box):
            x = np.concatenate([x, weights["log_std"][None].repeat(len(x), 0)], axis=1)
        return x, None
