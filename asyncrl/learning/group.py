"""Several learners' collectives, on torch.distributed. Every call blocks until all have made it."""

import atexit
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

import msgpack
import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from asyncrl.errors import ProcessError
from asyncrl.learning.config import Seat
from asyncrl.wire.addresses import is_loopback

SHORT_BYTES, LENGTH_BYTES = 504, 8  # a value this short is shared in one round, with its length

_Gloo: Any = vars(dist)["ProcessGroupGloo"]  # a group apart from any that the process has


class Group:
    """Its members are fixed. Once a call has failed, as when one has died, so does every other."""

    def __init__(self, seat: Seat) -> None:
        self.rank, self.size = seat.rank, seat.size
        self._timeout = timedelta(seconds=seat.patience)
        self._failure: str | None = None
        self._nccl: Any = None
        meeting = urlsplit(seat.meeting)
        with self._collective(f"not all {self.size} ranks came to {seat.meeting}"):
            self.host = _own_address(meeting.hostname or "127.0.0.1")
            self._store: Any = _patiently_meet(seat)
            options = _Gloo._Options()
            interface = os.environ.get("GLOO_SOCKET_IFNAME") or _interface(self.host)
            options._devices = [
                _Gloo.create_device(interface=name) for name in interface.split(",")
            ]
            options._timeout = self._timeout
            self._gloo = _Gloo(PrefixStore("gloo", self._store), self.rank, self.size, options)
        _OPEN.add(self)
        self.local_rank = self.share(self.host)[: self.rank].count(self.host)

    def close(self) -> None:
        self._failure = "the group has been closed"
        self._gloo = self._nccl = self._store = None

    def use(self, device: torch.device) -> None:
        """Go over to NCCL for tensors on GPUs, which it allows if no two learners share one."""
        own = None
        if device.type == "cuda":
            own = str(torch.cuda.get_device_properties(device).uuid)
        if len(set(self.share(own)) - {None}) == self.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", _interface(self.host))
            kind: Any = vars(dist)["ProcessGroupNCCL"]  # which only CUDA's builds have
            with self._collective():
                self._nccl = kind(PrefixStore("nccl", self._store), self.rank, self.size)

    def share(self, value: object) -> list[Any]:
        """Everyone's plain value, by rank."""
        data = msgpack.packb(value, unicode_errors="backslashreplace")
        starts = self._gather(len(data).to_bytes(LENGTH_BYTES) + data, LENGTH_BYTES + SHORT_BYTES)
        lengths = [int.from_bytes(start[:LENGTH_BYTES]) for start in starts]
        wholes = [start[LENGTH_BYTES:] for start in starts]
        if max(lengths) > SHORT_BYTES:
            wholes = self._gather(data, max(lengths))
        return [msgpack.unpackb(whole[:n]) for whole, n in zip(wholes, lengths, strict=True)]

    def exchange(self, parcels: Sequence[bytes]) -> list[bytes]:
        """Hand each rank its parcel. Returns what each has for this one."""
        sent = list(map(len, parcels))
        coming = [row[self.rank] for row in self.share(sent)]
        arrived = torch.empty(sum(coming), dtype=torch.uint8)
        with self._collective():
            self._gloo.alltoall_base(arrived, _as_tensor(b"".join(parcels)), coming, sent).wait()
        return [part.numpy().tobytes() for part in torch.split(arrived, coming)]

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        with self._carried(tensor) as (carried, backend):
            backend.allreduce([carried]).wait()
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> None:
        with self._carried(tensor) as (carried, backend):
            backend.broadcast(carried, source).wait()

    def _gather(self, data: bytes, width: int) -> list[bytes]:
        each = [torch.empty(width, dtype=torch.uint8) for _ in range(self.size)]
        with self._collective():
            self._gloo.allgather([each], [_as_tensor(data[:width].ljust(width))]).wait()
        return [row.numpy().tobytes() for row in each]

    @contextmanager
    def _carried(self, tensor: Tensor) -> Iterator[tuple[Tensor, Any]]:
        stays = tensor.is_cuda and self._nccl is not None
        carried = (tensor if stays else tensor.cpu()).contiguous()
        with self._collective():
            yield carried, self._nccl if stays else self._gloo
        tensor.copy_(carried)

    @contextmanager
    def _collective(
        self, meaning: str = "another rank has ended, or has stopped answering"
    ) -> Iterator[None]:
        if self._failure is not None:
            raise ProcessError(self._failure)
        try:
            yield
        except (RuntimeError, OSError) as error:
            cause = f" ({error.strerror})" if isinstance(error, OSError) else ""
            self._failure = f"{meaning}{cause}; all must join a new group"
            raise ProcessError(self._failure) from error


_OPEN: WeakSet[Group] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Or their threads may abort the exit."""
    for group in list(_OPEN):
        group.close()


def _as_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def _patiently_meet(seat: Seat) -> Store:
    """The store that answers may be that of the group before, whose rank 0 is about to end."""
    deadline = time.monotonic() + seat.join_seconds
    while True:
        try:
            return _meet(seat, timedelta(seconds=max(deadline - time.monotonic(), 1)))
        except dist.DistNetworkError:
            if not seat.rank or time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def _meet(seat: Seat, timeout: timedelta) -> Store:
    store: Store
    if (path := seat.meeting.removeprefix("file://")) != seat.meeting:
        store = FileStore(path, seat.size)
    else:
        meeting = urlsplit(seat.meeting)
        host, port = meeting.hostname or "", meeting.port or 0
        listener = None if seat.rank else _listen(host, port)
        store = TCPStore(
            host, port, None, listener is not None, timeout, False, master_listen_fd=listener
        )
    # torchrun's store outlasts a group, and even a restart.
    store = PrefixStore(f"asyncrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    store = PrefixStore(str(store.add(f"joins of {seat.rank}", 1)), store)
    store.set(f"{seat.rank} is here", "")
    store.wait([f"{rank} is here" for rank in range(seat.size)], timeout)
    return store


def _listen(host: str, port: int) -> int | None:
    """None if torchrun does. Left to itself, torch would listen on every interface."""
    is_private = host == "localhost" or is_loopback(host)
    try:
        return socket.create_server(("127.0.0.1" if is_private else "", port)).detach()
    except OSError:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return None
        raise


def _own_address(other: str) -> str:
    """The one from which `other` is reached. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((other, 1))
        return str(probe.getsockname()[0])


def _interface(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, own in interfaces if address in [each.address for each in own])
