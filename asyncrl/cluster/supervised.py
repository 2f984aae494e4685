"""A service in a child process that is replaced when it dies."""

import asyncio
import itertools
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Generic, NoReturn, Self, TypeVar, TypeVarTuple

import anyio
from anyio.abc import TaskStatus

from asyncrl.cluster.process import Process
from asyncrl.errors import AsyncRLError, ProcessError
from asyncrl.options import Supervision
from asyncrl.tasks import race, task_group

S = TypeVar("S")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

SOUND_SECONDS = 10.0  # a process that worked for this long has shown that it can


class Supervised(Generic[S]):
    """Calls wait for the replacement and are made again there, so each must bear repeating."""

    process: Process[S]

    def __init__(
        self, launch: Callable[[], AbstractAsyncContextManager[Process[S]]], rules: Supervision
    ) -> None:
        self._launch = launch
        self._rules = rules
        self._on_death: Callable[[], bool] = lambda: False
        self._revive: Callable[[Process[S]], Awaitable[None]] | None = None
        self._ready: Process[S] | None = None
        self._failure: AsyncRLError | None = None  # once it is given up
        self._changed = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def open(
        cls, launch: Callable[[], AbstractAsyncContextManager[Process[S]]], rules: Supervision
    ) -> AsyncIterator[Self]:
        """Until `supervise`, a death is final: a process that can't start once won't twice."""
        supervised = cls(launch, rules)
        async with task_group() as group:
            await group.start(supervised._keep)
            yield supervised
            group.cancel_scope.cancel()

    def supervise(
        self, on_death: Callable[[], bool], revive: Callable[[Process[S]], Awaitable[None]]
    ) -> None:
        """`on_death` says whether it had got anywhere, and `revive` brings a new one there."""
        self._on_death, self._revive = on_death, revive

    async def call(self, method: Callable[[S, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        """A call that may itself be what kills the process is tried only a few times."""
        return await self._call(self._rules.retries, method, *arguments)

    async def persist(self, method: Callable[[S, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        """`call`, for one that lasts as long as a run."""
        return await self._call(math.inf, method, *arguments)

    async def wait_for_failure(self) -> NoReturn:
        while self._failure is None:
            await self._changed.wait()
        raise self._failure

    def kill(self, cause: str) -> None:
        """For good."""
        self._revive = None
        self.process.kill(cause)

    async def _call(
        self, retries: float, method: Callable[[S, *Ts], Awaitable[R]], *arguments: *Ts
    ) -> R:
        for attempt in itertools.count():
            while (process := self._ready) is None or process.is_dead:
                if self._failure is not None:
                    raise self._failure
                await self._changed.wait()
            try:
                return await process.call(method, *arguments)
            except ProcessError:
                if not process.is_dead or attempt > retries:
                    raise
        raise AssertionError("unreachable")

    async def _keep(self, task_status: TaskStatus[None]) -> None:
        deaths = 0  # in a row
        for life in itertools.count():
            async with self._launch() as self.process:
                started = anyio.current_time()
                if not life:
                    task_status.started()
                error = await self._outlive(self.process, is_first=not life)
                self._ready = None
                is_sound = self._on_death() and anyio.current_time() > started + SOUND_SECONDS
            deaths = 1 if is_sound else deaths + 1
            if deaths > self._rules.retries or self._revive is None:
                break
            logging.getLogger("asyncrl").warning("%s. It is being replaced.", error)
            await anyio.sleep(self._rules.backoff(deaths - 2) if deaths > 1 else 0)
            if self._revive is None:  # it was killed meanwhile
                break
        self._failure = error
        self._announce()

    async def _outlive(self, process: Process[S], is_first: bool) -> AsyncRLError:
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
