"""Ctrl-C and SIGTERM."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any

import uvloop

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_interrupted(command: Coroutine[Any, Any, None]) -> None:
    """Run a command, and cancel it on SIGINT or SIGTERM, which lets it save."""
    received: list[int] = []

    async def interruptible() -> None:
        task = asyncio.ensure_future(command)

        def interrupt(number: int) -> None:
            received.append(number)
            task.cancel()
            print("Stopping; interrupt again to exit at once.", file=sys.stderr)
            for each in SIGNALS:
                signal.signal(each, signal.SIG_DFL)

        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        await task

    try:
        uvloop.run(interruptible())
    except asyncio.CancelledError:
        sys.exit(128 + received[0])
