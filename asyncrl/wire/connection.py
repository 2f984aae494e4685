"""An uplink on a real socket."""

import asyncio
from collections.abc import Callable

import anyio

from asyncrl.tasks import race
from asyncrl.wire.codec import Message
from asyncrl.wire.socket import Socket
from asyncrl.wire.uplink import Uplink
from asyncrl.wire.weights import PolicyState

HELLO_SECONDS = 0.25
RECONNECT_SECONDS = 0.005


class Connection:
    def __init__(
        self, on_weights: Callable[[PolicyState], None] | None, on_news: Callable[[], None]
    ) -> None:
        self.uplink = Uplink(self._send, on_weights)
        self._on_news = on_news
        self._news = asyncio.Event()
        self._socket: Socket | None = None

    async def serve(self, address: str, identity: bytes) -> None:
        """Stay connected until cancelled."""
        socket = self._socket = Socket.connect(address, identity)

        def drain() -> None:
            socket.drain(lambda _, message: self.uplink.receive(message))
            self._news.set()
            self._on_news()

        try:
            await race(lambda: socket.read(drain), self._greet)
        finally:
            self._socket = None
            socket.close()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a message from the learner to make `condition` true."""
        while not condition():
            self._news.clear()
            await self._news.wait()

    async def _greet(self) -> None:
        while True:
            await anyio.sleep(HELLO_SECONDS if self.uplink.hello() else RECONNECT_SECONDS)

    def _send(self, message: Message) -> bool:
        return self._socket is not None and self._socket.send(message)
