"""An uplink on a real socket."""

import asyncio
import math
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import anyio

from asyncrl.tasks import race
from asyncrl.wire.addresses import reachable
from asyncrl.wire.codec import Message
from asyncrl.wire.keys import ClientKeys
from asyncrl.wire.socket import Handler, Socket
from asyncrl.wire.uplink import Uplink
from asyncrl.wire.weights import PolicyState

HELLO_SECONDS = 0.25
RECONNECT_SECONDS = 0.005
LONGEST_PATIENCE = 8  # times the route's


@dataclass
class Route:
    """Where the learner is. A connection follows a change of `address`."""

    address: str | None
    keys: ClientKeys | None = None
    # Seconds of silence after which to try a new socket, since tcp can die unnoticed.
    patience: float = math.inf
    group: Sequence[str] = ()  # the addresses of all the learners, where there are several

    def follow(self, other: "Route") -> None:
        vars(self).update(vars(other))

    def fail_over(self) -> None:
        if self.group:
            place = self.group.index(self.address) if self.address in self.group else -1
            self.address = self.group[(place + 1) % len(self.group)]

    def spread(self, listed: Sequence[str], identity: bytes) -> None:
        """Choose among the learners that one of them has listed, if the list is a new one."""
        assert self.address is not None
        group = reachable(listed, self.address, self.keys is not None)
        if group and not set(group) <= set(self.group):
            # The address that worked stays among them: the listed ones may be behind a firewall.
            self.group = group + [self.address] * (self.address not in group)
            self.address = group[zlib.crc32(identity) % len(group)]


class Connection:
    def __init__(
        self, on_weights: Callable[[PolicyState], None] | None, on_news: Callable[[], None]
    ) -> None:
        self.uplink = Uplink(self.send, on_weights)
        self._on_news = on_news
        self._news = asyncio.Event()
        self._socket: Socket | None = None
        self._unanswered = 0.0  # seconds of greeting
        self._attempts = 0  # since it last heard anything

    async def serve(self, route: Route, identity: bytes) -> NoReturn:
        """Stay connected until cancelled."""

        def receive(_: bytes, message: Message) -> None:
            if message.kind == "learners":
                route.spread(str(message.fields.get("addresses")).splitlines(), identity)
            self.uplink.receive(message)

        while True:
            assert route.address is not None
            with closing(Socket.connect(route.address, identity, route.keys)) as self._socket:
                try:
                    reading = partial(
                        self._socket.read, partial(self._drain, self._socket, receive)
                    )
                    await race(reading, partial(self._greet, route, route.address))
                finally:
                    self._socket = None

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a message from the learner to make `condition` true."""
        while not condition():
            self._news.clear()
            await self._news.wait()

    def send(self, message: Message) -> bool:
        return self._socket is not None and self._socket.send(message)

    def _drain(self, socket: Socket, receive: Handler) -> None:
        socket.drain(receive)
        self._unanswered, self._attempts = 0.0, 0
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._on_news()

    async def _greet(self, route: Route, address: str) -> None:
        """It returns when the socket should be replaced."""
        self._unanswered, self._attempts = 0.0, self._attempts + 1
        has_connected = False
        while route.address == address:
            # A learner that is only busy still accepts a connection, and is waited for.
            is_out_of_reach = bool(route.group) and not has_connected
            times = 1 if is_out_of_reach else min(max(self._attempts, 1), LONGEST_PATIENCE)
            if self._unanswered > route.patience * times:
                if is_out_of_reach:
                    route.fail_over()
                return
            has_connected |= (is_sent := self.uplink.hello())
            pause = HELLO_SECONDS if is_sent else RECONNECT_SECONDS
            self._unanswered += pause
            await anyio.sleep(pause)
