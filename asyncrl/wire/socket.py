"""The ZMQ socket under the protocol, the same for ipc and tcp."""

import asyncio
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any, NoReturn

import zmq

from asyncrl.errors import ProtocolError
from asyncrl.wire.codec import MAX_FRAME_BYTES, Message, decode, encode
from asyncrl.wire.keys import ClientKeys, ServerKeys

MESSAGES_PER_TURN, BYTES_PER_TURN = 64, 1 << 22
COPIED_BYTES = 1 << 16  # a smaller frame may lie unaligned in a buffer that others share
ZAP_ADDRESS, ZAP_DOMAIN = "inproc://zeromq.zap.01", b"asyncrl"

# Arithmetic on pyzmq's enums takes longer than a send.
_NOW, _MORE, _INPUT = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)

Handler = Callable[[bytes, Message], None]  # takes the sender's identity, empty on a DEALER


class Socket:
    """A socket whose sends never block and whose reads lose nothing when cancelled.

    A message that can't be sent at once is dropped: the protocol repairs that like any other loss.
    """

    def __init__(self, kind: zmq.SocketType, frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self._context = zmq.Context()
        self._context.linger = 0
        self._socket = self._context.socket(kind)
        self._socket.maxmsgsize = frame_bytes
        self._routed = kind == zmq.ROUTER
        self._stirred = asyncio.Event()  # there may be input
        self._doorman: tuple[zmq.Socket[bytes], Container[bytes]] | None = None

    @classmethod
    def bind(
        cls,
        address: str,
        keys: ServerKeys | None = None,
        frame_bytes: int = MAX_FRAME_BYTES,
        backlog: int = 1000,
    ) -> "Socket":
        """`backlog` messages of each peer are read ahead. With keys, peers get in during `read`."""
        self = cls(zmq.ROUTER, frame_bytes)
        socket = self._socket
        socket.router_mandatory = socket.router_handover = 1
        socket.rcvhwm = backlog
        socket.backlog = 4096  # of connections, which all come at once after a restart
        try:
            if keys is not None:
                self._doorman = self._context.socket(zmq.REP), keys.allowed
                self._doorman[0].bind(ZAP_ADDRESS)
                socket.curve_server, socket.curve_secretkey = True, keys.secret
                socket.zap_domain, socket.zap_enforce_domain = ZAP_DOMAIN, 1
            socket.ipv6 = address.startswith("tcp://[")
            socket.bind(address)
        except zmq.ZMQError:
            self.close()
            raise
        return self

    @classmethod
    def connect(
        cls, address: str, identity: bytes | None, keys: ClientKeys | None = None
    ) -> "Socket":
        self = cls(zmq.DEALER)
        socket = self._socket
        socket.immediate = 1
        if identity is not None:
            socket.routing_id = identity
        if keys is not None:
            socket.curve_secretkey, socket.curve_serverkey = keys.secret, keys.server
            socket.curve_publickey = zmq.curve_public(keys.secret)
        socket.ipv6 = address.startswith("tcp://[")
        try:
            socket.connect(address)
        except zmq.ZMQError:
            self.close()
            raise
        return self

    @property
    def address(self) -> str:
        return self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, message: Message, to: bytes = b"") -> bool:
        """Queue a message, and say whether that was possible. Its arrays must never change."""
        return self.send_frames(encode(message), to)

    def send_frames(self, frames: list[Any], to: bytes = b"") -> bool:
        send = self._socket.send
        self._stirred.set()  # a send may use up the signal that input has come
        try:
            if self._routed:
                send(to, _MORE)
            for frame in frames[:-1]:
                send(frame, _MORE, copy=False)
            send(frames[-1], _NOW, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def drain(self, handle: Handler, most: int = MESSAGES_PER_TURN) -> bool:
        """Hand over some of the messages that have arrived, ignoring malformed ones.

        True if there may be more.
        """
        receive, room = self._socket.recv, BYTES_PER_TURN
        self._stirred.set()
        for _ in range(most):
            try:
                frame = receive(_NOW, copy=False)
            except zmq.Again:
                return False
            frames: list[Any] = [frame.bytes]
            while frame.more:
                frame = receive(_NOW, copy=False)
                frames.append(frame.bytes if len(frame) < COPIED_BYTES else frame.buffer)
                room -= len(frame)
            sender = frames.pop(0) if self._routed else b""
            with suppress(ProtocolError):
                handle(sender, decode(frames))
            if room <= 0:
                break
        return True

    async def read(self, drain: Callable[[], object]) -> NoReturn:
        """Call `drain` whenever there is input, once per turn of the loop at most."""
        loop, watched = asyncio.get_running_loop(), [self._socket.fileno()]
        loop.add_reader(watched[0], self._stirred.set)
        if self._doorman is not None:
            watched.append(self._doorman[0].fileno())
            loop.add_reader(watched[1], _admit, *self._doorman)
            _admit(*self._doorman)
        try:
            while True:
                self._stirred.clear()
                if _has_input(self._socket):
                    drain()
                    await asyncio.sleep(0)
                else:
                    await self._stirred.wait()
        finally:
            for descriptor in watched:
                loop.remove_reader(descriptor)

    def close(self) -> None:
        self._socket.close()
        if self._doorman is not None:
            self._doorman[0].close()
        self._context.term()


def _has_input(socket: zmq.Socket[bytes]) -> bool:
    """Asking is also what makes the socket's descriptor signal the next input."""
    return bool(int(socket.get(zmq.EVENTS)) & _INPUT)


def _admit(doorman: zmq.Socket[bytes], allowed: Container[bytes]) -> None:
    """Answer libzmq's questions about new peers (ZAP, in ZeroMQ's RFC 27)."""
    while _has_input(doorman):
        version, request, _, _, _, mechanism, *credentials = doorman.recv_multipart()
        status = b"200" if mechanism == b"CURVE" and credentials[0] in allowed else b"400"
        doorman.send_multipart([version, request, status, b"", b"", b""])
