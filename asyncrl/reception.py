"""What a trainer opens to its application: listeners, and episodes that outlast a restart."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

import anyio
import msgpack

from asyncrl.episodes.store import pack_episodes, unpack_episodes
from asyncrl.errors import CheckpointError, UsageError
from asyncrl.files import PathLike, write_atomically
from asyncrl.monitor import Monitor
from asyncrl.remote.receipts import Receipts
from asyncrl.remote.server import Server
from asyncrl.run_folder import RunFolder
from asyncrl.tasks import Supervisor, off_loop
from asyncrl.wire.keys import ServerKeys


class Reception:
    def __init__(self, monitor: Monitor, folder: RunFolder | None) -> None:
        self._monitor = monitor
        self._desk = monitor.fleet.desk
        self._folder = folder
        self._receipts = Receipts()
        self._listeners: list[Supervisor] = []
        self._is_closing = False

    @classmethod
    @asynccontextmanager
    async def open(cls, monitor: Monitor, folder: RunFolder | None) -> AsyncIterator[Self]:
        reception = cls(monitor, folder)
        if folder is not None and folder.episodes.exists():
            reception._restore(folder.episodes)
        try:
            yield reception
        finally:
            with anyio.CancelScope(shield=True):
                await reception._stop()

    def take_over(self) -> None:
        """Call this once `close` is sure to follow. After a crash, the file would be stale."""
        if self._folder is not None:
            self._folder.episodes.unlink(missing_ok=True)

    async def listen(self, address: str, keys: PathLike | None) -> str:
        known = None if keys is None else ServerKeys.read(keys)
        if self._is_closing:
            raise UsageError("the trainer is closed; make a new one")
        listener = Supervisor()
        self._listeners.append(listener)
        try:
            server = await listener.open(Server.open(self._desk, address, known, self._receipts))
        except BaseException:
            self._listeners.remove(listener)
            raise
        return server.address

    async def close(self) -> None:
        """Stop answering, and keep what is open for the next trainer."""
        await self._stop()
        fleet = self._monitor.fleet
        is_used = self._desk.books.open or self._receipts or fleet.courier.is_used
        if self._folder is None or not is_used:
            return
        with anyio.move_on_after(fleet.settings.limits.unresponsive):
            await self._monitor.save()  # whose counts include the steps that go into the file
        await off_loop(self._store, self._folder.episodes)

    async def _stop(self) -> None:
        self._is_closing = True
        try:
            for listener in list(self._listeners):
                await listener.close()
        finally:
            self._desk.close()

    def _store(self, file: Path) -> None:
        content = pack_episodes(self._desk) | {"receipts": self._receipts.pack()}
        if content["episodes"] or content["receipts"]:
            write_atomically(file, msgpack.packb(content))

    def _restore(self, file: Path) -> None:
        try:
            content = msgpack.unpackb(file.read_bytes())
            self._receipts.unpack(content["receipts"])
            unpack_episodes(self._desk, content)
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise CheckpointError(
                f"can't read the open episodes in {file} ({error!r:.200}); delete it to go on "
                "without them"
            ) from error
        self._monitor.fleet.ledger.recover(self._desk.books.steps)
