"""The learner's end of the protocol, as a state machine with no I/O. See docs/protocol.md."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from asyncrl.arrays import Array
from asyncrl.wire.codec import Message
from asyncrl.wire.relays import Relays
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
    granted: dict[str, object] | None = None  # the last grant; None when one is owed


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
        self.served = -1  # the highest that has left here, or any learner of its group
        self._chunks: list[Message] = []
        self._relays = Relays()
        self._streams: dict[
            bytes, set[int]
        ] = {}  # of each peer, that are neither closed nor truncated
        # Among several learners, a new peer's hello waits here until the others have let it go.
        self.strangers: dict[bytes, Message] | None = None

    @property
    def marks(self) -> dict[bytes, int]:
        """The last sequence number that was taken from each peer."""
        return self._marks | {identity: peer.received for identity, peer in self._peers.items()}

    def hears(self, identity: bytes) -> bool:
        return identity in self._peers

    def inherit(self, marks: Mapping[bytes, int]) -> None:
        """Take nothing again that an earlier learner, or another one, has had."""
        for identity, mark in marks.items():
            if identity not in self._peers:
                self._marks[identity] = max(self._marks.pop(identity, 0), mark)
        while len(self._marks) > MOST_MARKS:
            del self._marks[next(iter(self._marks))]

    def dismiss(self, identity: bytes) -> None:
        """Forget a peer that has died, and what it may have sent last."""
        self.release(identity)
        self._dismissed.add(identity)

    def release(self, identity: bytes) -> int:
        """Expect no more of a peer's streams. Returns its mark."""
        self.shelve(identity)
        if streams := self._streams.pop(identity, None):
            self._on_closed(np.array(sorted(streams)))
        return self._marks.get(identity, 0)

    def shelve(self, identity: bytes) -> None:
        """Give a silent peer's credit to the others. It may come back."""
        if (peer := self._peers.pop(identity, None)) is not None:
            self._heard.pop(identity, None)
            self._relays.forget(identity)
            self.inherit({identity: peer.received})
            self.envs -= peer.envs

    def welcome(self, identity: bytes, first: Message) -> None:
        """Hear a new peer from now on."""
        if identity not in self._dismissed:
            self._peers[identity] = _Peer(received=self._marks.pop(identity, 0))
            self.receive(identity, first)

    def publish(self, state: PolicyState) -> None:
        """Set the weights that the next `answer` serves. Their arrays must never change."""
        self._version, self._chunks = state.version, to_chunks(state)
        self._relays.note_weights(state.version, self._chunks[0]["size"])

    def receive(self, sender: bytes, message: Message) -> None:
        if (peer := self._peers.get(sender)) is None:
            if self.strangers is None:
                self.welcome(sender, message)
            elif message.kind == "hello":
                self.strangers[sender] = message
            return
        self._heard[sender] = peer
        if message.kind in ("hello", "pull"):
            if not peer.pull and message["version"] > self.served:
                self.newest_elsewhere = max(self.newest_elsewhere, message["version"])
            peer.version, peer.pull = message["version"], message["pull"]
        if message.kind == "hello":
            self.envs, peer.envs = self.envs + message["envs"] - peer.envs, message["envs"]
            self.has_episodes |= bool(message.fields.get("episodes"))
            # What an earlier learner acknowledged is gone, whether or not this one has it.
            peer.received = max(peer.received, message["acknowledged"])
            peer.resend = message["sent"] > peer.received
            peer.granted = None
            self._relays.note_hello(sender, message)
        elif message.kind in ("segments", "closed") and message["sequence"] == peer.received + 1:
            streams = message.arrays.get("stream", np.zeros(0)).ravel()
            own = self._streams.setdefault(sender, set())
            if message.kind == "closed":
                self._on_closed(streams)
                own.difference_update(streams.tolist())
            else:
                self._on_segments(segments := Segments.checked(dict(message.arrays)))
                is_over = dict(zip(streams.tolist(), segments.truncated.tolist(), strict=True))
                own.update(is_over)
                own.difference_update(compress(is_over, is_over.values()))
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
            source, is_served = self._relays.source(identity)
            if is_served and peer.pull > peer.answered and self._version > peer.version:
                peer.answered, self.served = peer.pull, self._version
                for chunk in self._chunks:
                    self._send(chunk, identity)
            grant: dict[str, object] = {
                "received": peer.received,
                "resend": peer.resend,
                "credit": math.ceil(max(credit, 0) * peer.envs / envs),
                "rollout_length": rollout_length,
                "source": source,
            }
            if grant != peer.granted:
                context = {"answered": peer.answered, "version": self._version}
                self._send(Message("grant", grant | context), identity)
                peer.resend = False
                peer.granted = grant | {"resend": False}
