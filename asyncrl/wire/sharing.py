"""A connection that shares one transfer of the weights with the others on its machine."""

import hashlib
import os
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import psutil

from asyncrl.tasks import race
from asyncrl.wire.addresses import IPC, reachable
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.stream import WeightServer, follower_name, new_address
from asyncrl.wire.weights import PolicyState


class SharingConnection(Connection):
    """As the learner's grants say, it serves its weights to the others, or gets them from one."""

    def __init__(
        self,
        on_weights: Callable[[PolicyState], None],
        on_news: Callable[[], None],
        folder: str | None,
    ) -> None:
        """Without a `folder` to listen in, it never serves."""
        super().__init__(self._adopt, on_news)
        self._on_weights = on_weights
        self._offer = "" if folder is None else new_address(folder)
        self.uplink.whereabouts = {"machine": this_machine(), "relay": self._offer}
        self._latest: PolicyState | None = None
        self._hand_on: Callable[[PolicyState], None] | None = None

    async def serve(self, route: Route, identity: bytes) -> NoReturn:
        await race(partial(super().serve, route, identity), self._share)
        raise AssertionError("unreachable")

    def _adopt(self, state: PolicyState) -> None:
        self._latest = state
        if self._hand_on is not None:
            self._hand_on(state)
        self._on_weights(state)

    async def _share(self) -> NoReturn:
        while True:
            source = self.uplink.source
            roles = [partial(self._wait_for_other, source)]
            if source and source == self._offer:
                roles.append(partial(self._relay, source))
            elif source.startswith(IPC) and reachable([source], source, has_keys=False):
                roles.append(partial(self._follow, source))
            await race(*roles)

    async def _wait_for_other(self, source: str) -> None:
        await self.wait_until(lambda: self.uplink.source != source)

    async def _relay(self, address: str) -> None:
        with WeightServer.listen(address) as server:
            self._hand_on, self.uplink.is_relay = server.publish, True
            try:
                if self._latest is not None:
                    server.publish(self._latest)
                await server.serve()
            finally:
                self._hand_on, self.uplink.is_relay = None, False

    async def _follow(self, source: str) -> None:
        def adopt(state: PolicyState) -> None:
            feed.uplink.is_serving = self.uplink.is_eager
            self.uplink.adopt(state)
            self._announce()

        feed = Connection(adopt, lambda: None)
        feed.uplink.version = self.uplink.version
        await feed.serve(Route(source), follower_name())


def this_machine() -> str:
    """A name that processes share if they can reach each other's private folders."""
    folders = (os.stat(path) for path in ("/", tempfile.gettempdir()))
    facts = socket.gethostname(), psutil.boot_time(), os.getuid(), [stat[1:3] for stat in folders]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
