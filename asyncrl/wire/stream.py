"""Weights alone, served on this machine to whoever pulls them."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn, Self

import anyio

from asyncrl.errors import UnavailableError, require_int
from asyncrl.tasks import race
from asyncrl.wire.addresses import IPC, checked, is_abandoned
from asyncrl.wire.codec import Message
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.socket import Socket
from asyncrl.wire.weights import PolicyState

LOOK_SECONDS = 0.5


def new_address(folder: str) -> str:
    return f"{IPC}{folder}/asyncrl-{secrets.token_hex(4)}/w"


class WeightServer:
    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._hub = Hub(self._send, lambda segments: None)
        self._gone: list[bytes] = []

    @classmethod
    @contextmanager
    def listen(cls, address: str) -> Iterator[Self]:
        """At a `new_address`, whose folder is for this user alone and lasts as long."""
        os.mkdir(folder := os.path.dirname(address.removeprefix(IPC)), 0o700)
        try:
            with closing(Socket.bind(address)) as socket:
                yield cls(socket)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, state: PolicyState) -> None:
        self._hub.publish(state)
        self._exchange()

    async def serve(self) -> NoReturn:
        await self._socket.read(self._exchange)

    def _exchange(self) -> None:
        self._socket.drain(self._hub.receive)
        self._hub.answer(0, 0)
        while self._gone:
            self._hub.shelve(self._gone.pop())

    def _send(self, message: Message, to: bytes) -> bool:
        if not (is_sent := self._socket.send(message, to)):
            self._gone.append(to)
        return is_sent


def follower_name() -> bytes:
    return b"follower-" + secrets.token_hex(8).encode()


async def pull_weights(address: str, newer_than: int = -1) -> PolicyState:
    """The newest weights at a learner's `get_zmq_address()`, once their version is above this."""
    require_int("newer_than", newer_than, -1)
    route = Route(address := checked(address, has_keys=False, listens=False))

    async def notice_its_end() -> None:
        path = Path(address.removeprefix(IPC))
        while path.exists() and not is_abandoned(path):
            await anyio.sleep(LOOK_SECONDS)
        raise UnavailableError(f"no learner serves {address} now; ask get_zmq_address() again")

    states: list[PolicyState] = []
    connection = Connection(states.append, lambda: None)
    connection.uplink.version = int(newer_than)
    await race(
        partial(connection.serve, route, follower_name()),
        partial(connection.wait_until, lambda: bool(states)),
        notice_its_end,
    )
    return states[-1]
