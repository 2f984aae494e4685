"""What each connected actor process costs the learner.

Run it as `python -m benchmarks.cluster.peers`. One process simulates them all. Each has a real
connection and 64 envs, pulls the weights, and makes up its share of 20,000 steps a second.
"""

import asyncio
import resource
import subprocess
import sys
import time

import numpy as np
import psutil
import uvloop

import asyncrl
from asyncrl.wire.codec import Message
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.segments import Segments
from asyncrl.wire.visits import new_name

PEERS, ENVS, STEPS_PER_SECOND, LENGTH = (1, 50, 200, 500), 64, 20_000, 8
ALGORITHM = asyncrl.PPO(batch_size=8192, rollout_length=LENGTH)  # the same work at any count
WARM_UP, SECONDS, TICK = 5, 10, 0.1


def made_up(count: int, version: int, rng: np.random.Generator) -> Segments:
    steps, rows = count * LENGTH, rng.normal(size=(count * LENGTH, 4)).astype(np.float32)
    return Segments(
        observation=rows,
        action=rng.integers(2, size=steps),
        log_prob=np.full(steps, np.log(0.5), np.float32),
        version=np.full(steps, version),
        reward=np.ones(steps),
        terminated=np.zeros(steps, bool),
        stream=np.arange(count),
        start=np.zeros(count, int),
        length=np.full(count, LENGTH),
        truncated=np.ones(count, bool),
        next_observation=rows[:count],
    )


async def simulate(address: str, peers: int) -> None:
    rng = np.random.default_rng(0)

    async def act(connection: Connection) -> None:
        uplink, segments = (
            connection.uplink,
            max(round(STEPS_PER_SECOND * TICK / LENGTH / peers), 1),
        )
        period, due = segments * LENGTH * peers / STEPS_PER_SECOND, time.monotonic()
        reported = due = due + period * rng.random()
        uplink.envs = ENVS
        while True:
            await asyncio.sleep((due := due + period) - time.monotonic())
            if uplink.has_credit:
                uplink.put(made_up(segments, uplink.version, rng))
            if due > reported + 0.5:
                reported = due
                connection.send(Message("report", {"actors": ENVS, "episodes": 0, "rebuilds": 0}))

    async with asyncio.TaskGroup() as group:
        for _ in range(peers):
            connection = Connection(lambda state: None, lambda: None)
            group.create_task(connection.serve(Route(address), new_name()))
            group.create_task(act(connection))


async def measure(peers: int) -> None:
    async with asyncrl.Trainer("CartPole-v1", ALGORITHM, actors=0, processes=0) as trainer:
        [learner], training = psutil.Process().children(), asyncio.create_task(trainer.run())
        command = [sys.executable, "-m", __spec__.name, await trainer.admit_actors(), str(peers)]
        with subprocess.Popen(command) as simulator:
            try:
                await asyncio.sleep(WARM_UP)
                before, used = trainer.stats(), sum(learner.cpu_times()[:2])
                await asyncio.sleep(SECONDS)
                after, used = trainer.stats(), sum(learner.cpu_times()[:2]) - used
                megabytes = learner.memory_info().rss / 1e6
            finally:
                simulator.kill()
        trainer.stop()
        await training
    rate = (after.steps - before.steps) / SECONDS
    print(f"| {after.actors // ENVS} | {rate:,.0f} | {used / SECONDS:.1%} | {megabytes:.0f} |")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if sys.argv[1:]:
        uvloop.run(simulate(sys.argv[1], int(sys.argv[2])))
    else:
        print("| Actor processes | Steps/s | Learner, share of a core | MB |\n" + "|---" * 4 + "|")
        for count in PEERS:
            uvloop.run(measure(count))
