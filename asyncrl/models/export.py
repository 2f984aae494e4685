"""A policy as one ONNX graph, from raw observations to the likeliest actions."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from asyncrl.envs.actions import MASK, Part
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE, Layout
from asyncrl.errors import PolicyError, SettingsError, require_extra
from asyncrl.files import write_atomically
from asyncrl.models.network import PolicyNetwork
from asyncrl.models.samplers import FORBIDDEN


class _Greedy(nn.Module):
    def __init__(self, network: PolicyNetwork, inputs: list[str]) -> None:
        super().__init__()
        self.network = network
        self._inputs = inputs
        self._actions = network.layout.actions
        self.outputs = [part.name for part in self._actions.parts] + ["parameters"]
        self.outputs += ["next_state"] * (STATE in inputs)

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        fields, actions = dict(zip(self._inputs, tensors, strict=True)), self._actions
        parameters, state = self.network.forward(fields)
        logits, rest = parameters[:, : actions.logits], parameters[:, actions.logits :]
        if MASK in fields:
            logits = logits.where(fields[MASK], FORBIDDEN)
            parameters = torch.cat([logits, rest], 1)
        modes = [
            logits[:, c.logits].reshape(-1, c.width, c.size).argmax(2) for c in actions.choices
        ]
        means = rest[:, : actions.reals]
        modes.append(means.tanh() if self.network.is_squashed else means)
        samples = torch.cat([mode.double() for mode in modes], 1)
        chosen = [_fit(part, samples[:, part.columns]) for part in actions.parts]
        return (*chosen, parameters) if state is None else (*chosen, parameters, state)


def export(network: PolicyNetwork, path: Path) -> tuple[list[str], list[str]]:
    """Write the graph if onnxruntime agrees with the network. Returns its inputs and outputs."""
    if path.suffix.lower() != ".onnx":
        raise SettingsError(f"an ONNX file's name must end in .onnx, unlike {path}")
    require_extra("onnx", "onnxscript", "onnxruntime")
    import onnxruntime

    example = _example(network.layout, rows=3)
    graph = _Greedy(network, list(example)).eval()
    batch = torch.export.Dim("batch")
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                ([torch.from_numpy(array) for array in example.values()],),
                input_names=list(example),
                output_names=graph.outputs,
                dynamic_shapes=([{0: batch}] * len(example),),
                verbose=False,
            )
        assert program is not None
        data = program.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        for rows in (1, 8):
            trial = _example(network.layout, rows)
            found = dict(zip(graph.outputs, session.run(None, trial), strict=True))
            wanted = graph([torch.from_numpy(array) for array in trial.values()])
            for name, tensor in zip(graph.outputs, wanted, strict=True):
                if tensor.is_floating_point():  # a near tie could change a choice
                    np.testing.assert_allclose(found[name], tensor, rtol=1e-3, atol=1e-3)
    except Exception as error:
        raise PolicyError(f"this policy can't be exported to ONNX: {error}") from error
    write_atomically(path, data)
    return list(example), graph.outputs


def _fit(part: Part, samples: Tensor) -> Tensor:
    """`Part.fit`, in torch."""
    if isinstance(part.space, Box):
        centre, scale, low, high = map(torch.tensor, (part.centre, part.scale, part.low, part.high))
        values = (centre + scale * samples).maximum(low).minimum(high)
        values = values if part.dtype.kind == "f" else values.round()
    else:
        values = samples + torch.tensor(part.blank.ravel().astype(np.float64))
    return values.to(getattr(torch, part.dtype.name)).reshape(-1, *part.shape)


def _example(layout: Layout, rows: int) -> Fields:
    rng, fields = np.random.default_rng(rows), layout.observation.blank(rows)
    for leaf in layout.observation.leaves:
        space = deepcopy(leaf.space)
        space.seed(rows)
        for value in fields[leaf.name].reshape(-1, 1, *leaf.own_shape):
            value[...] = space.sample()
    if layout.spaces.masked:
        fields[MASK] = rng.random((rows, layout.actions.logits)) < 0.8
    if layout.initial_state is not None:
        fields[STATE] = rng.uniform(-1, 1, (rows, *layout.initial_state.shape)).astype(np.float32)
    return fields


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and of operators that we don't use."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
