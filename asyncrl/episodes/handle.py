"""The calls that an application makes on an episode, wherever that is kept."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from asyncrl.envs.board import one_number
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import Layout
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.story import EpisodeContext, Story
from asyncrl.episodes.terms import LARGEST_REWARD, USUAL_TTL, Terms
from asyncrl.errors import ObservationError, require_int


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


class LocalEpisode(Episode):
    def __init__(self, desk: Desk, story: Story) -> None:
        self.id = story.terms.id
        self._desk = desk
        self._story = story

    @property
    def active(self) -> bool:
        story, desk = self._story, self._desk
        return story.ending is None and desk.books.now < story.expires and not desk.is_closed

    @property
    def context(self) -> EpisodeContext | None:
        return self._story.context

    async def act(
        self, observation: Any, deterministic: bool = False, *, action_mask: Any = None
    ) -> Any:
        fields = one_observation(self._desk.layout, observation, action_mask)
        rows, mine = await self._desk.act(self._story, fields, deterministic)
        return rows.actions[mine]

    async def reward(self, reward: float, step: int | None = None, *, final: bool = True) -> None:
        self._desk.require_open()
        self._story.reward(*checked_reward(reward, step), bool(final))

    async def override(self, action: Any) -> None:
        self._desk.override(self._story, self._desk.layout.actions.flatten(action))

    async def end(self, final_observation: Any = None, truncated: bool = False) -> None:
        fields = None
        if final_observation is not None:
            fields = one_observation(self._desk.layout, final_observation)
        self._desk.end(self._story, fields, bool(truncated))

    async def abort(self, discard: bool = False) -> None:
        self._desk.require_open()
        self._story.catch_up()
        self._story.abort(discard)

    def _leave(self) -> None:
        if not self._desk.is_closed:
            self._story.leave()


def one_observation(layout: Layout, observation: Any, mask: Any = None) -> Fields:
    fields, single = layout.flatten(observation, mask, None)
    if not single:
        raise ObservationError("an episode takes one observation at a time, not a batch")
    return fields


def checked_reward(reward: object, step: Any) -> tuple[float, int | None]:
    number = math.nan
    if type(reward) is float:
        number = reward
    else:
        with suppress(ObservationError, OverflowError):
            number = one_number("reward", reward)
    if not abs(number) <= LARGEST_REWARD:
        raise ObservationError(
            f"a reward must be one finite number, within {LARGEST_REWARD:g}, not {reward!r:.80}"
        )
    if step is not None:
        require_int("step", step, 0)
    return number, None if step is None else int(step)
