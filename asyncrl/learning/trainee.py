"""An algorithm and its network on a device: arrays in, arrays out."""

from collections.abc import Mapping

import numpy as np
import torch

from asyncrl.algorithms.base import Algorithm, Batch
from asyncrl.arrays import Array, every
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import LearnerError, SettingsError
from asyncrl.models.config import Model
from asyncrl.wire.segments import Segments

PARAMETERS_PER_THREAD = 100_000  # with fewer, a second thread costs more than it saves


class Trainee:
    def __init__(
        self, algorithm: Algorithm, spaces: Spaces, model: Model, device: str, seed: int, cores: int
    ) -> None:
        torch.manual_seed(seed)
        self._algorithm = algorithm
        self.device = _find_device(device)
        self._network = algorithm.build(spaces, model, self.device)
        parameters = sum(parameter.numel() for parameter in self._network.parameters())
        torch.set_num_threads(max(min(cores, parameters // PARAMETERS_PER_THREAD), 1))
        self._live = self._network.state_dict()  # these alias the network's own tensors
        self.tensors = self._snapshot()  # as of the last good update
        self.metrics: dict[str, float] = {}

    def update(self, segments: Segments) -> None:
        """Learn from the segments. If that fails, the network is as it was before."""
        name = type(self._algorithm).__name__
        try:
            metrics = self._algorithm.update(self._network, self._to_batch(segments))
        except Exception as error:
            self.load(self.tensors)
            raise LearnerError(f"{name} raised {type(error).__name__}: {error}") from error
        tensors = self._snapshot()
        if not all(every(np.isfinite(tensor)) for tensor in tensors.values()):
            self.load(self.tensors)
            raise LearnerError(
                f"an update of {name} made the weights non-finite, and was undone; "
                "lower learning_rate, or look for huge observations or rewards"
            )
        self.tensors = tensors
        self.metrics = {key: float(value) for key, value in metrics.items()}

    def load(self, tensors: Mapping[str, Array]) -> None:
        self._network.load_state_dict({k: torch.tensor(array) for k, array in tensors.items()})
        self.tensors = dict(tensors)

    def _snapshot(self) -> dict[str, Array]:
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self._live.items()}

    def _to_batch(self, segments: Segments) -> Batch:
        def tensor(array: Array) -> torch.Tensor:
            return torch.from_numpy(array).to(self.device)

        return Batch(
            observation=tensor(segments.observation),
            action=tensor(segments.action),
            log_prob=tensor(segments.log_prob),
            reward=tensor(segments.reward),
            terminated=tensor(segments.terminated),
            last=tensor(segments.length.cumsum() - 1),
            next_observation=tensor(segments.next_observation),
            longest=int(segments.length.max()),
        )


def _find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SettingsError(
            f"device is {name!r}, but torch sees {torch.cuda.device_count()} CUDA devices; "
            "use device='cpu', or leave it out"
        )
    return device
