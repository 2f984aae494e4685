"""A peer's greedy policy as plain arrays, so that it can be scored without the peer."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Mlp:
    """A tanh network that picks discrete actions from standardised, clipped observations."""

    parameters: list[np.ndarray]  # weight (out, in), bias (out,), weight, bias, ...
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0
    clip: float = np.inf

    def act(self, observations: np.ndarray) -> np.ndarray:
        *hidden, (head, head_bias) = zip(self.parameters[::2], self.parameters[1::2], strict=True)
        x = np.clip((observations - self.mean) / self.std, -self.clip, self.clip)
        for weight, bias in hidden:
            x = np.tanh(x @ weight.T + bias)
        return np.argmax(x @ head.T + head_bias, axis=-1)

    def save(self, path: Path) -> None:
        np.savez(path, self.mean, self.std, self.clip, *self.parameters)

    @classmethod
    def load(cls, path: Path) -> "Mlp":
        with np.load(path) as arrays:
            mean, std, clip, *parameters = arrays.values()
        return cls(parameters, mean, std, float(clip))
