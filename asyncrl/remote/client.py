"""The client of a trainer that listens, or of `asyncrl serve`. It imports no torch."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio

from asyncrl.arrays import Array
from asyncrl.episodes.handle import Episode, EpisodeHost
from asyncrl.episodes.terms import Terms
from asyncrl.errors import UsageError, require_number
from asyncrl.files import PathLike
from asyncrl.remote.handle import RemoteEpisode
from asyncrl.remote.line import Line
from asyncrl.remote.receipts import KEEP_SECONDS
from asyncrl.remote.session import Session
from asyncrl.serving.async_policy import Decision, Distribution
from asyncrl.tasks import Supervisor, task_group
from asyncrl.wire.addresses import checked
from asyncrl.wire.keys import ClientKeys

FLUSH_SECONDS = 1.0


def connect(
    address: str, *, keys: PathLike | None = None, timeout: float = 10.0, fallback: Any = None
) -> "Client":
    """A client to use with `async with`. The server may start later, and may restart.

    A call that gets no answer in `timeout` seconds raises `UnavailableError`. With a `fallback`,
    which is an action or a function from the observation to one, a call for an action gets that.
    """
    require_number("timeout", timeout, 0, KEEP_SECONDS / 2, above=0)
    address = checked(address, keys is not None, listens=False)
    line = Line(address, None if keys is None else ClientKeys.read(keys))
    return Client(Session(line, timeout, fallback))


class Client(EpisodeHost):
    """Share one among the callers on a loop. docs/remote.md describes its calls."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._supervisor = Supervisor()

    async def __aenter__(self) -> Self:
        if self._session.is_open:
            raise UsageError("a client can be entered only once; make a new one")
        self._session.is_open = True
        await self._supervisor.open(self._lifetime())
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            with anyio.move_on_after(min(self._session.timeout, FLUSH_SECONDS)):
                await self._session.line.flush()
        finally:
            await self._supervisor.close()

    async def action(
        self,
        observation: Any,
        deterministic: bool = False,
        *,
        state: Array | None = None,
        action_mask: Any = None,
    ) -> Decision:
        """As `AsyncPolicy.action`. The context of a fallback has version -1."""
        return await self._session.action(observation, deterministic, state, action_mask)

    async def forward(
        self, observation: Any, *, state: Array | None = None, action_mask: Any = None
    ) -> Distribution:
        """As `AsyncPolicy.forward`."""
        return await self._session.forward(observation, state, action_mask)

    async def find_episode(self, id: str) -> Episode:
        return await RemoteEpisode.find(self._session, id)

    async def _start(self, terms: Terms) -> Episode:
        return await RemoteEpisode.start(self._session, terms)

    @asynccontextmanager
    async def _lifetime(self) -> AsyncIterator[None]:
        async with task_group() as group:
            group.start_soon(self._session.line.serve)
            await anyio.lowlevel.checkpoint()
            yield
