"""Building envs one at a time, for simulators that can't start side by side."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

RETRY_SECONDS = 0.005


class Turns:
    """A lock for the tasks of every process that has a copy of it. A process's death frees it."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._here = asyncio.Lock()  # so that only one task of a process polls

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, (self._folder,)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._here:
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                while not _lock(descriptor):
                    await asyncio.sleep(RETRY_SECONDS)
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # a process that the env forked shares it
                os.close(descriptor)


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
