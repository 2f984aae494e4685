"""A child process on this machine, as the operating system sees it."""

import asyncio
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self

import anyio
import psutil

from asyncrl.cluster.calls import framed, read_frame
from asyncrl.cluster.watchdog import pulse_file
from asyncrl.errors import ProcessError

# Otherwise glibc returns each batch's memory to the kernel, and faults it in again for the next.
_KEEP_MEMORY = {"MALLOC_TOP_PAD_": str(1 << 25), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
KEEP_ALL_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass(frozen=True)
class Job:
    """What a child is started for."""

    name: str
    patience: float  # seconds that it has to end by itself, before it is killed
    env_call_limit: float = math.inf
    variables: Mapping[str, str] = field(default_factory=dict)
    is_learner: bool = False


class Site(NamedTuple):
    """Where a child runs."""

    folder: str  # a private one
    host: str = "127.0.0.1"
    free_port: int = 0


class Child(Protocol):
    site: Site

    def write(self, frame: bytes) -> None: ...

    async def read(self) -> bytes | None:
        """None once it has closed its end."""

    async def exit_status(self) -> int:
        """Wait for its end."""

    async def vital_signs(self) -> tuple[int, float] | None:
        """The time of its last pulse, and the CPU seconds that it has used. None if it is gone."""

    def place(self, niceness: int, cpus: Sequence[int] | None) -> None:
        """Lower its priority and choose its CPUs. Threads that it has started keep theirs."""

    def kill(self) -> None:
        """With whatever its envs started."""


class LocalChild:
    """A fresh interpreter: forking after torch has run can hang, and spawning reruns the script."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        site: Site,
    ) -> None:
        self.site = site
        self._child = child
        self._reader = reader
        self._writer = writer
        self._pulse = pulse_file(site.folder, child.pid)

    @classmethod
    @asynccontextmanager
    async def launch(cls, site: Site, job: Job) -> AsyncIterator[Self]:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                try:
                    child = _spawn(theirs.fileno(), site.folder, job)
                except OSError as error:
                    raise ProcessError(f"{job.name} could not be started: {error}") from error
            try:
                reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 22)
                try:
                    with suppress(FileNotFoundError):  # a child that ended has tidied up
                        pulse_file(site.folder, child.pid).touch()
                    yield cls(child, reader, writer, site)
                finally:
                    with suppress(OSError):  # closing is not enough if this process has forked
                        ours.shutdown(socket.SHUT_RDWR)
                    writer.transport.abort()
                    with anyio.move_on_after(job.patience + 0.001, shield=True):
                        await _exit_of(child, 0.002)
            finally:
                _kill(child)
                with anyio.CancelScope(shield=True):
                    await _exit_of(child, 0.002)

    def write(self, frame: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(framed(frame))

    async def read(self) -> bytes | None:
        return await read_frame(self._reader)

    async def exit_status(self) -> int:
        return await _exit_of(self._child, 0.1)

    async def vital_signs(self) -> tuple[int, float] | None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            used = sum(psutil.Process(self._child.pid).cpu_times()[:2])
            return self._pulse.stat().st_mtime_ns, used
        return None

    def place(self, niceness: int, cpus: Sequence[int] | None) -> None:
        pid = self._child.pid
        if self._child.poll() is not None:  # its id may be another's by now
            return
        with suppress(ProcessLookupError):  # its death is reported by the next call
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, pid) + niceness)
            if cpus is not None:
                os.sched_setaffinity(pid, cpus)

    def kill(self) -> None:
        _kill(self._child)


def using_threads(threads: int) -> dict[str, str]:
    """Most children have a core's worth of work, so thread pools would only fight over cores."""
    return {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")}


def _spawn(descriptor: int, folder: str, job: Job) -> subprocess.Popen[bytes]:
    arguments = [str(descriptor), str(os.getpid()), folder, str(job.env_call_limit)]
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "asyncrl.cluster.child", *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env={
            **using_threads(1),
            **_KEEP_MEMORY,
            **job.variables,
            **os.environ,
            "PYTHONPATH": import_path,
        },
        process_group=0,  # Ctrl-C is for the parent, which then stops its children in order
    )


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


async def _exit_of(child: subprocess.Popen[bytes], interval: float) -> int:
    # Polled: asyncio's child watchers belong to the application's event loop policy.
    while (status := child.poll()) is None:
        await anyio.sleep(interval)
    return status
