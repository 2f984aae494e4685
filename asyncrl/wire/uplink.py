"""The actors' end of the protocol, as a state machine with no I/O. See docs/protocol.md."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from asyncrl.arrays import Array
from asyncrl.wire.codec import Message
from asyncrl.wire.segments import SegmentQueue, Segments
from asyncrl.wire.weights import Assembler, PolicyState

MESSAGE_BYTES = 1 << 23  # a message holds about this much, or a single step
MESSAGES_PER_CREDIT = 6  # fewer would keep steps from the learner; more would only cost time


class Uplink:
    """Keeps segments until the learner has them, and pulls the newest weights."""

    def __init__(
        self, send: Callable[[Message], bool], on_weights: Callable[[PolicyState], None] | None
    ) -> None:
        """Without `on_weights`, it asks for none."""
        self._send = send
        self._on_weights = on_weights
        self.envs = 0  # how many this end runs, for the learner's plan
        self.holding = False  # while true, no new segments leave
        self.lockstep = False  # send at once; spend credit only on the weights that it came with
        self.has_episodes = False  # whether its steps are an application's
        self.is_serving = False  # whether the weights are in use even with no envs
        self.is_relay = False
        self.whereabouts: dict[str, str] = {}  # its `machine`, and where it could be a `relay`
        self.source = ""  # the relay that the learner has chosen for it
        self.version = -1
        self._newest = -1  # the learner's version, as of the last grant
        self.rollout_length = 0  # the learner's choice; 0 until it has answered
        self.credit = 0
        self._queue = SegmentQueue()
        self._steps_per_message = 1
        self._unacknowledged: deque[Message] = deque()
        self.unacknowledged_steps = 0
        self._sequence = 0
        self._closed: list[int] = []  # streams, until that is sent
        self._pull = int(on_weights is not None)
        self._assembler = Assembler()

    @property
    def steps(self) -> int:
        """The steps that the learner isn't known to have."""
        return self._queue.steps + self.unacknowledged_steps

    @property
    def is_eager(self) -> bool:
        """Whether it asks for newer weights at once. Otherwise, the next hello is soon enough."""
        return bool(self.envs or self.is_serving or self.is_relay)

    @property
    def has_credit(self) -> bool:
        return self.steps < self.credit and not (self.lockstep and self.version < self._newest)

    def put(self, segments: Segments) -> None:
        self._queue.put(segments)
        step_bytes = 2 * segments.observation[0].nbytes + segments.action[0].nbytes + 64
        self._steps_per_message = max(1, MESSAGE_BYTES // step_bytes)
        self.send_due()

    def close(self, streams: Iterable[int]) -> None:
        """Say that these streams have ended, which their last segments may not show."""
        self._closed.extend(streams)

    def send_due(self) -> None:
        enough = self._queue.steps * MESSAGES_PER_CREDIT >= self.credit
        if not self.holding and (enough or self.lockstep or not self.has_credit):
            self.send_all()

    def send_all(self) -> None:
        while self._queue.steps:
            segments = self._queue.take(min(self._queue.steps, self._steps_per_message))
            self._post("segments", len(segments), vars(segments))
        if self._closed:
            self._post("closed", 0, {"stream": np.array(self._closed)})
            self._closed = []

    def hello(self) -> bool:
        """State this end's position. Repeating it is what repairs lost messages."""
        fields = {
            "envs": self.envs,
            "sent": self._sequence,
            "acknowledged": self._sequence - len(self._unacknowledged),
            "version": self.version,
            "pull": self._pull,
            "episodes": self.has_episodes,
        }
        return self._send(Message("hello", fields | self.whereabouts))

    def receive(self, message: Message) -> None:
        if message.kind == "grant":
            self._take_grant(message)
        elif message.kind == "weights" and (state := self._assembler.add(message)) is not None:
            self.adopt(state)

    def adopt(self, state: PolicyState) -> None:
        if self._on_weights is not None and state.version > self.version:
            self.version = state.version
            self._on_weights(state)
            self._pull_again()

    def _post(self, kind: str, steps: int, arrays: Mapping[str, Array]) -> None:
        self._sequence += 1
        message = Message(kind, {"sequence": self._sequence, "steps": steps}, arrays)
        self._unacknowledged.append(message)
        self.unacknowledged_steps += steps
        self._send(message)

    def _take_grant(self, grant: Message) -> None:
        while self._unacknowledged and self._unacknowledged[0]["sequence"] <= grant["received"]:
            self.unacknowledged_steps -= self._unacknowledged.popleft()["steps"]
        self.credit, self._newest = grant["credit"], grant["version"]
        self.rollout_length = grant["rollout_length"]
        self.source = str(grant.fields.get("source", ""))
        if grant["resend"]:
            for message in self._unacknowledged:
                self._send(message)
        if grant["answered"] == self._pull > 0:  # the weights went before this, and never came
            self._pull_again()
        self.send_due()

    def _pull_again(self) -> None:
        self._pull += 1
        if self.is_eager:
            self._send(Message("pull", {"version": self.version, "pull": self._pull}))
