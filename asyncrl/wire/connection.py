"""An uplink on a real socket."""

import asyncio
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import anyio

from asyncrl.tasks import race
from asyncrl.wire.codec import Message
from asyncrl.wire.keys import ClientKeys
from asyncrl.wire.socket import Socket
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
        while True:
            assert route.address is not None
            with closing(Socket.connect(route.address, identity, route.keys)) as self._socket:
                try:
                    reading = partial(self._socket.read, partial(self._drain, self._socket))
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

    def _drain(self, socket: Socket) -> None:
        socket.drain(lambda _, message: self.uplink.receive(message))
        self._unanswered, self._attempts = 0.0, 0
        self._news.set()
        self._on_news()

    async def _greet(self, route: Route, address: str) -> None:
        """It returns when the socket should be replaced."""
        self._unanswered, self._attempts = 0.0, self._attempts + 1
        while route.address == address:
            if self._unanswered > route.patience * min(max(self._attempts, 1), LONGEST_PATIENCE):
                return
            pause = HELLO_SECONDS if self.uplink.hello() else RECONNECT_SECONDS
            self._unanswered += pause
            await anyio.sleep(pause)
