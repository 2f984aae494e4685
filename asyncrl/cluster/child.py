"""The program that a child process runs: it opens one service and answers its parent's calls."""

import asyncio
import gc
import os
import shutil
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import anyio
import cloudpickle
import uvloop

from asyncrl.cluster.calls import LAST_WORDS, framed, pack_error, pack_result, read_frame
from asyncrl.cluster.watchdog import Watchdog
from asyncrl.envs.registry import import_registry
from asyncrl.tasks import task_group

# Between collections. Steps in flight make the default of 700 trip all the time, to no purpose.
YOUNG_OBJECTS = 50_000


async def serve(pipe: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=pipe)
    scopes: dict[int, anyio.CancelScope] = {}

    async def answer(call: int, work: Callable[[], Awaitable[object]]) -> None:
        with scopes[call]:
            try:
                reply = pack_result(call, await work())
            except Exception as error:
                reply = pack_error(call, error)
            if not writer.is_closing():
                writer.write(framed(reply))
        del scopes[call]

    async def invoke(body: bytes) -> object:
        name, arguments = cloudpickle.loads(body)
        return await getattr(service, name)(*arguments)

    async with AsyncExitStack() as stack:
        if (frame := await read_frame(reader)) is None:
            return
        call, body = cloudpickle.loads(frame)
        try:
            registry, opener, config = cloudpickle.loads(body)
            import_registry(registry)
            service: Any = await stack.enter_async_context(opener(config))
        except Exception as error:
            writer.write(framed(pack_error(call, error)))
            await read_frame(reader)
            return
        writer.write(framed(pack_result(call, None)))

        async with task_group() as group:
            while (frame := await read_frame(reader)) is not None:
                call, body = cloudpickle.loads(frame)
                if body is not None:
                    scopes[call] = anyio.CancelScope()
                    group.start_soon(answer, call, partial(invoke, body))
                elif call in scopes:
                    scopes[call].cancel()
            group.cancel_scope.cancel()


def main() -> None:
    descriptor, parent, folder, limit = sys.argv[1:]
    pipe = socket.socket(fileno=int(descriptor))
    pipe.set_inheritable(False)
    gc.set_threshold(YOUNG_OBJECTS)

    def last_words(text: str) -> None:
        with suppress(OSError):
            os.write(int(descriptor), framed(pack_result(LAST_WORDS, text)))

    watchdog = Watchdog(int(parent), folder, float(limit), last_words)
    watchdog.start()
    uvloop.run(serve(pipe))
    watchdog.served.set()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
