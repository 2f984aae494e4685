"""The replies that a server remembers, so that a repeated request has no second effect."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from asyncrl.errors import OverloadedError

KEEP_SECONDS = 600.0  # after a client's last episode call
MOST_PER_CLIENT, MOST_IN_ALL = 1 << 14, 1 << 18

Frames = list[bytes]


@dataclass(slots=True)
class _Client:
    answered: int = 0  # it wants no reply to any request below this
    replies: dict[int, Frames] = field(default_factory=dict)
    seen: float = field(default_factory=time.monotonic)


class Receipts:
    def __init__(self) -> None:
        self._clients: OrderedDict[str, _Client] = OrderedDict()  # the longest silent first
        self._replies = 0

    def __bool__(self) -> bool:
        return bool(self._clients)

    def recall(self, name: str, request: int, answered: int) -> Frames | None:
        """The earlier reply, which is empty if it is no longer wanted; None for a new request."""
        self._forget_the_silent()
        if (client := self._clients.get(name)) is None:
            self._require_room(_Client())
            client = self._clients[name] = _Client()
        self._clients.move_to_end(name)
        client.seen = time.monotonic()
        if answered > client.answered:
            is_few = answered - client.answered <= len(client.replies)
            numbers = range(client.answered, answered) if is_few else list(client.replies)
            passed = (number for number in numbers if number < answered)
            self._replies -= sum(client.replies.pop(n, None) is not None for n in passed)
            client.answered = answered
        if request < client.answered or request in client.replies:
            return client.replies.get(request, [])
        self._require_room(client)
        return None

    def keep(self, name: str, request: int, reply: Frames) -> None:
        if (client := self._clients.get(name)) is not None and request >= client.answered:
            client.replies[request] = reply
            self._replies += 1

    def pack(self) -> list[Any]:
        return [(name, c.answered, list(c.replies.items())) for name, c in self._clients.items()]

    def unpack(self, clients: list[Any]) -> None:
        for name, answered, replies in clients:
            self._clients[name] = _Client(answered, dict(replies))
            self._replies += len(replies)

    def _require_room(self, client: _Client) -> None:
        if len(client.replies) >= MOST_PER_CLIENT:
            raise OverloadedError(f"{MOST_PER_CLIENT:,} replies to this client are unconfirmed")
        if self._replies + len(self._clients) >= MOST_IN_ALL:
            raise OverloadedError("the server remembers too many clients and replies; retry later")

    def _forget_the_silent(self) -> None:
        since = time.monotonic() - KEEP_SECONDS
        while self._clients and next(iter(self._clients.values())).seen < since:
            self._replies -= len(self._clients.popitem(last=False)[1].replies)
