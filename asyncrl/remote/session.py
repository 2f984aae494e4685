"""What a client and its episodes share: the line, the server's description and the fallback."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.adapters import resolved
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE, Layout
from asyncrl.errors import ObservationError, OverloadedError, UnavailableError, UsageError
from asyncrl.remote.description import Description
from asyncrl.remote.line import Line, succeeded
from asyncrl.serving.async_policy import Context, Decision, Distribution
from asyncrl.wire.codec import Message

T = TypeVar("T")

FALLBACK_VERSION = -1
UNSERVED = (UnavailableError, OverloadedError)


class Session:
    def __init__(self, line: Line, timeout: float, fallback: Any) -> None:
        self.line = line
        self.timeout = timeout
        self.has_fallback = fallback is not None
        self.is_open = False
        self._fallback = fallback
        self._description: Description | None = None
        self._is_doubted = False

    def deadline(self) -> float:
        """Of a call that begins now."""
        if not self.is_open:
            raise UsageError("the client is not open; use `async with asyncrl.connect(...)`")
        return time.monotonic() + self.timeout

    async def flatten(self, make: Callable[[Layout], T], deadline: float) -> tuple[T, Description]:
        """Arguments that don't fit may fit a server that has been restarted, so it is asked."""
        if self._description is None or self._is_doubted:
            reply = succeeded(await self.line.call("describe", {}, {}, deadline))
            self._description, self._is_doubted = Description.from_reply(reply), False
        try:
            return make(self._description.layout), self._description
        except ObservationError:
            self._is_doubted = True
            raise

    async def action(self, observation: Any, greedy: bool, state: Any, mask: Any) -> Decision:
        try:
            reply, layout, single = await self._ask(
                "action", {"deterministic": bool(greedy)}, observation, mask, state
            )
        except UNSERVED as error:
            action = await self.fall_back(observation, mask, error)
            return Decision(action, Context(math.nan, FALLBACK_VERSION, state))
        log_probs = reply.arrays["log_prob"]
        log_prob = float(log_probs[0]) if single else log_probs.copy()
        context = Context(log_prob, reply["version"], _own(reply.arrays, STATE, single))
        return Decision(layout.actions.nest(reply.arrays, single), context)

    async def forward(self, observation: Any, state: Any, mask: Any) -> Distribution:
        reply, _, single = await self._ask("forward", {}, observation, mask, state)
        parameters = _own(reply.arrays, "parameters", single)
        return Distribution(parameters, reply["version"], _own(reply.arrays, STATE, single))

    async def fall_back(self, observation: Any, mask: Any, error: Exception) -> Any:
        if callable(self._fallback):
            options = {} if mask is None else {"action_mask": mask}
            return await resolved(self._fallback(observation, **options))
        known = self._description
        if not self.has_fallback or (known and known.layout.observation.batch_of(observation)):
            raise error
        return self._fallback

    async def _ask(
        self, kind: str, fields: Mapping[str, Any], observation: Any, mask: Any, state: Any
    ) -> tuple[Message, Layout, bool]:
        def flatten(layout: Layout) -> tuple[Fields, bool]:
            return layout.flatten(observation, mask, state)

        deadline = self.deadline()
        (arrays, single), description = await self.flatten(flatten, deadline)
        description.require_within_limits(arrays)
        reply = await self.line.call(kind, fields, arrays, deadline)
        return succeeded(reply), description.layout, single


def _own(arrays: Mapping[str, Array], name: str, single: bool) -> Any:
    return np.array(arrays[name][0] if single else arrays[name]) if name in arrays else None
