"""A service, here or in a child process, called the same way."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, TypeVarTuple

import anyio
import cloudpickle

from asyncrl.cluster.calls import LAST_WORDS, unpack_reply
from asyncrl.cluster.spawn import Child, Job
from asyncrl.cluster.watchdog import PULSE_SECONDS
from asyncrl.errors import ProcessError, SettingsError
from asyncrl.tasks import task_group

S = TypeVar("S")
C = TypeVar("C")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

Launcher = Callable[[Job], AbstractAsyncContextManager[Child]]


class Service(Protocol):
    """It calls the method of that name, so one of a base class will do."""

    async def call(self, method: Callable[[Any, *Ts], Awaitable[R]], *arguments: *Ts) -> R: ...


class Local(Generic[S]):
    def __init__(self, service: S) -> None:
        self.service = service

    async def call(self, method: Callable[[Any, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        result: R = await getattr(self.service, method.__name__)(*arguments)
        return result

    async def persist(self, work: Callable[[Self], Awaitable[R]]) -> R:
        """As `Supervised` does, but this one can't die."""
        return await work(self)


class Process(Generic[S]):
    def __init__(self, job: Job, child: Child) -> None:
        self.child = child
        self._job = job
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._cause: str | None = None  # of its death, where more is known than its status
        self._status = 0
        self._dead = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def launch(cls, launcher: Launcher, job: Job) -> AsyncIterator[Self]:
        async with launcher(job) as child, task_group() as group:
            process = cls(job, child)
            group.start_soon(process._listen)
            yield process
            group.cancel_scope.cancel()

    async def open(
        self,
        opener: Callable[[C], AbstractAsyncContextManager[S]],
        config: C,
        registry: list[bytes],
    ) -> None:
        """Make the child open its service. This is the first call."""
        await self._request((registry, opener, config))

    async def call(self, method: Callable[[Any, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        """Call a method of the child's service. Cancelling this cancels it there."""
        result: R = await self._request((method.__name__, arguments))
        return result

    @property
    def is_dead(self) -> bool:
        return self._dead.is_set()

    async def kill_if_frozen(self, seconds: float) -> NoReturn:
        """It is frozen if it has no pulse and uses no CPU; or uses too much between two pulses.

        One that is only short of CPU is neither. Time is counted, not clocked, because this loop
        may be held up too.
        """
        signs: tuple[int, float] | None = (0, 0.0)
        used_at_pulse = still = 0.0
        while (before := signs) is not None:
            if still >= seconds or before[1] - used_at_pulse >= max(
                self._job.env_call_limit, seconds
            ):
                self.kill(
                    "was killed: it was frozen, or one call had held Python's lock for too long"
                )
                break
            await anyio.sleep(2 * PULSE_SECONDS)
            signs = await self.child.vital_signs()
            still = still + 2 * PULSE_SECONDS if signs == before else 0.0
            if signs is not None and signs[0] != before[0]:
                used_at_pulse = signs[1]
        await self.wait_for_death()

    async def wait_for_death(self) -> NoReturn:
        await self._dead.wait()
        raise self._obituary()

    def kill(self, cause: str) -> None:
        if not self._dead.is_set():
            self._cause = cause
            self.child.kill()

    def _obituary(self) -> ProcessError:
        status = self._status
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        cause = self._cause or f"{how}; look for its own output above, or a lack of memory"
        return ProcessError(f"{self._job.name} {cause}")

    async def _request(self, content: object) -> Any:
        if self._dead.is_set():
            raise self._obituary()
        try:
            body = cloudpickle.dumps(content)
        except Exception as error:
            raise SettingsError(
                f"the env factory, its options, the model or the algorithm can't be sent to "
                f"{self._job.name} ({error}); "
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
        self.child.write(cloudpickle.dumps((number, body)))

    async def _listen(self) -> None:
        async def read() -> None:
            while (frame := await self.child.read()) is not None:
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
        try:
            async with task_group() as group:
                group.start_soon(read)
                self._status = await self.child.exit_status()
                group.cancel_scope.deadline = anyio.current_time() + 0.1
        finally:  # also when it is let go with the rest of its panel, before its exit is seen
            self._dead.set()
            for reply in self._calls.values():
                if not reply.done():
                    reply.set_exception(self._obituary())
