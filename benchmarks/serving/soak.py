"""A listening trainer's memory under all the episodes that a client process can make.

Run it as `python -m benchmarks.serving.soak [MINUTES] [ALGORITHM]`. A tenth of the episodes are
abandoned, and clients come and go. SAC's learner can't keep up, so most of its steps are dropped.
"""

import asyncio
import subprocess
import sys

import numpy as np
import psutil
import uvloop
from gymnasium.spaces import Box

import asyncrl

SPACES = asyncrl.Spaces(Box(-np.inf, np.inf, (16,)), Box(-1, 1, (2,)))
CLIENTS, CALLERS, EPISODES = 8, 32, 20  # callers of each client, and episodes of each of those
ROWS = 10


async def load(address: str) -> None:
    rng = np.random.default_rng()

    async def play(client: asyncrl.Client) -> None:
        for _ in range(EPISODES):
            episode = await client.start_episode(id=rng.bytes(8).hex(), ttl=5)
            for observation in rng.normal(size=(rng.integers(1, 10), 16)):
                action = await episode.act(observation)
                await episode.reward(-abs(action - observation[:2]).sum())
            if rng.random() > 0.1:
                await episode.end()

    async def keep_connecting() -> None:
        while True:
            async with asyncrl.connect(address) as client:
                await asyncio.gather(*(play(client) for _ in range(CALLERS)))

    await asyncio.gather(*(keep_connecting() for _ in range(CLIENTS)))


async def watch(minutes: float, algorithm: object) -> None:
    async with asyncrl.Trainer(SPACES, algorithm) as trainer:
        [learner], training = psutil.Process().children(), asyncio.create_task(trainer.run())
        command = [sys.executable, "-m", __spec__.name, await trainer.listen()]
        with subprocess.Popen(command) as clients:
            processes = (psutil.Process(), learner, psutil.Process(clients.pid))
            print("| Minutes | Steps | Dropped | Trainer, MB | Learner | Clients |\n" + "|---" * 6)
            try:
                for row in range(1, ROWS + 1):
                    await asyncio.sleep(60 * minutes / ROWS)
                    stats = trainer.stats()
                    cells = [stats.steps, stats.dropped_steps]
                    cells += [round(each.memory_info().rss / 1e6) for each in processes]
                    print(f"| {minutes * row / ROWS:g} |", *(f"{n:,} |" for n in cells), flush=True)
                if clients.poll() is not None:
                    sys.exit("the clients failed")
            finally:
                clients.kill()
        trainer.stop()
        await training


if __name__ == "__main__":
    first, name = [*sys.argv[1:], *["10", "ppo"][len(sys.argv) - 1 :]]
    # A small buffer, which would otherwise grow for hours, as it should.
    algorithms = {"ppo": asyncrl.PPO(), "sac": asyncrl.SAC(buffer_size=1000)}
    uvloop.run(load(first) if "://" in first else watch(float(first), algorithms[name]))
