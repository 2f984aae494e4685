"""One script, here and on a Ray cluster of three nodes. Run it in a network namespace."""

import asyncio
import os
import signal
import tempfile

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import asyncrl
from tests.toys import balances, until

lost_folders = set()  # which no process was left to remove


async def train(launcher, meanwhile):
    async with asyncrl.Trainer("CartPole-v1", processes=2, launcher=launcher) as trainer:
        await trainer.scale(2)
        training = asyncio.create_task(trainer.run())
        await until(lambda: trainer.stats().updates)
        await trainer.scale(8)
        assert [actor.process for actor in trainer.actor_stats()] == [1] * 4 + [2] * 4
        await meanwhile(trainer)
        trainer.stop()
        await training
        stats = await trainer.run(until_return=475, seconds=90)
        assert (stats.solved, stats.actors, balances(stats)) == (True, 8, True)


def own_children(of):
    return [p for p in of.children(recursive=True) if "asyncrl.cluster.child" in command(p)]


def command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


async def lose_the_learners_node(trainer):
    nodes = {node: own_children(psutil.Process(raylet(node).pid)) for node in cluster.worker_nodes}
    assert sorted(map(len, nodes.values())) == [1, 2]
    node, learner = min(
        ((node, child) for node, own in nodes.items() for child in own), key=lambda p: p[1].nice()
    )
    [port] = [c.laddr.port for c in learner.net_connections() if c.status == "LISTEN"]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"\xff" + bytes(8) + b"\x7f\x03")  # the start of ZeroMQ's greeting
    assert b"CURVE" in await reader.readexactly(64)
    writer.close()
    lost_folders.update(child.cmdline()[-2] for child in nodes[node])
    trained = trainer.stats().trained_steps
    await asyncio.to_thread(cluster.remove_node, node, allow_graceful=False)
    await until(lambda: trainer.stats().policy_version > 1_000_001)
    await until(lambda: trainer.stats().trained_steps > trained)


def raylet(node):
    return node.all_processes["raylet"][0].process


async def main():
    await train(None, lambda trainer: asyncio.sleep(0))
    handler = signal.getsignal(signal.SIGTERM)
    await train(asyncrl.Ray(address=cluster.address), lose_the_learners_node)
    assert signal.getsignal(signal.SIGTERM) is handler
    await until(lambda: not own_children(psutil.Process()))
    assert {entry.path for entry in os.scandir(folder) if "asyncrl" in entry.name} <= lost_folders

    crowded = asyncrl.Ray(learner_options={"num_cpus": 99}, patience=0.5)
    with pytest.raises(asyncrl.ProcessError, match=r"no room for the learner .*'num_cpus': 99"):
        await asyncrl.Trainer("CartPole-v1", processes=0, launcher=crowded).__aenter__()
    print("solved twice")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_worker_prestart": "0"}
        for name, value in (("initial_delay_ms", 0), ("period_ms", 200), ("failure_threshold", 3)):
            os.environ[f"RAY_health_check_{name}"] = str(value)
        small = {"object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
        head = {"num_cpus": 0, "include_dashboard": False, **small}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=3, **small)
            asyncio.run(main())
        finally:
            ray.shutdown()
            cluster.shutdown()
