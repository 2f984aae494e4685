"""The client of a trainer that listens, or of `asyncrl serve`. It imports no torch."""

import math
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any, Self

import anyio
import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.layout import STATE, Layout
from asyncrl.episodes.handle import Episode, EpisodeHost, checked_reward, one_observation
from asyncrl.episodes.story import EpisodeContext
from asyncrl.episodes.terms import Terms, require_id
from asyncrl.errors import OverloadedError, UnavailableError, UsageError, require_number
from asyncrl.files import PathLike
from asyncrl.remote.description import Description
from asyncrl.remote.line import Line, succeeded
from asyncrl.remote.receipts import KEEP_SECONDS
from asyncrl.serving.async_policy import Context, Decision, Distribution
from asyncrl.tasks import Supervisor, task_group
from asyncrl.wire.addresses import checked
from asyncrl.wire.codec import Message
from asyncrl.wire.keys import ClientKeys

FALLBACK_VERSION = -1
FLUSH_SECONDS = 1.0
UNSERVED = (UnavailableError, OverloadedError)


def connect(
    address: str, *, keys: PathLike | None = None, timeout: float = 10.0, fallback: Any = None
) -> "Client":
    """A client to use with `async with`. The server may start later, and may restart.

    A call that gets no answer in `timeout` seconds raises `UnavailableError`. With a `fallback`,
    which is an action or a function from the observation to one, a call for an action gets that.
    """
    require_number("timeout", timeout, 0, KEEP_SECONDS / 2, above=0)
    address = checked(address, keys is not None, listens=False)
    return Client(Line(address, None if keys is None else ClientKeys.read(keys)), timeout, fallback)


class Client(EpisodeHost):
    """Share one among the callers on a loop. docs/remote.md describes its calls."""

    def __init__(self, line: Line, timeout: float, fallback: Any) -> None:
        self._line = line
        self._timeout = timeout
        self._fallback = fallback
        self._description: Description | None = None
        self._supervisor: Supervisor | None = None

    async def __aenter__(self) -> Self:
        if self._supervisor is not None:
            raise UsageError("a client can be entered only once; make a new one")
        self._supervisor = Supervisor()
        await self._supervisor.open(self._lifetime())
        return self

    async def __aexit__(self, *exception: object) -> None:
        assert self._supervisor is not None
        try:
            with anyio.move_on_after(min(self._timeout, FLUSH_SECONDS)):
                await self._line.flush()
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
        fields = {"deterministic": bool(deterministic)}
        try:
            reply, layout, single = await self._ask(
                "action", fields, observation, action_mask, state
            )
        except UNSERVED as error:
            action = self._fall_back(observation, error)
            return Decision(action, Context(math.nan, FALLBACK_VERSION, state))
        log_probs = reply.arrays["log_prob"]
        log_prob = float(log_probs[0]) if single else log_probs.copy()
        context = Context(log_prob, reply["version"], _own(reply, STATE, single))
        return Decision(layout.actions.nest(reply.arrays, single), context)

    async def forward(
        self, observation: Any, *, state: Array | None = None, action_mask: Any = None
    ) -> Distribution:
        """As `AsyncPolicy.forward`."""
        reply, _, single = await self._ask("forward", {}, observation, action_mask, state)
        parameters = _own(reply, "parameters", single)
        return Distribution(parameters, reply["version"], _own(reply, STATE, single))

    async def find_episode(self, id: str) -> Episode:
        require_id(id)
        reply = await self._line.call("find", {"id": id}, {}, self._deadline())
        return RemoteEpisode(self, id, succeeded(reply).fields)

    async def _start(self, terms: Terms) -> Episode:
        try:
            reply = succeeded(await self._line.call("start", asdict(terms), {}, self._deadline()))
        except UNSERVED:
            if self._fallback is None:
                raise
            return RemoteEpisode(self, terms.id, {"episode": None, "active": False})
        return RemoteEpisode(self, terms.id, reply.fields)

    @asynccontextmanager
    async def _lifetime(self) -> AsyncIterator[None]:
        async with task_group() as group:
            group.start_soon(self._line.serve)
            await anyio.lowlevel.checkpoint()
            yield

    def _deadline(self) -> float:
        """Of a call that begins now."""
        if self._supervisor is None:
            raise UsageError("the client is not open; use `async with asyncrl.connect(...)`")
        return time.monotonic() + self._timeout

    async def _describe(self, deadline: float) -> Description:
        if self._description is None:
            reply = succeeded(await self._line.call("describe", {}, {}, deadline))
            self._description = self._description or Description.from_reply(reply)
        return self._description

    async def _ask(
        self, kind: str, fields: Mapping[str, Any], observation: Any, mask: Any, state: Any
    ) -> tuple[Message, Layout, bool]:
        deadline = self._deadline()
        description = self._description or await self._describe(deadline)
        arrays, single = description.layout.flatten(observation, mask, state)
        description.require_within_limits(arrays)
        reply = await self._line.call(kind, fields, arrays, deadline)
        return succeeded(reply), description.layout, single

    def _fall_back(self, observation: Any, error: Exception) -> Any:
        if callable(self._fallback):
            return self._fallback(observation)
        known = self._description
        if self._fallback is None or (known and known.layout.observation.batch_of(observation)):
            raise error
        return self._fallback


