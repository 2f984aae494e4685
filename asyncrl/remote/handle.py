"""An episode that a server keeps."""

import asyncio
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, Self

from asyncrl.arrays import Array
from asyncrl.episodes.arguments import checked_reward, one_observation
from asyncrl.episodes.desk import new_key
from asyncrl.episodes.handle import Episode
from asyncrl.episodes.story import EpisodeContext, decisions
from asyncrl.episodes.terms import Terms, require_id
from asyncrl.errors import EpisodeError, OverloadedError, UnavailableError
from asyncrl.remote.line import succeeded
from asyncrl.remote.session import FALLBACK_VERSION, UNSERVED, Session
from asyncrl.wire.codec import Message


class RemoteEpisode(Episode):
    """If a decision's call gets no answer, the server may hold an action that was never taken.

    So the episode is given up: aborted there. With a fallback the handle goes on, unrecorded.
    """

    def __init__(self, session: Session, id: str | None, key: int) -> None:
        self.id = id
        self._session = session
        self._key = key
        self._active = True
        self._context: EpisodeContext | None = None
        self._given_up_after: int | None = None  # this many decisions
        self._state: Array | None = None  # from then on

    @classmethod
    async def start(cls, session: Session, terms: Terms) -> Self:
        episode, deadline = cls(session, terms.id, new_key()), session.deadline()
        with episode._tolerating(), episode._giving_up_if_unanswered():
            await episode._call("start", asdict(terms), {}, deadline)
        return episode

    @classmethod
    async def find(cls, session: Session, id: str) -> Self:
        require_id(id)
        reply = succeeded(await session.line.call("find", {"id": id}, {}, session.deadline()))
        episode = cls(session, id, reply["episode"])
        episode._note(reply.fields)
        return episode

    @property
    def active(self) -> bool:
        return self._active

    @property
    def context(self) -> EpisodeContext | None:
        return self._context

    async def act(
        self, observation: Any, deterministic: bool = False, *, action_mask: Any = None
    ) -> Any:
        session = self._session
        if self._is_recorded():
            was_active = self._active
            try:
                return await self._act(observation, bool(deterministic), action_mask)
            except UNSERVED as error:
                action = await session.fall_back(observation, action_mask, error)
                self._count(math.nan, FALLBACK_VERSION)
                return action
            except EpisodeError:
                if self._active or not (was_active and session.has_fallback):
                    raise
                self._give_up()  # the server has lost it, or let it expire
        action, context = await session.action(observation, deterministic, self._state, action_mask)
        self._state = context.state
        self._count(context.log_prob, context.version)
        return action

    async def reward(self, reward: float, step: int | None = None, *, final: bool = True) -> None:
        reward, step = checked_reward(reward, step)
        fields = {"reward": reward, "step": step, "final": bool(final)}
        if step is not None and step < (self._given_up_after or 0):
            with suppress(EpisodeError):  # the abort may have dropped that decision
                await self._call("reward", fields)
        elif self._is_recorded():
            await self._call("reward", fields)

    async def override(self, action: Any) -> None:
        if self._is_recorded():
            deadline = self._session.deadline()
            with self._tolerating(), self._giving_up_if_unanswered():
                arrays, _ = await self._session.flatten(
                    lambda x: x.actions.flatten(action), deadline
                )
                await self._call("override", {}, arrays, deadline)

    async def end(self, final_observation: Any = None, truncated: bool = False) -> None:
        if not self._is_recorded():
            return
        deadline = self._session.deadline()
        arrays: Mapping[str, Array] = {}
        if final_observation is not None:
            arrays, _ = await self._session.flatten(
                lambda layout: one_observation(layout, final_observation), deadline
            )
        await self._call("end", {"truncated": bool(truncated)}, arrays, deadline)

    async def abort(self, discard: bool = False) -> None:
        if self._given_up_after is None:
            await self._call("abort", {"discard": bool(discard)})

    def _leave(self) -> None:
        self._stop("leave")

    async def _act(self, observation: Any, deterministic: bool, mask: Any) -> Any:
        deadline = self._session.deadline()
        with self._giving_up_if_unanswered():
            arrays, description = await self._session.flatten(
                lambda layout: one_observation(layout, observation, mask), deadline
            )
            reply = await self._call("act", {"deterministic": deterministic}, arrays, deadline)
        return description.layout.actions.nest(reply.arrays, single=True)

    def _is_recorded(self) -> bool:
        if self._given_up_after is not None and not self._session.has_fallback:
            raise EpisodeError(
                "the episode was aborted when a call of it was cancelled or got no answer; "
                "start a new one"
            )
        return self._given_up_after is None

    @contextmanager
    def _giving_up_if_unanswered(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, asyncio.CancelledError):
            self._give_up()
            raise
        except OverloadedError:  # which had no effect, so it matters only if it isn't raised
            if self._session.has_fallback:
                self._give_up()
            raise

    def _tolerating(self) -> suppress:
        return suppress(*(UNSERVED if self._session.has_fallback else ()))

    def _give_up(self) -> None:
        self._given_up_after = self._decisions
        self._stop("abort")

    def _stop(self, kind: str) -> None:
        if self._active:
            self._active = False
            self._session.line.post(kind, {"episode": self._key})

    async def _call(
        self,
        kind: str,
        fields: Mapping[str, Any],
        arrays: Mapping[str, Array] | None = None,
        deadline: float | None = None,
    ) -> Message:
        session, fields = self._session, {"episode": self._key, **fields}
        reply = await session.line.call(kind, fields, arrays or {}, deadline or session.deadline())
        if self._given_up_after is None:
            self._note(reply.fields)
        return succeeded(reply)

    def _note(self, status: Mapping[str, Any]) -> None:
        self._active = status.get("active", self._active)
        if "step" in status:
            self._context = EpisodeContext(status["step"], status["log_prob"], status["version"])

    @property
    def _decisions(self) -> int:
        return decisions(self._context)

    def _count(self, log_prob: float, version: int) -> None:
        self._context = EpisodeContext(self._decisions, log_prob, version)
