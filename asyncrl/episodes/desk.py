"""Where episodes are started, found and decided for."""

import secrets
from collections.abc import Mapping
from typing import Any

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields, rows_of
from asyncrl.envs.layout import STATE
from asyncrl.episodes.books import Books
from asyncrl.episodes.story import Story
from asyncrl.episodes.terms import Terms, require_id
from asyncrl.errors import (
    EpisodeError,
    ObservationError,
    OverloadedError,
    SettingsError,
    UsageError,
)
from asyncrl.options import Limits
from asyncrl.serving.async_policy import OwnPolicy
from asyncrl.serving.runner import Rows

USUAL_HELD_STEPS, USUAL_HELD_BYTES = 100_000, 1 << 28
KEY_BITS = 52  # which any language's numbers hold


def new_key() -> int:
    return 1 + secrets.randbits(KEY_BITS)


class Desk:
    """Takes flat fields, so that local and remote callers share every check."""

    def __init__(self, policy: OwnPolicy, limits: Limits, refusal: str | None = None) -> None:
        """`refusal` says why no episode can be recorded, if none can."""
        self.policy = policy
        self.layout = policy.runner.policy.layout
        usual = max(min(USUAL_HELD_STEPS, USUAL_HELD_BYTES // self.layout.bytes), 1)
        self.books = Books[Story](limits.held_steps or usual, limits.batch_wait)
        self.is_closed = False
        self._most = limits.open_episodes
        self._refusal = refusal

    def start(self, terms: Terms, key: int | None = None) -> Story:
        self.require_open()
        if terms.record and self._refusal:
            raise UsageError(f"{self._refusal}, so its episodes need record=False")
        books = self.books
        if terms.id is not None and (namesake := books.named.get(terms.id)) is not None:
            namesake.catch_up()
            if namesake.ending is None:
                raise EpisodeError(f"{namesake.name} is active already; find it, or end it first")
        if len(books.open) >= self._most:
            raise OverloadedError(
                f"{self._most:,} episodes are open; end them sooner, lower their ttl, "
                "or raise Limits(open_episodes=)"
            )
        if key is not None and (key in books.open or not 0 < key <= 1 << KEY_BITS):
            raise SettingsError(f"a new episode's number must be unused, from 1 to 2^{KEY_BITS}")
        story = Story(key or new_key(), terms, books)
        story.register()
        story.review()
        return story

    def find(self, id: Any) -> Story:
        self.require_open()
        require_id(id)
        if id in self.books.named:
            self.books.named[id].catch_up()
        if id not in self.books.named:
            raise EpisodeError(f"episode {id!r} was never started, or is over and has its rewards")
        return self.books.named[id]

    async def act(self, story: Story, fields: Fields, deterministic: bool) -> tuple[Rows, int]:
        """The batch that decided, and this decision's row in it."""
        self.require_open()
        story.touch()
        if MASK in fields and story.terms.record and not self.layout.spaces.masked:
            raise ObservationError(
                f"this trainer records no {MASK}; give it asyncrl.Spaces(..., masked=True)"
            )
        row = self.layout.pack(self.layout.complete(self._with_state(story, fields)))
        with story.deciding():
            rows, span = await self.policy.ask(fields, not deterministic)
        self.require_open()
        story.touch()
        mine = span.start
        # Copies, because a view would keep the whole batch.
        story.state = None if rows.state is None else rows.state[mine].copy()
        sample, log_prob = rows.samples[mine].copy(), float(rows.log_probs[mine])
        story.decide(row, sample, log_prob, rows.version, not deterministic)
        return rows, mine

    def override(self, story: Story, action: Mapping[str, Array]) -> None:
        self.require_open()
        story.override(self.layout.actions.to_sample(action))

    def end(self, story: Story, fields: Fields | None, truncated: bool) -> None:
        self.require_open()
        story.touch()
        if fields is None and truncated:
            raise SettingsError("a truncated episode needs its final observation to bootstrap from")
        reached = None
        if fields is not None:
            self.layout.observation.require_usable(fields)
            reached = self.layout.pack(self._with_state(story, fields))
        story.end(reached, truncated)

    def abort_all(self, discard: bool) -> int:
        """Abort the active episodes, and say how many there were."""
        self.require_open()
        active = [story for story in self.books.open.values() if story.ending is None]
        for story in active:
            story.abort(discard)
        return len(active)

    def close(self) -> None:
        """Freeze every episode as it is."""
        self.is_closed = True
        for story in (*self.books.open.values(), *self.books.holding):
            story.alarm.silence()

    def require_open(self) -> None:
        if self.is_closed:
            raise UsageError("the trainer is closed; with a run_dir, the next one has its episodes")

    def _with_state(self, story: Story, fields: Fields) -> Fields:
        if rows_of(fields) != 1 or STATE in fields:
            raise ObservationError("an episode takes one observation, and keeps its own state")
        if story.state is not None:
            fields[STATE] = story.state[None]
        return fields
