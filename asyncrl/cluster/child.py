"""The program that a child process runs: it opens one service and answers its parent's calls."""

import asyncio
import gc
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import anyio
import cloudpickle
import uvloop

from asyncrl.cluster.calls import pack_error, pack_result, read_frame, write_frame
from asyncrl.envs.registry import import_registry
from asyncrl.tasks import task_group

ORPHAN_SECONDS = 2.0  # to close its envs, once the parent has died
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
                write_frame(writer, reply)
        del scopes[call]

    async def invoke(body: bytes) -> object:
        method, arguments = cloudpickle.loads(body)
        return await method(service, *arguments)

    async with AsyncExitStack() as stack:
        if (frame := await read_frame(reader)) is None:
            return
        call, body = cloudpickle.loads(frame)
        try:
            registry, opener, config = cloudpickle.loads(body)
            import_registry(registry)
            service: Any = await stack.enter_async_context(opener(config))
        except Exception as error:
            write_frame(writer, pack_error(call, error))
            await read_frame(reader)
            return
        write_frame(writer, pack_result(call, None))

        async with task_group() as group:
            while (frame := await read_frame(reader)) is not None:
                call, body = cloudpickle.loads(frame)
                if body is not None:
                    scopes[call] = anyio.CancelScope()
                    group.start_soon(answer, call, partial(invoke, body))
                elif call in scopes:
                    scopes[call].cancel()
            group.cancel_scope.cancel()


def outlive_no_parent(parent: int, folder: str, served: threading.Event) -> None:
    """End this process and all that it started once the parent is gone, even if an env hangs."""
    while os.getppid() == parent:
        time.sleep(0.1)
    served.wait(ORPHAN_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    descriptor, parent, folder = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    os.set_inheritable(descriptor, False)
    gc.set_threshold(YOUNG_OBJECTS)
    served = threading.Event()
    threading.Thread(target=outlive_no_parent, args=(parent, folder, served), daemon=True).start()
    uvloop.run(serve(socket.socket(fileno=descriptor)))
    served.set()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
