"""A peer's greedy policy as plain arrays, so that it can be scored without the peer."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Mlp:
    """A network that picks actions from standardised, clipped observations."""

    parameters: list[np.ndarray]  # weight (out, in), bias (out,), weight, bias, ...
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0
    clip: float = np.inf
    relu: bool = False  # in place of tanh
    bound: float = 0.0  # of real actions, which tanh squashes; 0 for discrete ones

    def act(self, observations: np.ndarray) -> np.ndarray:
        *hidden, (head, head_bias) = zip(self.parameters[::2], self.parameters[1::2], strict=True)
        x = np.clip((observations - self.mean) / self.std, -self.clip, self.clip)
        for weight, bias in hidden:
            x = x @ weight.T + bias
            x = np.maximum(x, 0) if self.relu else np.tanh(x)
        x = x @ head.T + head_bias
        return self.bound * np.tanh(x) if self.bound else np.argmax(x, axis=-1)

    def save(self, path: Path) -> None:
        np.savez(path, self.mean, self.std, self.clip, self.relu, self.bound, *self.parameters)

    @classmethod
    def load(cls, path: Path) -> "Mlp":
        with np.load(path) as arrays:
            mean, std, clip, relu, bound, *parameters = arrays.values()
        return cls(parameters, mean, std, float(clip), bool(relu), float(bound))
