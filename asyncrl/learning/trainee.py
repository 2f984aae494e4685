"""An algorithm and its network on a device: arrays in, arrays out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from asyncrl.arrays import Array, every
from asyncrl.errors import CheckpointError, LearnerError, ProcessError, SettingsError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.gauges import CPUGauge, GPUGauge
from asyncrl.learning.profiler import Profiler
from asyncrl.learning.replay import Replay
from asyncrl.learning.transforming import transformed
from asyncrl.models.action_values import SoftActorCritic
from asyncrl.models.batch import Batch
from asyncrl.models.checkpoint import ACTING
from asyncrl.models.graphs import Graphs
from asyncrl.models.optimizer import Adam
from asyncrl.models.transfers import download, upload
from asyncrl.wire.segments import Segments

OPTIMIZER = "optimizer."
MOST_STATE_BYTES = 4_200_000_000  # which one msgpack message holds
SIZES = ("micro_batch_size", "minibatch_size", "batch_size")  # the first sets the memory of a pass
PARAMETERS_PER_THREAD = 100_000  # with fewer, a second thread costs more than it saves

T = TypeVar("T")
Metrics = Mapping[str, torch.Tensor | float]


class Trainee:
    """Learns from each batch of steps once."""

    replay: Replay | None = None

    def __init__(self, config: LearnerConfig, local_rank: int = 0) -> None:
        torch.manual_seed(config.seed)
        self._algorithm = config.algorithm
        self._reward_limit = config.reward_limit
        self.device = _find_device(config.device, local_rank)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)
        self._network: Any = config.algorithm.build(config.spaces, config.model, self.device)
        self._layout = config.model.layout(config.spaces)
        parameters = sum(parameter.numel() for parameter in self._network.parameters())
        threads = max(min(config.cores, parameters // PARAMETERS_PER_THREAD), 1)
        if isinstance(self._network, SoftActorCritic):
            threads = self._network.use_threads(threads)
        torch.set_num_threads(threads)
        self._live = self._network.state_dict()  # these alias the network's own tensors
        if (size := sum(tensor.nbytes for tensor in self._live.values())) > MOST_STATE_BYTES:
            raise SettingsError(
                f"the model and its optimiser take {size / 1e9:.1f} GB, and a checkpoint can have "
                f"{MOST_STATE_BYTES / 1e9:g}; choose a smaller model, or LanguageModel(lora_rank=)"
            )
        self._guarded = dict(self._live)
        if getattr(self._network, "fails_before_stepping", False):
            self._guarded = _without_optimizer(self._live)
        self.tensors = self._snapshot()  # of the guarded, as of the last good update
        self.gauge = GPUGauge(self.device) if self.device.type == "cuda" else CPUGauge()
        self.profiler = Profiler()
        self.metrics: dict[str, float] = {}
        self.trained_steps = self.dropped_steps = self.updates = 0

    def update(self, segments: Segments, new: int) -> None:
        """Learn from these steps, of which `new` were in no earlier call."""
        with self._dropping(new):
            self._learn(segments, len(segments))
        self.trained_steps += new
        self.updates += 1

    def finish(self) -> None:
        self._live, self._guarded = map(_without_optimizer, (self._live, self._guarded))
        self.tensors, self.replay = _without_optimizer(self.tensors), None
        for module in self._network.modules():
            if isinstance(module, Adam):
                module.free()
        if isinstance(graphs := getattr(self._network, "graphs", None), Graphs):
            graphs.clear()
        self.gauge.give_back()

    def score_reference(self, data: Mapping[str, Any], micro_batch_size: int | None) -> Array:
        try:
            scores: Array = self._network.score_reference(data, micro_batch_size)
        except (RuntimeError, MemoryError) as error:
            raise self._blame(error) from error
        return scores

    def state(self) -> dict[str, Array]:
        """For a checkpoint, to be written before the next update."""
        rest = {name: t for name, t in self._live.items() if name not in self._guarded}
        return self.tensors | {name: tensor.cpu().numpy() for name, tensor in rest.items()}

    def load(self, tensors: Mapping[str, Array]) -> None:
        """Take these tensors. A critic that they lack stays as it is.

        So does an optimiser that they don't fit, as when the user has unfrozen some layers.
        """
        shapes = {name: tuple(tensor.shape) for name, tensor in self._live.items()}
        misfits = {name for name, array in tensors.items() if shapes.get(name) != array.shape}
        misfits |= {name for name in shapes if name.startswith(ACTING) and name not in tensors}
        if layers := sorted(name for name in misfits if not name.startswith(OPTIMIZER)):
            raise CheckpointError(
                f"the checkpoint and this network differ in {layers[0]}; "
                "resume with the module and the kind of algorithm that it was trained with"
            )
        for name, array in tensors.items():
            if not (misfits and name.startswith(OPTIMIZER)):
                self._live[name].copy_(torch.tensor(array))
        self.tensors = self._snapshot()

    def _learn(self, segments: Segments, joined: int) -> None:
        batch = self._to_batch(self._prepared(segments), joined)
        self._attempt(lambda: self._algorithm.update(self._network, batch))

    @contextmanager
    def _dropping(self, steps: int) -> Iterator[None]:
        """If the block fails, count these steps as dropped."""
        try:
            yield
        except Exception as error:
            self.dropped_steps += steps
            if isinstance(error, LearnerError | ProcessError):
                raise
            raise self._blame(error) from error

    def _blame(self, error: Exception) -> LearnerError:
        name = type(self._algorithm).__name__
        if isinstance(
            error, torch.OutOfMemoryError | MemoryError
        ) or "can't allocate memory" in str(error):
            size = next((size for size in SIZES if hasattr(self._algorithm, size)), "its batch")
            return LearnerError(
                f"{name} ran out of memory on {self.device}; lower {size}"
                ", or choose a smaller model"
            )
        return LearnerError(f"{name} raised {type(error).__name__}: {error}")

    def _prepared(self, segments: Segments) -> Segments:
        limit = self._reward_limit
        segments = replace(segments, reward=segments.reward.clip(-limit, limit))
        transform = getattr(self._algorithm, "transform", None)
        return segments if transform is None else transformed(segments, transform, self._layout)

    def _attempt(self, learn: Callable[[], Metrics]) -> None:
        """If learning fails, the network is as it was before."""
        name = type(self._algorithm).__name__
        try:
            metrics = {key: _mean(value) for key, value in learn().items()}
        except Exception as error:
            self.load(self.tensors)
            raise self._blame(error) from error
        tensors = self._snapshot()
        if not all(every(np.isfinite(tensor)) for tensor in tensors.values()):
            self.load(self.tensors)
            raise LearnerError(
                f"an update of {name} made the weights non-finite, and was undone; "
                "lower learning_rate, or look for huge observations or rewards"
            )
        self.tensors = tensors
        self.metrics = metrics

    def _snapshot(self) -> dict[str, Array]:
        return download(self._guarded)

    def _tensor(self, array: Array) -> torch.Tensor:
        return upload(array, self.device)

    def _to_batch(self, segments: Segments, joined: int) -> Batch:
        tensor, last = self._tensor, segments.length.cumsum() - 1
        first = np.roll(segments.terminated, 1)
        first[last + 1 - segments.length] = True
        log_prob, sampled = segments.log_prob, None
        if not every(drawn := ~np.isnan(log_prob)):
            log_prob, sampled = np.nan_to_num(log_prob), tensor(drawn)
        return Batch(
            observation=tensor(segments.observation),
            action=tensor(segments.action),
            log_prob=tensor(log_prob),
            reward=tensor(segments.reward),
            terminated=tensor(segments.terminated),
            first=tensor(first),
            last=tensor(last),
            next_observation=tensor(segments.next_observation),
            longest=int(segments.length.max()),
            trained_steps=self.trained_steps,
            joined=joined,
            sampled=sampled,
        )


def _without_optimizer(tensors: Mapping[str, T]) -> dict[str, T]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(OPTIMIZER)}


def _mean(metric: torch.Tensor | float) -> float:
    if isinstance(metric, torch.Tensor):
        metric = (metric if metric.numel() == 1 else metric.float().mean()).item()
    return float(metric)


def _find_device(name: str, local_rank: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and local_rank:
        name = f"cuda:{local_rank % max(torch.cuda.device_count(), 1)}"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"device is {name!r}, but torch sees {torch.cuda.device_count()} CUDA devices; "
            "use device='cpu', or leave it out"
        )
    return device
