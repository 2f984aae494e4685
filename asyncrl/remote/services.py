"""What each kind of request does. See docs/protocol.md."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from asyncrl.arrays import Array
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE
from asyncrl.episodes.arguments import checked_reward
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.story import Story
from asyncrl.episodes.terms import Terms
from asyncrl.errors import EpisodeError, require_one_of
from asyncrl.models.samplers import STEERING
from asyncrl.remote.description import Description
from asyncrl.serving.runner import Rows
from asyncrl.wire.codec import Message

Reply = tuple[Mapping[str, Any], Mapping[str, Array]]  # fields and arrays

CHANGES = frozenset({"start", "act", "reward", "override", "end", "abort", "leave", "confirm"})
TERMS = [field.name for field in fields(Terms)]


class Services:
    """All that a client can ask for. None of it sets weights or steers the trainer."""

    def __init__(self, desk: Desk, description: Description, records: bool) -> None:
        self._desk = desk
        self._layout = desk.layout
        self._description = description
        self._described = description.to_arrays()
        self._records = records
        self.by_kind: dict[str, Callable[[Message], Awaitable[Reply]]] = {
            kind: getattr(self, f"_{kind}")
            for kind in ("describe", "action", "forward", "find", *CHANGES)
        }

    def is_active(self, request: Message) -> bool:
        story = self._desk.books.open.get(request.fields.get("episode", 0))
        return story is not None and story.ending is None

    async def _describe(self, request: Message) -> Reply:
        return {}, self._described

    async def _action(self, request: Message) -> Reply:
        inputs = self._layout.complete(self._fields(request))
        rows, span = await self._desk.policy.ask(inputs, not _flag(request, "deterministic"))
        arrays = self._layout.actions.fields_of(rows.samples[span])
        return _with_context(rows, span, arrays | {"log_prob": rows.log_probs[span]})

    async def _forward(self, request: Message) -> Reply:
        inputs = self._layout.complete(self._fields(request))
        rows, span = await self._desk.policy.ask(inputs, False)
        weights = self._desk.policy.runner.policy.weights
        steering = {name: weights[name] for name in STEERING if name in weights}
        return _with_context(rows, span, steering | {"parameters": rows.parameters[span]})

    async def _start(self, request: Message) -> Reply:
        terms = Terms(**{name: request.fields[name] for name in TERMS if name in request.fields})
        key = request["episode"] if "episode" in request.fields else None
        story = self._desk.start(terms if self._records else replace(terms, record=False), key)
        return _status(story), {}

    async def _find(self, request: Message) -> Reply:
        return _status(self._desk.find(request.fields.get("id"))), {}

    async def _act(self, request: Message) -> Reply:
        story, inputs = self._story(request), self._fields(request)
        rows, mine = await self._desk.act(story, inputs, _flag(request, "deterministic"))
        return _status(story), self._layout.actions.fields_of(rows.samples[mine : mine + 1])

    async def _reward(self, request: Message) -> Reply:
        story, given = self._story(request), request.fields
        reward, step = checked_reward(given.get("reward"), given.get("step"))
        story.reward(reward, step, _flag(request, "final", True))
        return _status(story), {}

    async def _override(self, request: Message) -> Reply:
        self._desk.override(story := self._story(request), request.arrays)
        return _status(story), {}

    async def _end(self, request: Message) -> Reply:
        story, final = self._story(request), self._fields(request) if request.arrays else None
        self._desk.end(story, final, _flag(request, "truncated"))
        return _status(story), {}

    async def _abort(self, request: Message) -> Reply:
        if self.is_active(request):
            self._story(request).abort(_flag(request, "discard"))
        return {"active": False}, {}

    async def _leave(self, request: Message) -> Reply:
        if self.is_active(request):
            self._story(request).leave()
        return {"active": False}, {}

    async def _confirm(self, request: Message) -> Reply:
        return {}, {}  # its `answered` has done the work

    def _fields(self, request: Message) -> Fields:
        inputs = self._layout.receive(request.arrays)
        self._description.require_within_limits(inputs)
        return inputs

    def _story(self, request: Message) -> Story:
        if (story := self._desk.books.open.get(request["episode"])) is None:
            raise EpisodeError(
                "the episode has ended or expired and takes no more rewards, or was lost in a crash"
            )
        story.catch_up()
        return story


def _flag(request: Message, name: str, default: bool = False) -> bool:
    if type(value := request.fields.get(name, default)) is not bool:
        require_one_of(name, value, (True, False))
    return bool(value)


def _with_context(rows: Rows, span: slice, arrays: dict[str, Array]) -> Reply:
    if rows.state is not None:
        arrays[STATE] = rows.state[span]
    return {"version": rows.version}, arrays


def _status(story: Story) -> dict[str, Any]:
    status = {"episode": story.key, "active": story.ending is None}
    return status if story.context is None else status | story.context._asdict()
