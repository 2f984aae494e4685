"""A service, here or in a child process, called the same way."""

import asyncio
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from types import MappingProxyType
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, TypeVarTuple

import anyio
import cloudpickle
import psutil

from asyncrl.cluster.calls import LAST_WORDS, framed, read_frame, unpack_reply
from asyncrl.cluster.watchdog import PULSE_SECONDS, pulse_file
from asyncrl.errors import ProcessError, SettingsError
from asyncrl.tasks import task_group

S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)
C = TypeVar("C")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

# Otherwise glibc returns each batch's memory to the kernel, and faults it in again for the next.
_KEEP_MEMORY = {"MALLOC_TOP_PAD_": str(1 << 25), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}
KEEP_ALL_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class Service(Protocol[S_co]):
    async def call(self, method: Callable[[S_co, *Ts], Awaitable[R]], *arguments: *Ts) -> R: ...


class Local(Generic[S]):
    def __init__(self, service: S) -> None:
        self.service = service

    async def call(self, method: Callable[[S, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        return await method(self.service, *arguments)

    persist = call


class Process(Generic[S]):
    """A fresh interpreter: forking after torch has run can hang, and spawning reruns the script."""

    def __init__(
        self,
        name: str,
        child: subprocess.Popen[bytes],
        pipe: asyncio.StreamWriter,
        folder: str,
        env_call_limit: float,
    ) -> None:
        self.name = name
        self._pulse = pulse_file(folder, child.pid)
        self._env_call_limit = env_call_limit
        self._child = child
        self._pipe = pipe
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._cause: str | None = None  # of its death, where more is known than its status
        self._dead = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def launch(
        cls,
        name: str,
        folder: str,
        patience: float,
        env_call_limit: float = math.inf,
        variables: Mapping[str, str] = MappingProxyType({}),
    ) -> AsyncIterator[Self]:
        """Start a child. On exit it has `patience` seconds to end by itself, and is then killed."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = _spawn(theirs.fileno(), folder, env_call_limit, variables)
            try:
                reader, writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 22)
                try:
                    process = cls(name, child, writer, folder, env_call_limit)
                    async with task_group() as group:
                        group.start_soon(process._listen, reader)
                        yield process
                        group.cancel_scope.cancel()
                finally:
                    with suppress(OSError):  # closing is not enough if this process has forked
                        ours.shutdown(socket.SHUT_RDWR)
                    writer.transport.abort()
                    with anyio.move_on_after(patience + 0.001, shield=True):
                        await _exit_of(child, 0.002)
            finally:
                _kill(child)
                with anyio.CancelScope(shield=True):
                    await _exit_of(child, 0.002)

    def place(self, niceness: int, cpus: Sequence[int] | None) -> None:
        """Lower its priority and choose its CPUs. Threads that it has started keep theirs."""
        pid = self._child.pid
        if self._child.poll() is not None:  # its id may be another's by now
            return
        with suppress(ProcessLookupError):  # its death is reported by the next call
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, pid) + niceness)
            if cpus is not None:
                os.sched_setaffinity(pid, cpus)

    async def open(
        self,
        opener: Callable[[C], AbstractAsyncContextManager[S]],
        config: C,
        registry: list[bytes],
    ) -> None:
        """Make the child open its service. This is the first call."""
        await self._request((registry, opener, config))

    async def call(self, method: Callable[[S, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        """Call a method of the child's service. Cancelling this cancels it there."""
        result: R = await self._request((method, arguments))
        return result

    @property
    def is_dead(self) -> bool:
        return self._dead.is_set()

    async def kill_if_frozen(self, seconds: float) -> NoReturn:
        """It is frozen if it has no pulse and uses no CPU; or uses too much between two pulses.

        One that is only short of CPU is neither. Time is counted, not clocked, because this loop
        may be held up too.
        """
        self._pulse.touch()
        pulse, used, used_at_pulse, still = 0, 0.0, 0.0, 0.0
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            child = psutil.Process(self._child.pid)
            while still < seconds and used - used_at_pulse < max(self._env_call_limit, seconds):
                await anyio.sleep(2 * PULSE_SECONDS)
                before = pulse, used
                pulse, used = self._pulse.stat().st_mtime_ns, sum(child.cpu_times()[:2])
                still = still + 2 * PULSE_SECONDS if (pulse, used) == before else 0.0
                used_at_pulse = used_at_pulse if pulse == before[0] else used
            self.kill("was killed: it was frozen, or one call had held Python's lock for too long")
        await self.wait_for_death()

    async def wait_for_death(self) -> NoReturn:
        await self._dead.wait()
        raise self._obituary()

    def kill(self, cause: str) -> None:
        if not self._dead.is_set():
            self._cause = cause
            _kill(self._child)

    def _obituary(self) -> ProcessError:
        status = self._child.returncode or 0
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        cause = self._cause or f"{how}; look for its own output above, or a lack of memory"
        return ProcessError(f"{self.name} {cause}")

    async def _request(self, content: object) -> Any:
        if self._dead.is_set():
            raise self._obituary()
        try:
            body = cloudpickle.dumps(content)
        except Exception as error:
            raise SettingsError(
                f"the env factory, its options, the model or the algorithm can't be sent to "
                f"{self.name} ({error}); "
                "create that object inside the factory, or keep the actors here with processes=0"
            ) from error
        number = next(self._numbers)
        reply = self._calls[number] = asyncio.get_running_loop().create_future()
        self._write(number, body)
        try:
            return await reply
        finally:
            del self._calls[number]
            if reply.cancelled():
                self._write(number, None)

    def _write(self, number: int, body: bytes | None) -> None:
        if not self._pipe.is_closing():
            self._pipe.write(framed(cloudpickle.dumps((number, body))))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        async def read() -> None:
            while (frame := await read_frame(reader)) is not None:
                number, result, error = unpack_reply(frame)
                if number == LAST_WORDS:
                    self._cause = result
                if (reply := self._calls.get(number)) is None or reply.done():
                    continue
                if error is None:
                    reply.set_result(result)
                else:
                    reply.set_exception(error)

        # A process that an env forked may hold the pipe open, so the exit is what counts.
        async with task_group() as group:
            group.start_soon(read)
            await _exit_of(self._child, 0.1)
            group.cancel_scope.deadline = anyio.current_time() + 0.1
        self._dead.set()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_exception(self._obituary())


def using_threads(threads: int) -> dict[str, str]:
    """Most children have a core's worth of work, so thread pools would only fight over cores."""
    return {f"{pool}_NUM_THREADS": str(threads) for pool in ("OMP", "OPENBLAS", "MKL")}


def _spawn(
    descriptor: int, folder: str, env_call_limit: float, variables: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    arguments = [str(descriptor), str(os.getpid()), folder, str(env_call_limit)]
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "asyncrl.cluster.child", *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env={
            **using_threads(1),
            **_KEEP_MEMORY,
            **variables,
            **os.environ,
            "PYTHONPATH": import_path,
        },
        process_group=0,  # Ctrl-C is for the parent, which then stops its children in order
    )


def _kill(child: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)  # with whatever its envs started


async def _exit_of(child: subprocess.Popen[bytes], interval: float) -> None:
    # Polled: asyncio's child watchers belong to the application's event loop policy.
    while child.poll() is None:
        await anyio.sleep(interval)
