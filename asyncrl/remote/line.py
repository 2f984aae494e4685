"""A client's requests, each repeated until it is answered or its time is up."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import anyio

from asyncrl.arrays import Array
from asyncrl.errors import (
    BY_NAME,
    AsyncRLError,
    OverloadedError,
    ProtocolError,
    UnavailableError,
    UsageError,
)
from asyncrl.tasks import race
from asyncrl.wire.codec import Message, encode
from asyncrl.wire.keys import ClientKeys
from asyncrl.wire.socket import Socket

MOST_REQUESTS = 4096
TICK = 0.01
FIRST_RETRY = 0.5  # seconds, which double
# A socket can die unnoticed, as when its peer's machine does. Silence is the only sign.
FIRST_SILENCE, LONGEST_SILENCE = 3.0, 30.0
POST_SECONDS = 60.0


@dataclass(slots=True)
class _Request:
    frames: list[Any]
    reply: asyncio.Future[Message] | None  # None if nobody waits for it
    deadline: float
    send_at: float = 0.0
    pause: float = FIRST_RETRY


class Line:
    """One socket for any number of callers. The server knows it by a random name."""

    def __init__(self, address: str, keys: ClientKeys | None = None) -> None:
        self.is_closed = False
        self._address = address
        self._keys = keys
        self._name = secrets.token_hex(16)
        self._socket: Socket | None = None
        self._requests: dict[int, _Request] = {}  # by number, oldest first
        self._number = 0
        self._has_changed = False  # any episode
        self._busy = asyncio.Event()
        self._unheard_since: float | None = None  # the first request after the last reply
        self._patience = FIRST_SILENCE

    async def call(
        self, kind: str, fields: Mapping[str, Any], arrays: Mapping[str, Array], deadline: float
    ) -> Message:
        """The reply, which may be an error. `deadline` is on `time.monotonic`."""
        reply = asyncio.get_running_loop().create_future()
        number = self._add(kind, fields, arrays, reply, deadline)
        try:
            message: Message = await reply
        finally:
            self._requests.pop(number, None)
        return message

    def post(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Make a request in the background, if there is room."""
        if not self.is_closed and len(self._requests) < MOST_REQUESTS:
            self._add(kind, fields, {}, None, time.monotonic() + POST_SECONDS)

    async def flush(self) -> None:
        """Wait for the posts, and let a server that is there forget its replies."""
        if self._unheard_since is None and self._has_changed:
            self.post("confirm", {})
        while any(request.reply is None for request in self._requests.values()):
            await anyio.sleep(0.001)

    async def serve(self) -> NoReturn:
        try:
            while True:
                with closing(Socket.connect(self._address, None, self._keys)) as socket:
                    self._socket = socket
                    drain = partial(socket.drain, self._take)
                    await race(partial(socket.read, drain), partial(self._tend, drain))
        finally:
            self.is_closed, self._socket = True, None
            for number in list(self._requests):
                self._fail(number, UsageError("the client was closed during this call"))

    def _add(
        self,
        kind: str,
        fields: Mapping[str, Any],
        arrays: Mapping[str, Array],
        reply: asyncio.Future[Message] | None,
        deadline: float,
    ) -> int:
        if self.is_closed:
            raise UsageError("the client is closed; call this inside its `async with` block")
        if len(self._requests) >= MOST_REQUESTS:
            raise OverloadedError(
                f"{MOST_REQUESTS:,} calls of this client are waiting; retry later"
            )
        number = self._number = self._number + 1
        numbers = {
            "client": self._name,
            "request": number,
            "answered": next(iter(self._requests), number),
        }
        request = _Request(encode(Message(kind, {**numbers, **fields}, arrays)), reply, deadline)
        self._requests[number] = request
        self._has_changed |= "episode" in fields
        self._send(request, time.monotonic())
        self._busy.set()
        return number

    def _send(self, request: _Request, now: float) -> bool:
        self._unheard_since = self._unheard_since or now
        if self._socket is None or not self._socket.send_frames(request.frames):
            return False
        request.send_at, request.pause = now + request.pause, 2 * request.pause
        return True

    def _take(self, _: bytes, message: Message) -> None:
        self._unheard_since, self._patience = None, FIRST_SILENCE
        request = self._requests.pop(message["request"], None)
        if request is not None and request.reply is not None and not request.reply.done():
            request.reply.set_result(message)

    async def _tend(self, drain: Callable[[], object]) -> None:
        """Repeat and expire requests. It returns when the socket should be replaced."""
        while True:
            if not self._requests:
                self._busy.clear()
                await self._busy.wait()
            await asyncio.sleep(TICK)
            drain()  # if this loop was blocked, the silence wasn't the server's
            now, can_send = time.monotonic(), True
            for number, request in list(self._requests.items()):
                if now >= request.deadline:
                    self._fail(number, self._unavailable())
                elif now >= request.send_at and can_send:
                    can_send = self._send(request, now)
            if now > (self._unheard_since or now) + self._patience:
                self._unheard_since = None
                self._patience = min(2 * self._patience, LONGEST_SILENCE)
                for request in self._requests.values():
                    request.send_at = 0.0
                return

    def _fail(self, number: int, error: AsyncRLError) -> None:
        if (reply := self._requests.pop(number).reply) is not None and not reply.done():
            reply.set_exception(error)

    def _unavailable(self) -> UnavailableError:
        keys = "needs keys" if self._keys is None else "doesn't accept these keys"
        return UnavailableError(
            f"no answer from {self._address} in time: its server is down or overloaded, or {keys}"
        )


def succeeded(reply: Message) -> Message:
    """The reply; or if it is an error, that is raised."""
    if reply.kind != "reply":
        kind = BY_NAME.get(reply.fields.get("error", ""), ProtocolError)
        raise kind(reply.fields.get("message"))
    return reply
