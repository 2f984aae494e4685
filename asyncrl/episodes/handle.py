"""The calls that an application makes on an episode, wherever that is kept."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asyncrl.episodes.story import EpisodeContext
from asyncrl.episodes.terms import USUAL_TTL, Terms


class Episode(ABC):
    """A handle that can span requests. docs/episodes.md describes each member."""

    id: str | None

    @property
    @abstractmethod
    def active(self) -> bool:
        """Whether it can still act."""

    @property
    @abstractmethod
    def context(self) -> EpisodeContext | None:
        """The step, log-probability and policy version of its latest decision."""

    @abstractmethod
    async def act(
        self, observation: Any, deterministic: bool = False, *, action_mask: Any = None
    ) -> Any:
        """The action for its next observation."""

    @abstractmethod
    async def reward(self, reward: float, step: int | None = None, *, final: bool = True) -> None:
        """Add to the reward of a decision, by default the latest. Unless `final`, more may come."""

    @abstractmethod
    async def override(self, action: Any) -> None:
        """Say that this action was taken in place of the latest one."""

    @abstractmethod
    async def end(self, final_observation: Any = None, truncated: bool = False) -> None:
        """End it. Decisions that have no reward yet go on waiting for one."""

    @abstractmethod
    async def abort(self, discard: bool = False) -> None:
        """Stop it, keeping its completed steps unless told to `discard` them."""

    @abstractmethod
    def _leave(self) -> None:
        """Let it expire now."""


class EpisodeHost(ABC):
    """What a trainer and a client of one have in common."""

    async def start_episode(
        self,
        *,
        id: str | None = None,
        ttl: float = USUAL_TTL,
        default_reward: float | None = None,
        reward_wait: float | None = None,
        record: bool = True,
    ) -> Episode:
        """A new episode, which expires after `ttl` seconds without a call."""
        return await self._start(Terms(id, ttl, default_reward, reward_wait, record))

    @asynccontextmanager
    async def episode(
        self,
        *,
        id: str | None = None,
        ttl: float = USUAL_TTL,
        default_reward: float | None = None,
        reward_wait: float | None = None,
        record: bool = True,
    ) -> AsyncIterator[Episode]:
        """`start_episode`, for one that also expires when the block is left."""
        episode = await self._start(Terms(id, ttl, default_reward, reward_wait, record))
        try:
            yield episode
        finally:
            episode._leave()

    @abstractmethod
    async def find_episode(self, id: str) -> Episode:
        """The newest episode with this id, while it is active or waits for a reward."""

    @abstractmethod
    async def _start(self, terms: Terms) -> Episode: ...
