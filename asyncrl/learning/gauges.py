"""What a learner's device is, and how much of its memory is in use."""

import ctypes
import os
import platform
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from asyncrl.learning.memory import free_bytes
from asyncrl.wire.sharing import this_machine


class CPUGauge:
    """The memory is the machine's, and what is used of it is the process's resident set."""

    def name(self) -> str:
        return f"{platform.machine()} CPU"

    def identity(self) -> str:
        return f"CPU-{this_machine()}"

    def index(self) -> int | None:
        return None

    def used_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def peak_bytes(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)

    def reset_peak(self) -> None:
        with suppress(OSError):  # only Linux can
            Path("/proc/self/clear_refs").write_text("5")

    def give_back(self) -> None:
        """What is free, which a learner tells glibc to keep."""
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)

    def free_bytes(self) -> int:
        return free_bytes()

    def total_bytes(self) -> int:
        return int(psutil.virtual_memory().total)


class GPUGauge:
    def __init__(self, device: torch.device) -> None:
        self._index = device.index or 0

    def name(self) -> str:
        return torch.cuda.get_device_name(self._index)

    def identity(self) -> str:
        return f"GPU-{torch.cuda.get_device_properties(self._index).uuid}"

    def index(self) -> int | None:
        """Among all of the machine's GPUs, if CUDA_VISIBLE_DEVICES says that."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        return int(visible[self._index]) if all(map(str.isdigit, visible)) else self._index

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._index)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._index)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)

    def give_back(self) -> None:
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[1]
