"""From a distribution's parameters to samples, and from samples to actions of the env's space."""

import math
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl.arrays import Array
from asyncrl.envs.spaces import Space

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
WIDEST_RANGE = 1e9  # wider bounds are stand-ins for infinity, such as float32's maximum


class Sampler(Protocol):
    size: int  # parameters per row

    def sample(self, parameters: Array, explore: Array | float) -> tuple[Array, Array]:
        """Samples and their log-probabilities. Rows where `explore` ([n, 1]) is 0 get the mode."""

    def to_actions(self, samples: Array) -> Array:
        """New actions that belong to the space."""


def sampler_for(space: Space, seed: int | None) -> Sampler:
    rng = np.random.default_rng(seed)
    return Gaussian(space, rng) if isinstance(space, Box) else Categorical(space, rng)


class Categorical:
    """Parameters are logits."""

    def __init__(self, space: Discrete[Any], rng: np.random.Generator) -> None:
        self.size = int(space.n)
        self._space = space
        self._rng = rng

    def sample(self, parameters: Array, explore: Array | float) -> tuple[Array, Array]:
        samples = (parameters + explore * self._rng.gumbel(size=parameters.shape)).argmax(1)
        chosen = parameters[np.arange(len(samples)), samples]
        return samples, chosen - np.logaddexp.reduce(parameters, 1)

    def to_actions(self, samples: Array) -> Array:
        actions: Array = (samples + self._space.start).astype(self._space.dtype, copy=False)
        return actions


class Gaussian:
    """Parameters are the means, then the log standard deviations.

    Where an action is bounded, samples from -1 to 1 span its range, whatever its units.
    """

    def __init__(self, space: Box, rng: np.random.Generator) -> None:
        self.size = 2 * space.low.size
        self._space = space
        self._rng = rng
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        bounded = high / 2 - low / 2 < WIDEST_RANGE / 2
        start, end = np.where(bounded, low, -1), np.where(bounded, high, 1)
        self._scale = (end - start) / 2
        self._centre = np.clip((end + start) / 2, low, high)
        self._low, self._high = low, high

    def sample(self, parameters: Array, explore: Array | float) -> tuple[Array, Array]:
        mean, log_std = parameters[:, : self.size // 2], parameters[:, self.size // 2 :]
        std = np.exp(log_std)
        samples = mean + explore * std * self._rng.standard_normal(mean.shape, np.float32)
        noise = (samples - mean) / std  # after rounding, as the learner will find it
        return samples, (-0.5 * noise * noise - log_std - LOG_SQRT_2PI).sum(1)

    def to_actions(self, samples: Array) -> Array:
        actions = np.minimum(
            np.maximum(self._centre + self._scale * samples, self._low), self._high
        )
        if self._space.low.dtype.kind != "f":
            actions = actions.round()
        shaped: Array = actions.astype(self._space.dtype).reshape(-1, *self._space.shape)
        return shaped
