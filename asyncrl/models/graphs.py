"""Steps that a GPU repeats as CUDA graphs: a small network's time goes to launching its kernels."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from asyncrl.models.joint import JOINT

T = TypeVar("T")

WARM_UP = 3  # calls with the same shapes, before they are captured
MOST_GRAPHS, MOST_SHAPES = 16, 1000


class Graphs:
    """Calls a step as it is; or on a GPU, replays the kernels that it launched for those shapes.

    So a step must do the same whatever its tensors hold, never wait for the device, and change
    nothing but tensors. It may get its floats as tensors, and a dataclass without the fields that
    are `UNGRAPHED`. What it returns lasts until the next call.
    """

    def __init__(self, device: torch.device, is_static: bool) -> None:
        self.device = device
        self.capturer = CUDACapturer(device) if is_static and device.type == "cuda" else None
        self._calls: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, _Graph] = {}

    def run(self, step: Callable[..., T], *arguments: Any) -> T:
        if self.capturer is None or JOINT.get() is not None:
            return step(*arguments)
        leaves: list[Tensor | float] = []
        key = step, _shape_of(arguments, leaves)
        if (graph := self._graphs.get(key)) is None:
            if len(self._calls) > MOST_SHAPES:
                self._calls.clear()
            self._calls[key] = self._calls.get(key, 0) + 1
            if self._calls[key] <= WARM_UP or len(self._graphs) >= MOST_GRAPHS:
                return self.capturer.warm_up(partial(step, *arguments))
            graph = _Graph(leaves, self.device)
            graph.capture(self.capturer, partial(step, *_filled(arguments, iter(graph.inputs))))
            self._graphs[key] = graph
        result: T = graph.replay(leaves)
        return result

    def clear(self) -> None:
        self._graphs.clear()


class CUDACapturer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def warm_up(self, step: Callable[[], T]) -> T:
        """Libraries set themselves up for each stream, which they can't while it is captured."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            result = step()
        usual.wait_stream(self._stream)
        return result

    def capture(self, step: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """The step's outputs, and a function that does its work. None of that is done yet."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            outputs = step()
        return outputs, graph.replay


class _Graph:
    def __init__(self, leaves: list[Tensor | float], device: torch.device) -> None:
        self.inputs = [
            x.detach().clone() if isinstance(x, Tensor) else torch.full((), x, device=device)
            for x in leaves
        ]
        self._held: list[tuple[object, int]] = [(None, 0)] * len(leaves)  # what each has a copy of

    def capture(self, capturer: CUDACapturer, step: Callable[[], Any]) -> None:
        before = [tensor._version for tensor in self.inputs]
        self._outputs, self._replay = capturer.capture(step)
        self._written = [i for i, tensor in enumerate(self.inputs) if tensor._version != before[i]]

    def replay(self, leaves: list[Any]) -> Any:
        for index, (own, given) in enumerate(zip(self.inputs, leaves, strict=True)):
            held, version = self._held[index]
            if not isinstance(given, Tensor):
                if given != held:
                    own.fill_(given)
                self._held[index] = given, 0
            elif given is not held or given._version != version:
                own.copy_(given)
                self._held[index] = given, given._version
        self._replay()
        for index in self._written:
            leaves[index].copy_(self.inputs[index])
        return self._outputs


def _shape_of(tree: Any, leaves: list[Tensor | float]) -> Hashable:
    """All of it but the values of its tensors and floats, which are added to `leaves`."""
    if isinstance(tree, Tensor | float):
        leaves.append(tree)
        return (tree.shape, tree.dtype) if isinstance(tree, Tensor) else float
    if (children := _children(tree)) is None:
        constant: Hashable = tree
        return constant
    return tuple((name, _shape_of(child, leaves)) for name, child in children.items())


def _filled(tree: Any, leaves: Any) -> Any:
    if isinstance(tree, Tensor | float):
        return next(leaves)
    if (children := _children(tree)) is None:
        return tree
    filled = {name: _filled(child, leaves) for name, child in children.items()}
    if isinstance(tree, tuple | list):
        return tuple(filled.values())
    return filled if isinstance(tree, dict) else replace(tree, **filled)


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if is_dataclass(tree):
        return vars(tree) | dict.fromkeys(getattr(tree, "UNGRAPHED", ()))
    return tree if isinstance(tree, dict) else None
