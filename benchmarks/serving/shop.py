"""The latency of the manual's web shop, with training on and off in turns.

Run it as `python -m benchmarks.serving.shop`.
"""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, chdir, contextmanager
from multiprocessing import get_context
from pathlib import Path

import aiohttp
import numpy as np

from docs.examples import customers, shop

EXAMPLES = Path(shop.__file__).parent
TURNS, SECONDS = 3, 8


@contextmanager
def uvicorn(app: str, folder: str | Path, *flags: str, **options) -> Iterator[tuple]:
    """Its URL, which takes connections at once, and its process."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "uvicorn", app, "--app-dir", EXAMPLES, "--no-access-log"]
        command += ["--fd", str(listener.fileno()), *flags]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(
            command, cwd=folder, pass_fds=[listener.fileno()], **options
        ) as server:
            listener.close()
            try:
                yield url, server
            finally:
                server.terminate()


async def put(url: str) -> dict:
    async with aiohttp.request("PUT", url, raise_for_status=True) as response:
        return await response.json()


@asynccontextmanager
async def one_process(folder: str) -> AsyncIterator[tuple]:
    with uvicorn("shop:app", folder, "--log-level=warning") as (url, _):
        await put(f"{url}/training/false")

        async def set_mode(actors: int | None, was_on: bool) -> None:
            await put(f"{url}/actors/{actors or 0}")
            if (actors is not None) != was_on:
                await put(f"{url}/training/{actors is not None}")

        yield url, set_mode


@asynccontextmanager
async def four_workers(folder: str) -> AsyncIterator[tuple]:
    """The trainer is in this process, and the customers in another."""
    runs = []
    with chdir(folder):
        trainer = shop.make_trainer()

    async def set_mode(actors: int | None, was_on: bool) -> None:
        await trainer.scale(actors or 0)
        if actors is None and was_on:
            trainer.stop()
            await runs.pop()
        elif actors is not None and not was_on:
            runs.append(asyncio.create_task(trainer.run()))

    async with trainer:
        variables = os.environ | {"SHOP_TRAINER": await trainer.listen()}
        flags = ("--workers=4", "--log-level=warning")
        with uvicorn("shop:worker", folder, *flags, env=variables) as (url, _):
            await asyncio.sleep(5)
            yield url, set_mode


def visit(url: str, seconds: float) -> tuple[float, list[float]]:
    return asyncio.run(customers.visit_shop(url, seconds))


async def main() -> None:
    modes = {"off": None, "on": 0, "on, with 8 actors": 8}
    print("| Service | Training | p50, ms | p99 | Bought, in each turn |\n" + "|---" * 5 + "|")
    for service in (one_process, four_workers):
        latencies, sales, was_on = defaultdict(list), defaultdict(list), False
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            async with service(folder) as (url, set_mode):
                await asyncio.wrap_future(pool.submit(visit, url, 2))
                for mode, actors in [*modes.items()] * TURNS:
                    await set_mode(actors, was_on)
                    was_on = actors is not None
                    sold, own = await asyncio.wrap_future(pool.submit(visit, url, SECONDS))
                    latencies[mode] += own
                    sales[mode].append(f"{sold:.0%}")
        for mode in modes:
            p50, p99 = 1000 * np.percentile(latencies[mode], [50, 99])
            name = service.__name__.replace("_", " ")
            print(f"| {name} | {mode} | {p50:.1f} | {p99:.1f} | {', '.join(sales[mode])} |")


if __name__ == "__main__":
    asyncio.run(main())
