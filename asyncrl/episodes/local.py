"""The handle of an episode that is kept in this process."""

from typing import Any

from asyncrl.episodes.arguments import checked_reward, one_observation
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.handle import Episode
from asyncrl.episodes.story import EpisodeContext, Story


class LocalEpisode(Episode):
    def __init__(self, desk: Desk, story: Story) -> None:
        self.id = story.terms.id
        self._desk = desk
        self._story = story

    @property
    def active(self) -> bool:
        return self._story.is_active and not self._desk.is_closed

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
