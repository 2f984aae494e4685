"""Seconds from killing one of two actor processes until the rate is back at 90%.

Run it as `python -m benchmarks.cluster.recovery`. The work is W3's: 256 slow CartPoles.
"""

import asyncio
import logging
import time
from functools import partial

import psutil

import asyncrl
from benchmarks.envs import SlowEnv

KILLS, WINDOW = 3, 0.5


async def main() -> None:
    async def rate(seconds: float) -> float:
        before = trainer.stats().steps
        await asyncio.sleep(seconds)
        return (trainer.stats().steps - before) / seconds

    async with asyncrl.Trainer(partial(SlowEnv, "CartPole-v1"), actors=256, processes=2) as trainer:
        training = asyncio.create_task(trainer.run())
        for _ in range(KILLS):
            await asyncio.sleep(3)
            usual = await rate(8)
            max(psutil.Process().children(), key=psutil.Process.nice).kill()
            killed = time.monotonic()
            while await rate(WINDOW) < 0.9 * usual:
                pass
            print(f"back at 90% of {usual:,.0f} steps/s within {time.monotonic() - killed:.1f} s")
        trainer.stop()
        print((await training).lost_steps, "steps lost in all")


if __name__ == "__main__":
    logging.getLogger("asyncrl").setLevel(logging.ERROR)
    asyncio.run(main())
