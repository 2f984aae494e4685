"""The ZMQ socket under the protocol, the same for ipc and tcp."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import anyio.lowlevel
import zmq
import zmq.asyncio

from asyncrl.errors import ProtocolError
from asyncrl.wire.codec import MAX_FRAME_BYTES, Message, decode, encode

MESSAGES_PER_TURN = 64

Handler = Callable[[bytes, Message], None]  # takes the sender's identity, empty on a DEALER


class Socket:
    """A socket whose sends never block and whose reads lose nothing when cancelled.

    A message that can't be sent at once is dropped: the protocol repairs that like any other loss.
    """

    def __init__(self, kind: zmq.SocketType) -> None:
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(kind)
        self._socket.linger = 0
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._routed = kind == zmq.ROUTER

    @classmethod
    def bind(cls, address: str) -> "Socket":
        self = cls(zmq.ROUTER)
        self._socket.router_mandatory = 1
        self._socket.router_handover = 1
        self._socket.bind(address)
        return self

    @classmethod
    def connect(cls, address: str, identity: bytes) -> "Socket":
        self = cls(zmq.DEALER)
        self._socket.routing_id = identity
        self._socket.immediate = 1
        self._socket.connect(address)
        return self

    @property
    def address(self) -> str:
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, message: Message, to: bytes = b"") -> bool:
        """Queue a message, and say whether that was possible. Its arrays must never change."""
        frames = [to, *encode(message)] if self._routed else encode(message)
        try:
            self._socket.send_multipart(frames, zmq.DONTWAIT, copy=False).result()  # type: ignore[attr-defined]
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def drain(self, handle: Handler) -> None:
        """Hand over some of the messages that have arrived, ignoring malformed ones."""
        remaining = MESSAGES_PER_TURN
        # Reading EVENTS comes last too: that is what re-arms a poll that another task awaits.
        while int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN and remaining:
            remaining -= 1
            frames = self._socket.recv_multipart(zmq.DONTWAIT).result()  # type: ignore[attr-defined]
            sender = frames.pop(0) if self._routed else b""
            with suppress(ProtocolError):
                handle(sender, decode(frames))

    async def read(self, drain: Callable[[], None]) -> NoReturn:
        """Call `drain` whenever there is input. An awaited recv would lose one if cancelled."""
        while True:
            await self._socket.poll()
            drain()
            await anyio.lowlevel.checkpoint()  # polling a ready socket doesn't yield

    def close(self) -> None:
        self._socket.close()
        self._context.term()
