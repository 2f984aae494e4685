"""A job's entries in Redis: who is in it, and what they have been told. No step goes through it."""

import json
import logging
import re
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Self

import anyio

from asyncrl.errors import AsyncRLError, SettingsError, UnavailableError, require_extra

if TYPE_CHECKING:
    from redis.asyncio import Redis

BEAT_SECONDS, EXPIRY_SECONDS, PATIENCE_SECONDS = 0.5, 4, 2.0
MOST_ORDERS, ORDER_SECONDS = 100, 3600

Order = tuple[str, int]  # a command, and its number if it takes one


@dataclass(frozen=True)
class Member:
    role: str
    address: str | None = None  # a learner's
    figures: Mapping[str, float] = field(default_factory=dict)
    host: str = field(default_factory=socket.gethostname)


class _Refused(SettingsError):
    pass


class Directory:
    def __init__(self, redis: "Redis", job: str) -> None:
        self._redis: Any = redis
        self._prefix = f"asyncrl:{{{job}}}"
        self._name = secrets.token_hex(4)
        self._last_order: str | None = None  # a member follows those that come after it has joined

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, job: str) -> AsyncIterator[Self]:
        """This connects at first use. No error quotes the URL, which may hold a password."""
        require_extra("redis", "redis")
        from redis.asyncio import Redis
        from redis.asyncio.retry import Retry
        from redis.backoff import NoBackoff

        if not re.fullmatch(r"[\w.-]{1,100}", job):
            raise SettingsError(f"a job's name has letters, digits, . - and _, not {job!r:.80}")
        try:
            redis = Redis.from_url(
                url,
                decode_responses=True,
                encoding_errors="replace",
                socket_timeout=PATIENCE_SECONDS,
                socket_connect_timeout=PATIENCE_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        except (ValueError, TypeError):
            raise SettingsError("a Redis URL is like redis://:PASSWORD@HOST:6379/0") from None
        try:
            yield cls(redis, job)
        finally:
            with anyio.move_on_after(PATIENCE_SECONDS, shield=True):
                await redis.aclose()

    async def members(self, role: str) -> dict[str, Member]:
        """Those whose heartbeats have not expired, by name."""
        with _reaching():
            names = sorted(await self._redis.smembers(self._key(role)))
            entries = await self._redis.mget([self._key(role, n) for n in names]) if names else []
            if gone := [name for name, entry in zip(names, entries, strict=True) if entry is None]:
                await self._redis.srem(self._key(role), *gone)
        found = {}
        for name, entry in zip(names, entries, strict=True):
            with suppress(TypeError, ValueError):  # gone, or not ours
                found[name] = Member(**json.loads(entry))
        return found

    async def tell(self, command: str, number: int = 0) -> None:
        with _reaching():
            await (
                self._redis.pipeline()
                .xadd(self._key("orders"), {"order": f"{command} {number}"}, maxlen=MOST_ORDERS)
                .expire(self._key("orders"), ORDER_SECONDS)
                .execute()
            )

    async def attend(
        self,
        describe: Callable[[], Member],
        obey: Callable[[Order], Awaitable[None]],
        look_around: Callable[[], Awaitable[None]] | None = None,
    ) -> NoReturn:
        """Be a member until cancelled, through any outage of Redis."""
        is_cut_off = False
        try:
            while True:
                try:
                    orders = await self._beat(describe())
                    if look_around is not None:
                        await look_around()
                    is_cut_off = False
                except (UnavailableError, _Refused) as error:
                    if isinstance(error, _Refused) and self._last_order is None:
                        raise  # it has never got in
                    if not is_cut_off:
                        logging.getLogger("asyncrl").warning("%s. Going on without it.", error)
                    orders, is_cut_off = [], True
                for order in orders:
                    await obey(order)
                await anyio.sleep(BEAT_SECONDS)
        finally:
            with anyio.CancelScope(shield=True), suppress(AsyncRLError), _reaching():
                await self._redis.delete(self._key(describe().role, self._name))

    async def _beat(self, member: Member) -> list[Order]:
        """Everything is written afresh each time, so a Redis that has lost it all is no matter."""
        names, entry = self._key(member.role), json.dumps(asdict(member))
        with _reaching():
            if self._last_order is None:
                seconds, microseconds = await self._redis.time()
                self._last_order = f"{seconds * 1000 + microseconds // 1000 - 1}-0"
            *_, orders = await (
                self._redis.pipeline()
                .set(self._key(member.role, self._name), entry, ex=EXPIRY_SECONDS)
                .sadd(names, self._name)
                .expire(names, EXPIRY_SECONDS)
                .xrange(self._key("orders"), f"({self._last_order}")
                .execute()
            )
        self._last_order = orders[-1][0] if orders else self._last_order
        found = (re.fullmatch(r"(\w+) (\d{1,9})", fields.get("order", "")) for _, fields in orders)
        return [(order[1], int(order[2])) for order in found if order]

    def _key(self, *parts: str) -> str:
        return ":".join([self._prefix, *parts])


@contextmanager
def _reaching() -> Iterator[None]:
    from redis import AuthenticationError, RedisError

    try:
        yield
    except AuthenticationError:
        raise _Refused("Redis refused the user or the password in its URL") from None
    except TypeError:
        raise SettingsError("the Redis URL has an option that redis-py doesn't know") from None
    except (RedisError, OSError) as error:
        raise UnavailableError(f"can't reach Redis ({type(error).__name__})") from None
