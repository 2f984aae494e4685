"""The learner's end of the protocol, as a state machine with no I/O. See docs/protocol.md."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from asyncrl.arrays import Array
from asyncrl.wire.codec import Message
from asyncrl.wire.segments import Segments
from asyncrl.wire.weights import PolicyState, to_chunks

FEW_PEERS = 16
MOST_MARKS = 10_000  # of peers that have gone silent; the longest silent is forgotten


@dataclass
class _Peer:
    envs: int = 0
    received: int = 0  # every message up to this sequence number, once
    resend: bool = False
    version: int = -1  # of the weights that it holds
    pull: int = 0  # its latest request for newer ones
    answered: int = 0
    granted: dict[str, int] | None = None  # the last grant; None when one is owed


class Hub:
    """Takes in each peer's segments exactly once, shares out credit and serves weights."""

    def __init__(
        self,
        send: Callable[[Message, bytes], bool],
        on_segments: Callable[[Segments], None],
        on_closed: Callable[[Array], None] = lambda streams: None,
    ) -> None:
        self._send = send
        self._on_segments = on_segments
        self._on_closed = on_closed
        self._peers: dict[bytes, _Peer] = {}
        self.envs = 0
        self.has_episodes = False  # whether an application sets the pace of some steps
        self._heard: dict[bytes, _Peer] = {}  # since the last answer
        self._offer = (0, 0, -1)  # the credit, rollout length and version of that answer
        self._marks: dict[bytes, int] = {}  # of peers that were an earlier learner's
        self._dismissed: set[bytes] = set()
        self.newest_elsewhere = -1  # the highest version that a peer came with
        self._version = -1
        self._served = -1  # the highest that has left here
        self._chunks: list[Message] = []

    @property
    def marks(self) -> dict[bytes, int]:
        """The last sequence number that was taken from each peer."""
        return self._marks | {identity: peer.received for identity, peer in self._peers.items()}

    def inherit(self, marks: Mapping[bytes, int]) -> None:
        """Take nothing again that an earlier learner had. Call this before any message."""
        self._marks = dict(marks)

    def dismiss(self, identity: bytes) -> None:
        """Forget a peer that has died, and what it may have sent last."""
        self.shelve(identity)
        self._dismissed.add(identity)

    def shelve(self, identity: bytes) -> None:
        """Give a silent peer's credit to the others. It may come back."""
        if (peer := self._peers.pop(identity, None)) is not None:
            self._heard.pop(identity, None)
            self._marks[identity] = peer.received
            self.envs -= peer.envs
        if len(self._marks) > MOST_MARKS:
            del self._marks[next(iter(self._marks))]

    def publish(self, state: PolicyState) -> None:
        """Set the weights that the next `answer` serves. Their arrays must never change."""
        self._version, self._chunks = state.version, to_chunks(state)

    def receive(self, sender: bytes, message: Message) -> None:
        if sender in self._dismissed:
            return
        if (peer := self._peers.get(sender)) is None:
            peer = self._peers[sender] = _Peer(received=self._marks.pop(sender, 0))
        self._heard[sender] = peer
        if message.kind in ("hello", "pull"):
            if not peer.pull and message["version"] > self._served:
                self.newest_elsewhere = max(self.newest_elsewhere, message["version"])
            peer.version, peer.pull = message["version"], message["pull"]
        if message.kind == "hello":
            self.envs, peer.envs = self.envs + message["envs"] - peer.envs, message["envs"]
            self.has_episodes |= bool(message.fields.get("episodes"))
            # What an earlier learner acknowledged is gone, whether or not this one has it.
            peer.received = max(peer.received, message["acknowledged"])
            peer.resend = message["sent"] > peer.received
            peer.granted = None
        elif message.kind in ("segments", "closed") and message["sequence"] == peer.received + 1:
            if message.kind == "closed":
                self._on_closed(message.arrays.get("stream", np.zeros(0)).ravel())
            else:
                self._on_segments(Segments.checked(dict(message.arrays)))
            peer.received += 1

    def answer(self, credit: int, rollout_length: int) -> None:
        """Tell each peer what is new to it. Weights go first, so that credit is spent on them.

        Credit falls with every message. Among many peers, each hears of that only when it next
        speaks, or the work would grow with the square of their number.
        """
        envs, before = max(self.envs, 1), self._offer
        self._offer = credit, rollout_length, self._version
        is_news = credit > before[0] or self._offer[1:] != before[1:]
        peers = self._peers if is_news or len(self._peers) <= FEW_PEERS else self._heard
        self._heard = {}
        for identity, peer in peers.items():
            if peer.pull > peer.answered and self._version > peer.version:
                peer.answered, self._served = peer.pull, self._version
                for chunk in self._chunks:
                    self._send(chunk, identity)
            grant = {
                "received": peer.received,
                "resend": peer.resend,
                "credit": math.ceil(max(credit, 0) * peer.envs / envs),
                "rollout_length": rollout_length,
            }
            if grant != peer.granted:
                context = {"answered": peer.answered, "version": self._version}
                self._send(Message("grant", grant | context), identity)
                peer.resend = False
                peer.granted = grant | {"resend": False}