class RemoteEpisode(Episode):
    """If an `act` gets no answer, the server may hold a decision that was never carried out.

    So the episode is aborted there. With a fallback this handle goes on, with nothing recorded.
    """

    def __init__(self, client: Client, id: str | None, status: Mapping[str, Any]) -> None:
        self.id = id
        self._client = client
        self._key: int | None = status["episode"]  # None once it has fallen back
        self._active = False
        self._context: EpisodeContext | None = None
        self._state: Array | None = None  # after that
        self._note(status)

    @property
    def active(self) -> bool:
        return self._active

    @property
    def context(self) -> EpisodeContext | None:
        return self._context

    async def act(
        self, observation: Any, deterministic: bool = False, *, action_mask: Any = None
    ) -> Any:
        client = self._client
        if self._key is None:
            action, context = await client.action(
                observation, deterministic, state=self._state, action_mask=action_mask
            )
            self._state = context.state
            self._count(context.log_prob, context.version)
            return action
        deadline = client._deadline()
        try:
            layout = (client._description or await client._describe(deadline)).layout
            arrays = one_observation(layout, observation, action_mask)
            reply = await self._call(
                "act", {"deterministic": bool(deterministic)}, arrays, deadline
            )
        except UNSERVED as error:
            if client._fallback is not None or isinstance(error, UnavailableError):
                self._give_up("abort")
            action, self._key = client._fall_back(observation, error), None
            self._count(math.nan, FALLBACK_VERSION)
            return action
        except anyio.get_cancelled_exc_class():
            self._give_up("abort")
            raise
        return layout.actions.nest(reply.arrays, single=True)

    async def reward(self, reward: float, step: int | None = None, *, final: bool = True) -> None:
        reward, step = checked_reward(reward, step)
        if self._key is not None:
            await self._call("reward", {"reward": reward, "step": step, "final": bool(final)})

    async def override(self, action: Any) -> None:
        if self._key is None:
            return
        deadline = self._client._deadline()
        try:
            layout = (await self._client._describe(deadline)).layout
            await self._call("override", {}, layout.actions.flatten(action), deadline)
        except (*UNSERVED, anyio.get_cancelled_exc_class()):
            self._give_up("abort")  # or the reward would go to an action that wasn't taken
            raise

    async def end(self, final_observation: Any = None, truncated: bool = False) -> None:
        if self._key is None:
            return
        deadline, arrays = self._client._deadline(), {}
        if final_observation is not None:
            layout = (await self._client._describe(deadline)).layout
            arrays = one_observation(layout, final_observation)
        await self._call("end", {"truncated": bool(truncated)}, arrays, deadline)

    async def abort(self, discard: bool = False) -> None:
        if self._key is not None:
            await self._call("abort", {"discard": bool(discard)})

    def _leave(self) -> None:
        self._give_up("leave")

    def _give_up(self, kind: str) -> None:
        if self._active:
            self._active = False
            self._client._line.post(kind, {"episode": self._key})

    async def _call(
        self,
        kind: str,
        fields: Mapping[str, Any],
        arrays: Mapping[str, Array] | None = None,
        deadline: float | None = None,
    ) -> Message:
        reply = await self._client._line.call(
            kind,
            {"episode": self._key, **fields},
            arrays or {},
            deadline or self._client._deadline(),
        )
        self._note(reply.fields)
        return succeeded(reply)

    def _note(self, status: Mapping[str, Any]) -> None:
        self._active = status.get("active", self._active)
        if "step" in status:
            self._context = EpisodeContext(status["step"], status["log_prob"], status["version"])

    def _count(self, log_prob: float, version: int) -> None:
        step = 0 if self._context is None else self._context.step + 1
        self._context = EpisodeContext(step, log_prob, version)


def _own(reply: Message, name: str, single: bool) -> Any:
    rows = reply.arrays.get(name)
    return None if rows is None else np.array(rows[0] if single else rows)
