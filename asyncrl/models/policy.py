"""The acting half of a network."""

import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields, Leaf
from asyncrl.envs.spaces import Spaces
from asyncrl.files import PathLike
from asyncrl.models.config import CLIP, Model
from asyncrl.models.samplers import DICE, LOG_STD_RANGE, Dice, Sampler

if TYPE_CHECKING:
    from asyncrl.models.network import PolicyNetwork

# From this many multiplications on, numpy's BLAS wakes threads, which then spin for milliseconds.
# That takes a core from the application and the learner, and pays only for a far larger product.
THREADED_PRODUCT = 1 << 19
MOST_BLOCKS = 16


@final
class Policy:
    """An immutable policy: weights, normalisers and spaces.

    An MLP is evaluated in numpy. At the sizes that actors run, torch spends most of such a forward
    pass on dispatch, and importing it would cost each process over a second.
    """

    def __init__(
        self, spaces: Spaces, model: Model, weights: Mapping[str, Array], device: str = "cpu"
    ) -> None:
        self.spaces = spaces
        self.observation_space = spaces.observation_space
        self.action_space = spaces.action_space
        self.model = model
        self.head = model.head
        self.weights = weights
        self.layout = model.layout(spaces)
        tree = self.layout.observation
        self.needs_torch = bool(
            device != "cpu"
            or model.is_custom
            or model.memory
            or tree.sequences
            or any(map(model.sees_image, tree.arrays))
        )
        self._engine = _TorchEngine(device)  # shared with the policies that `with_weights` makes
        self._dice: dict[Sampler, Dice] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.spaces, self.model, self.weights)

    def with_weights(self, weights: Mapping[str, Array]) -> "Policy":
        policy = object.__new__(Policy)
        vars(policy).update(vars(self), weights=weights)
        for derived in ("_moments", "_layers"):
            vars(policy).pop(derived, None)
        return policy

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        state: Array | None = None,
        action_mask: Any = None,
        sampler: Sampler = Sampler(),
    ) -> tuple[Any, Array | None]:
        """The action for one observation or a batch, and the recurrent state to pass with the next.

        Leave `state` out at the start of an episode.
        """
        actions = self.layout.actions
        fields, single = self.layout.request(observation, action_mask, state)
        parameters, state = self.forward(fields)
        if sampler not in self._dice:
            self._dice.clear()
            self._dice[sampler] = DICE[self.head](actions, sampler, seed=None)
        dice = self._dice[sampler]
        dice.steer(self.weights, None)
        explore = np.full((len(parameters), 1), not deterministic)
        *_, chosen = dice.decide(parameters, fields.get(MASK), explore)
        if single:
            return chosen[0], None if state is None else state[0]
        return actions.batched(chosen), state

    def export(self, path: PathLike) -> tuple[list[str], list[str]]:
        """Write it as ONNX, checked in onnxruntime. Returns the names of its inputs and outputs."""
        from asyncrl.models.export import export
        from asyncrl.models.network import PolicyNetwork

        network = PolicyNetwork.restored(self.spaces, self.model, self.weights)
        return export(network, Path(path).expanduser())

    def forward(self, fields: Fields) -> tuple[Array, Array | None]:
        """New arrays: each row's distribution parameters, and its next recurrent state."""
        if self.needs_torch:
            return self._engine.forward(self, fields)
        leaves = self.layout.observation.leaves
        (weight, bias), *rest = self._layers
        if len(leaves) > 1:
            features = [self._features(i, leaf, fields[leaf.name]) for i, leaf in enumerate(leaves)]
            x = _product(np.concatenate(features, axis=1), weight)
        elif isinstance(leaves[0].space, Discrete):
            x = weight[fields[leaves[0].name] - leaves[0].space.start]
        else:
            x = _product(self._features(0, leaves[0], fields[leaves[0].name]), weight)
        x += bias
        is_tanh = self.model.nonlinearity == "tanh"
        for weight, bias in rest:
            x = np.tanh(x, out=x) if is_tanh else np.maximum(x, 0, out=x)
            x = _product(x, weight)
            x += bias
        if self.head == "squashed":
            log_std = x[:, self.layout.actions.reals :]
            log_std.clip(*LOG_STD_RANGE, out=log_std)
        elif self.layout.actions.reals:
            x = np.concatenate([x, self.weights["log_std"][None].repeat(len(x), 0)], axis=1)
        return x, None

    def _features(self, index: int, leaf: Leaf, values: Array) -> Array:
        """As `inputs.Inputs` and `encoders.Flat` make them."""
        x = values.reshape(len(values), -1)
        if leaf.is_categorical:
            columns = x.astype(np.int64, copy=False) + leaf.shifts
            one_hot = np.zeros((len(x), leaf.width), np.float32)
            one_hot[np.arange(len(x))[:, None], columns] = 1
            return one_hot
        if isinstance(leaf.space, Box) and self.model.normalize:
            mean, scale = self._moments[index]
            with np.errstate(over="ignore"):
                x = x - mean
                x *= scale
            np.maximum(np.minimum(x, CLIP, out=x), -CLIP, out=x)
        return x.astype(np.float32, copy=False)

    @cached_property
    def _moments(self) -> dict[int, list[Array]]:
        """The mean and the scale of each Box."""
        return {
            index: [
                self.weights[f"inputs.moments.{index}.{name}"].astype(leaf.precision)
                for name in ("mean", "scale")
            ]
            for index, leaf in enumerate(self.layout.observation.leaves)
            if isinstance(leaf.space, Box)
        }

    @cached_property
    def _layers(self) -> list[tuple[Array, Array]]:
        """Weights as [inputs, outputs], and biases as [outputs]."""
        layers = [
            self.weights[f"{mlp}.layers.{index}"].T.copy()
            for mlp in ("trunk", "actor")
            for index in range(sum(name.startswith(f"{mlp}.layers.") for name in self.weights))
        ]
        return [(layer[:-1], layer[-1]) for layer in layers]


def _product(x: Array, weight: Array) -> Array:
    blocks = len(x) * weight.size // THREADED_PRODUCT + 1
    if not 1 < blocks <= MOST_BLOCKS or len(x) == 1:
        whole: Array = x.dot(weight)
        return whole
    if len(x) > len(weight):
        rows = max(len(x) // blocks, 1)
        return np.concatenate([x[at : at + rows].dot(weight) for at in range(0, len(x), rows)])
    inputs = max(len(weight) // blocks, 1)  # so that the weights are read only once
    whole = x[:, :inputs] @ weight[:inputs]
    for at in range(inputs, len(weight), inputs):
        whole += x[:, at : at + inputs] @ weight[at : at + inputs]
    return whole


class _TorchEngine:
    """One network, built at first use, which takes the weights of whichever policy calls it."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._network: PolicyNetwork | None = None
        self._loaded: Mapping[str, Array] | None = None

    def forward(self, policy: Policy, fields: Fields) -> tuple[Array, Array | None]:
        import torch

        from asyncrl.models.graphs import Graphs
        from asyncrl.models.network import PolicyNetwork

        with self._lock:
            if self._network is None:
                self._network = PolicyNetwork.restored(policy.spaces, policy.model, policy.weights)
                self._network.to(device := torch.device(self._device))
                self._graphs = Graphs(device, not policy.model.is_custom)
            elif self._loaded is not policy.weights:
                self._network.load(policy.weights)
            self._loaded = policy.weights
            if self._device == "cpu":
                return self._network.evaluate(fields)
            return self._network.evaluate_padded(fields, self._graphs)
