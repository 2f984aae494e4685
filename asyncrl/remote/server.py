"""Answers clients on one socket, within limits that keep each from harming the rest."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

from asyncrl.episodes.desk import Desk
from asyncrl.errors import (
    AsyncRLError,
    EpisodeError,
    ObservationError,
    OverloadedError,
    PolicyError,
    ProtocolError,
)
from asyncrl.remote.description import Description
from asyncrl.remote.receipts import Receipts
from asyncrl.remote.services import CHANGES, Services
from asyncrl.tasks import finished, task_group
from asyncrl.wire.addresses import listening
from asyncrl.wire.codec import MAX_HEADER_BYTES, Message, encode
from asyncrl.wire.keys import ServerKeys
from asyncrl.wire.socket import Socket

# In flight. One client may have a quarter, which leaves room for the rest.
MOST_REQUESTS, MOST_BYTES, CLIENT_SHARE = 1 << 14, 1 << 28, 4
READ_AHEAD = 32  # messages of each client; it keeps any more itself
REQUESTS_PER_TURN = 64
MAX_ERROR_LENGTH, MAX_NAME_LENGTH = 1000, 64


class Server:
    def __init__(
        self, socket: Socket, services: Services, receipts: Receipts, max_bytes: int
    ) -> None:
        self.address = socket.address
        self._socket = socket
        self._services = services
        self._receipts = receipts
        self._max_bytes = max_bytes
        self._tasks: dict[tuple[bytes | str, int], asyncio.Task[None]] = {}
        self._loads: dict[bytes, int] = {}  # by connection, in bytes
        self._load = 0

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        desk: Desk,
        address: str,
        keys: ServerKeys | None = None,
        receipts: Receipts | None = None,
        description: Description | None = None,
    ) -> AsyncIterator[Self]:
        """Without `receipts` to keep, there is no trainer, and no episode is recorded."""
        description = description or Description.usual(desk.layout)
        services = Services(desk, description, records=receipts is not None)
        frame_bytes = max(description.max_bytes, MAX_HEADER_BYTES)
        with listening(address, keys, frame_bytes, READ_AHEAD) as socket:
            server = cls(
                socket, services, Receipts() if receipts is None else receipts, frame_bytes
            )
            try:
                async with task_group() as group:
                    group.start_soon(socket.read, server._drain)
                    yield server
                    group.cancel_scope.cancel()
            finally:
                await finished(server._tasks.values())

    def _drain(self) -> None:
        self._socket.drain(self._receive, REQUESTS_PER_TURN)

    def _receive(self, sender: bytes, request: Message) -> None:
        number = request["request"]  # without which there is no way to reply
        owner = None  # of the receipt, if the request needs one
        try:
            if request.kind in CHANGES:
                client = _client_of(request)
                if (client, number) in self._tasks:
                    return
                reply = self._receipts.recall(client, number, request["answered"])
                if reply is not None:
                    self._answer(sender, request, reply, None)
                    return
                owner = client
            elif (sender, number) in self._tasks:
                return
            load = self._admit(sender, request)
        except AsyncRLError as error:
            self._answer(sender, request, self._refusal(request, error), owner)
        else:
            serving = self._serve(sender, request, load, owner)
            self._tasks[owner or sender, number] = asyncio.create_task(serving)

    def _admit(self, sender: bytes, request: Message) -> int:
        """Count it as in flight. A small one weighs as much as makes `MOST_REQUESTS` the limit."""
        if request.kind not in self._services.by_kind:
            raise ProtocolError(f"there is no request {request.kind!r:.40}")
        size = sum(array.nbytes for array in request.arrays.values())
        if size > self._max_bytes:
            raise ObservationError(f"a request holds at most {self._max_bytes:,} bytes")
        own, load = self._loads.get(sender, 0), max(size, MOST_BYTES // MOST_REQUESTS)
        if own * CLIENT_SHARE >= MOST_BYTES or self._load >= MOST_BYTES:
            whose = "the server has" if self._load >= MOST_BYTES else "this client has"
            raise OverloadedError(f"{whose} too many requests in flight; retry later")
        self._loads[sender] = own + load
        self._load += load
        return load

    async def _serve(self, sender: bytes, request: Message, load: int, owner: str | None) -> None:
        try:
            fields, arrays = await self._services.by_kind[request.kind](request)
            reply = encode(Message("reply", {"request": request["request"], **fields}, arrays))
        except Exception as error:
            reply = self._refusal(request, error)
        finally:
            del self._tasks[owner or sender, request["request"]]
            self._load -= load
            if remaining := self._loads.pop(sender) - load:
                self._loads[sender] = remaining
        self._answer(sender, request, reply, owner)

    def _refusal(self, request: Message, error: Exception) -> list[Any]:
        if not isinstance(error, AsyncRLError):
            context = {"message": f"asyncrl failed on a {request.kind} request", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)
            error = PolicyError(f"the server failed with {type(error).__name__}; see its log")
        fields = {
            "request": request["request"],
            "error": type(error).__name__,
            "message": str(error)[:MAX_ERROR_LENGTH].encode(errors="replace").decode(),
        }
        if isinstance(error, EpisodeError):
            fields["active"] = self._services.is_active(request)
        return encode(Message("error", fields))

    def _answer(self, sender: bytes, request: Message, reply: list[Any], owner: str | None) -> None:
        if owner is not None:
            self._receipts.keep(owner, request["request"], [bytes(frame) for frame in reply])
        if reply:
            self._socket.send_frames(reply, sender)  # a client asks again for one that is lost


def _client_of(request: Message) -> str:
    """A routing id wouldn't do: libzmq renames a connection when a new one takes its id over."""
    client = request.fields.get("client")
    if not isinstance(client, str) or not 0 < len(client) <= MAX_NAME_LENGTH:
        raise ProtocolError(f"{request.kind} needs a client of 1 to {MAX_NAME_LENGTH} characters")
    return client
