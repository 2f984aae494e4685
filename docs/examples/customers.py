"""Simulated customers for shop.py:  python customers.py http://127.0.0.1:8000"""

import asyncio
import sys
import time

import aiohttp
import numpy as np


async def visit_shop(url, seconds, per_second=300):
    """The share who bought, and each offer's latency. A random offer sells a third of the time."""
    rng, sales, latencies = np.random.default_rng(), [], []

    async def post(path, body=None):
        async with session.post(path, json=body, raise_for_status=True) as response:
            return await response.json()

    async def visit():
        taste, started = rng.dirichlet([0.3] * 3), time.perf_counter()
        shown = await post("/offer", taste.tolist())
        latencies.append(time.perf_counter() - started)
        sales.append(buys := rng.random() < taste[shown["offer"]])
        if buys:
            await asyncio.sleep(rng.uniform(0, 0.2))
            await post(f"/buy/{shown['visit']}")

    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as visits:
        start = time.perf_counter()
        for arrival in np.sort(rng.uniform(0, seconds, round(per_second * seconds))):
            await asyncio.sleep(start + arrival - time.perf_counter())
            visits.create_task(visit())
    return np.mean(sales), latencies


if __name__ == "__main__":
    while True:
        sold, latencies = asyncio.run(visit_shop(sys.argv[1], seconds=5))
        print(f"{sold:.0%} bought; p99 {1000 * np.percentile(latencies, 99):.1f} ms", flush=True)
