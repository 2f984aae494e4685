"""A service in a child process that is replaced when it dies."""

import asyncio
import itertools
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, TypeVarTuple

import anyio

from asyncrl.errors import AsyncRLError, ProcessError
from asyncrl.options import Supervision
from asyncrl.tasks import race, task_group

P = TypeVar("P", bound="Mortal")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

HOMELESS_SECONDS = 1.0
SOUND_SECONDS = 10.0  # a process that worked for this long has shown that it can


class Mortal(Protocol):
    """A `Process`, or a `Panel` of them."""

    @property
    def is_dead(self) -> bool: ...

    async def kill_if_frozen(self, seconds: float) -> NoReturn: ...

    async def wait_for_death(self) -> NoReturn: ...

    def kill(self, cause: str) -> None: ...


class Supervised(Generic[P]):
    """Calls wait for the replacement and are made again there, so each must bear repeating."""

    process: P

    def __init__(
        self, launch: Callable[[], AbstractAsyncContextManager[P]], rules: Supervision
    ) -> None:
        self._launch = launch
        self._rules = rules
        self._on_death: Callable[[], bool] = lambda: False
        self._revive: Callable[[P], Awaitable[None]] | None = None
        self._ready: P | None = None
        self._failure: AsyncRLError | None = None  # once it is given up
        self._changed = asyncio.Event()
        self._launching: anyio.CancelScope | None = None

    @classmethod
    @asynccontextmanager
    async def open(
        cls, launch: Callable[[], AbstractAsyncContextManager[P]], rules: Supervision
    ) -> AsyncIterator[Self]:
        """Until `supervise`, a death is final: a process that can't start once won't twice."""
        supervised = cls(launch, rules)
        async with task_group() as group:
            group.start_soon(supervised._keep)
            yield supervised
            group.cancel_scope.cancel()

    async def wait_until_launched(self) -> None:
        """After which it has a `process`. On a cluster that takes a while."""
        await self.visit(lambda process: anyio.lowlevel.checkpoint())

    def supervise(
        self, on_death: Callable[[], bool], revive: Callable[[P], Awaitable[None]]
    ) -> None:
        """`on_death` says whether it had got anywhere, and `revive` brings a new one there."""
        self._on_death, self._revive = on_death, revive

    async def call(
        self: "Supervised[Any]", method: Callable[[Any, *Ts], Awaitable[R]], *arguments: *Ts
    ) -> R:
        result: R = await self.visit(lambda process: process.call(method, *arguments))
        return result

    async def visit(self, work: Callable[[P], Awaitable[R]]) -> R:
        """Work that may itself be what kills the process is tried only a few times."""
        return await self._visit(self._rules.retries, work)

    async def persist(self, work: Callable[[P], Awaitable[R]]) -> R:
        """`visit`, for work that lasts as long as a run."""
        return await self._visit(math.inf, work)

    async def wait_for_failure(self) -> NoReturn:
        while self._failure is None:
            await self._changed.wait()
        raise self._failure

    async def wait_until_homeless(self) -> None:
        """Until its replacement has waited a while for room on a cluster."""
        while True:
            launching = self._launching
            await anyio.sleep(HOMELESS_SECONDS)
            if launching is not None and launching is self._launching:
                return

    def kill(self, cause: str) -> None:
        """For good."""
        self._revive = None
        self.process.kill(cause)
        if self._launching is not None:
            self._failure = ProcessError(f"a process that was being replaced {cause}")
            self._launching.cancel()

    async def _visit(self, retries: float, work: Callable[[P], Awaitable[R]]) -> R:
        for attempt in itertools.count():
            while (process := self._ready) is None or process.is_dead:
                if self._failure is not None:
                    raise self._failure
                await self._changed.wait()
            try:
                return await work(process)
            except ProcessError:
                if not process.is_dead or attempt > retries:
                    raise
        raise AssertionError("unreachable")

    async def _keep(self) -> None:
        deaths = 0  # in a row
        for life in itertools.count():
            error, is_sound = await self._live(is_first=not life)
            deaths = 1 if is_sound else deaths + 1
            if deaths > self._rules.retries or self._revive is None:
                break
            logging.getLogger("asyncrl").warning("%s. It is being replaced.", error)
            await anyio.sleep(self._rules.backoff(deaths - 2) if deaths > 1 else 0)
            if self._revive is None:  # it was killed meanwhile
                break
        self._failure = error
        self._announce()

    async def _live(self, is_first: bool) -> tuple[AsyncRLError, bool]:
        """What ended one process, and whether it had shown that it can work."""
        with anyio.CancelScope() as self._launching:
            try:
                async with self._launch() as self.process:
                    self._launching, started = None, anyio.current_time()
                    error = await self._outlive(self.process, is_first)
                    self._ready = None
                    has_lasted = anyio.current_time() > started + SOUND_SECONDS
                    return error, self._on_death() and has_lasted
            except AsyncRLError as error:
                if isinstance(error.__cause__, TimeoutError):  # it has been waited for already
                    self._revive = None
                return error, False
            finally:
                self._launching = None
        assert self._failure is not None
        return self._failure, False

    async def _outlive(self, process: P, is_first: bool) -> AsyncRLError:
        async def serve() -> NoReturn:
            if not is_first and self._revive is not None:
                await self._revive(process)
            self._ready = process
            self._announce()
            await process.wait_for_death()

        try:
            await race(serve, partial(process.kill_if_frozen, self._rules.frozen_after))
        except AsyncRLError as error:
            process.kill("could not be started")  # left to end by itself, it would tidy up for all
            return error
        raise AssertionError("unreachable")

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
