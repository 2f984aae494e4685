"""Arrays to a device and back, through pinned memory; and what the device can compute in."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from asyncrl.arrays import Array


def has_mixed_precision(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def convolves_in_bfloat16(device: torch.device, is_learning: bool) -> bool:
    """On a CPU that has instructions for it, this halves the time of a learner's large batches."""
    if device.type == "cpu":
        return is_learning and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return has_mixed_precision(device)


def upload(array: Array, device: torch.device) -> Tensor:
    """The copy goes on while the host prepares and queues the work that follows it."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def copy_into(tensor: Tensor, array: Array) -> None:
    if tensor.is_cpu:
        np.copyto(tensor.numpy(), array)
    else:
        tensor.copy_(torch.tensor(array))


def download(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """Copies, in C order."""
    copies = {
        name: tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        for name, tensor in tensors.items()
    }
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return {name: copy.contiguous().numpy() for name, copy in copies.items()}


class Constant:
    """An array that is copied to a device only at its first use there."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._copies: dict[torch.device, Tensor] = {}

    def beside(self, other: Tensor) -> Tensor:
        if type(other) is not Tensor:  # it is being traced, for export
            return torch.tensor(self._array, device=other.device)
        if other.device not in self._copies:
            self._copies[other.device] = torch.tensor(self._array, device=other.device)
        return self._copies[other.device]
