"""The learner's socket for actors that no trainer started. See docs/clusters.md."""

import time
from collections import deque
from dataclasses import replace

import numpy as np

from asyncrl.arrays import Array, every
from asyncrl.envs.layout import Layout
from asyncrl.errors import ObservationError, ProtocolError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.intake import Intake
from asyncrl.reporting.stats import RECENT_EPISODES, CrewReport
from asyncrl.wire.codec import Message, as_json
from asyncrl.wire.hub import Hub
from asyncrl.wire.segments import Segments
from asyncrl.wire.socket import Socket
from asyncrl.wire.visits import SILENCE_SECONDS, is_name

GONE_SECONDS = 300.0  # of silence, after which an actor's episodes count as cut short


class Door:
    """Their steps are counted as they arrive, since nothing can be asked of those who hold more."""

    def __init__(self, socket: Socket, hub: Hub, intake: Intake, config: LearnerConfig) -> None:
        self.socket = socket
        self._hub = hub
        self._intake = intake
        self._layout = config.model.layout(config.spaces)
        arrays: dict[str, Array] = {}
        setup = config.spaces.describe(arrays) | {"model": config.model.describe()}
        self._setup = Message("setup", {}, arrays | as_json(setup))
        self._heard: dict[bytes, float] = {}  # the longest silent first
        self._silent: dict[bytes, float] = {}
        self.learners: list[str] = []  # the addresses of all doors, where there are several
        self._actors: dict[bytes, int] = {}
        self._counts = CrewReport()
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)

    def drain(self) -> None:
        if self.socket.drain(self._receive):
            return  # those that seem silent may be among the unread
        since = time.monotonic() - SILENCE_SECONDS
        while self._heard and self._heard[name := next(iter(self._heard))] < since:
            self._silent[name] = self._heard.pop(name)
            self._actors.pop(name, None)
            self._hub.shelve(name)
        while (
            self._silent and self._silent[name := next(iter(self._silent))] < since - GONE_SECONDS
        ):
            del self._silent[name]
            self._hub.release(name)

    def report(self) -> CrewReport:
        """Of all of them together."""
        actors = sum(count for name, count in self._actors.items() if self._hub.hears(name))
        return replace(self._counts, actors=actors, recent_returns=list(self._returns))

    def _receive(self, sender: bytes, message: Message) -> None:
        if message.kind == "setup":
            self.socket.send(self._setup, sender)
        elif is_name(sender):
            self._heard.pop(sender, None)
            self._silent.pop(sender, None)
            self._heard[sender] = time.monotonic()
            if message.kind == "report":
                self._note(sender, message)
                if len(self.learners) > 1:
                    listing = Message("learners", {"addresses": "\n".join(self.learners)})
                    self.socket.send(listing, sender)
            else:
                self._take(sender, message)

    def _note(self, sender: bytes, report: Message) -> None:
        returns, counts = report.arrays.get("returns", np.zeros(0)).ravel(), self._counts
        self._actors[sender] = report["actors"]
        episodes, rebuilds = report["episodes"], report["rebuilds"]
        self._returns.extend(
            returns[np.isfinite(returns)][-RECENT_EPISODES:].astype(float).tolist()
        )
        self._counts = replace(
            counts, episodes=counts.episodes + episodes, rebuilds=counts.rebuilds + rebuilds
        )

    def _take(self, sender: bytes, message: Message) -> None:
        if message.kind == "segments":
            _require_fitting(Segments.checked(dict(message.arrays)), self._layout)
        before = self._intake.steps
        self._hub.receive(sender, message)
        if arrived := self._intake.steps - before:
            self._counts = replace(self._counts, steps=self._counts.steps + arrived)


def _require_fitting(segments: Segments, layout: Layout) -> None:
    """An actor that was set up for an earlier learner's spaces must not end this one's run."""
    row, actions = (layout.shape, layout.dtype), layout.actions
    kinds = {"observation": row, "next_observation": row}
    kinds["action"] = actions.sample_shape, actions.sample_dtype
    for name, kind in kinds.items():
        if (getattr(segments, name).shape[1:], getattr(segments, name).dtype) != kind:
            raise ProtocolError(f"the {name} of some segments doesn't fit this learner's spaces")
    try:
        for rows in (segments.observation, segments.next_observation):
            layout.require_usable(rows, ended=True)
    except ObservationError as error:
        raise ProtocolError(str(error)) from error
    if not every(np.isfinite(segments.reward)):
        raise ProtocolError("a reward of some segments is not finite")
