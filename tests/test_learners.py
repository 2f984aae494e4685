"""Several learners, of one trainer and of several."""

import asyncio
import io
import textwrap
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from asyncrl import DQN, PPO, Limits, Rank, Ray, SettingsError, Trainer
from asyncrl.learning.colleague import portions
from asyncrl.wire.codec import Message
from asyncrl.wire.socket import Socket
from asyncrl.wire.uplink import Uplink
from asyncrl.wire.visits import new_name
from tests.hosts import run_isolated
from tests.test_supervision import children
from tests.toys import Census, Counter, balances, until
from tests.wire.test_protocol import segment


async def visit(end, name, address, is_done, hears=lambda message: True):
    """Keep the uplink connected to this address until `is_done`. Returns the addresses listed."""
    listed = []

    def receive(_, message):
        listed[:] = message.fields.get("addresses", "").split() or listed
        if hears(message):
            end.receive(message)

    with closing(Socket.connect(address, name)) as socket:
        end._send = socket.send
        async with asyncio.timeout(30):
            while not (is_done() and listed):
                end.hello()
                socket.send(Message("report", {"actors": 1, "episodes": 0, "rebuilds": 0}))
                await asyncio.sleep(0.02)
                socket.drain(receive)
    return listed


@pytest.mark.cold
async def test_two_learners_share_one_loops_steps_outlive_a_death_and_hand_an_actor_over(leftovers):
    left, census = leftovers(), Census()
    options = {"actors": 8, "processes": 0, "learners": 2, "transport": "tcp"}
    async with Trainer(lambda: Counter(census), PPO(batch_size=256), **options) as trainer:
        stats = await trainer.run(steps=1000)
        assert (stats.steps, stats.trained_steps, balances(stats)) == (census.steps, 1024, True)

        # A call that the first has yet to answer when the second dies is made again.
        first, second = sorted(children()[0], key=lambda child: child.pid)
        first.suspend()
        saving = asyncio.create_task(trainer.save(io.BytesIO()))
        await asyncio.sleep(0.05)
        second.kill()
        await asyncio.wait_for(saving, 60)
        stats = await trainer.run(steps=1000)
        assert (stats.steps, stats.trained_steps, balances(stats)) == (census.steps, 2048, True)
        assert (stats.restarts, stats.policy_version) == (1, 1_000_004)

        # The first learner takes steps whose acknowledgement is lost, and the second gets them too.
        await trainer.scale(0)
        first, name, end = await trainer.admit_actors(), new_name(), Uplink(None, lambda _: None)
        training = asyncio.create_task(trainer.run())
        doors = await visit(end, name, first, lambda: end.version >= 0)
        assert (len(doors), doors[0]) == (2, first)
        for start in (0, 10):
            end._send = lambda message: False
            steps = segment(start, 10, width=3)
            end.put(replace(steps, log_prob=np.zeros(10, np.float32)))
            end.send_all()
            if not start:
                arrived = lambda: trainer.stats().steps == census.steps + 10  # noqa: E731
                await visit(end, name, first, arrived, lambda m: not m.fields.get("received"))
        assert end.steps == 20
        await visit(end, name, doors[1], lambda: not end.steps)
        await until(lambda: trainer.stats().steps >= census.steps + 20)
        trainer.stop()
        stats = await training
        assert (stats.steps, balances(stats)) == (census.steps + 20, True)
        assert stats.policy_version < 1_000_100
    assert not left()


@pytest.mark.parametrize("seed", range(5))
def test_portions_make_a_batch_and_take_from_the_learner_that_holds_least(seed):
    rng = np.random.default_rng(seed)
    for _ in range(200):
        held = rng.permutation([2000, *rng.choice([0, 1, 2, 50, 900], 3)]).tolist()
        each = np.array(portions(held, steps := int(rng.integers(2, 2001))))
        assert (each.sum(), (each <= held).all()) == (steps, True)
        assert np.abs(each - np.array(held) * steps / sum(held)).max() < 1
        assert each[np.array(held) == min(filter(None, held))].any()


SCRIPT = """
    import asyncio, os, pathlib, zlib
    import asyncrl

    rank = int(os.environ["RANK"])

    def say(*facts):
        with open(f"rank{rank}", "a") as file:
            print(*facts, file=file)

    def digest(path):
        weights = asyncrl.load(path).weights
        return zlib.crc32(b"".join(weights[name].tobytes() for name in sorted(weights)))

    async def main():
        options = {"actors": 8 * rank, "envs_per_actor": 8, "processes": 0, "run_dir": "run"}
        async with asyncrl.Trainer("CartPole-v1", **options) as trainer:
            stats = await (trainer.run() if rank else trainer.run(until_return=100))
            assert stats.solved
            assert stats.steps == stats.trained_steps + stats.pending_steps
            await trainer.save(f"{rank}.safetensors")
            say(stats.trained_steps, stats.policy_version, digest(f"{rank}.safetensors"))

    asyncio.run(main())
    assert rank or digest("run") == digest("0.safetensors")

    os.environ["MASTER_PORT"] = "29777"  # which is not torchrun's, so rank 0 holds the meeting
    agent = asyncrl.PPOAgent(env="CartPole-v1", env_num=2, rank=rank, world_size=2, seed=rank)
    if not rank:
        agent.load("run")
    stats = agent.train(1000, progress=False)
    agent.save(f"{rank}.safetensors")
    say(stats.trained_steps, stats.policy_version, digest(f"{rank}.safetensors"))
"""


def test_trainers_and_agents_under_torchrun_end_together_with_the_same_weights(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    run_isolated(tmp_path, "-m", "torch.distributed.run", "--nproc-per-node=2", "script.py")
    first, second = ((tmp_path / f"rank{rank}").read_text().splitlines() for rank in (0, 1))
    assert first == second
    before, after = (int(line.split()[0]) for line in first)
    assert 0 < before <= after - 1000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Trainer(Counter, learners=0), "at least 1"),
        (lambda: Trainer(Counter, learners=2, reproducible=True), "has one learner"),
        (lambda: Trainer(Counter, DQN(), learners=Rank(0, 2)), "DQN has one replay buffer"),
        (lambda: Rank(2, 2), "below world_size"),
        (lambda: Rank(0, 2, "tcp://host"), "is like 10.0.0.1:29500"),
        (lambda: Trainer(Counter, launcher="ray"), "must be an asyncrl.Ray"),
        (lambda: Ray(address="ray://head:10001"), "one of the cluster's machines"),
        (lambda: Trainer(Counter, launcher=Ray(), limits=Limits(serial_builds=True)), "not on Ray"),
    ],
)
async def test_what_cannot_be_spread_is_refused(make, message):
    with pytest.raises(SettingsError, match=message):
        await make().__aenter__()
