"""A client that knows only docs/protocol.md, and one that gets it wrong in every way."""

import asyncio
import json
import random
import struct

import msgpack
import pytest
import zmq
import zmq.asyncio

from asyncrl import Trainer, connect
from asyncrl.remote import receipts
from tests.desks import PAIR, with_traffic
from tests.remote.test_client import policy, serving  # noqa: F401


class Plain:
    """Uses pyzmq and msgpack alone."""

    def __init__(self, context, address, name="a random name"):
        self.socket, self.number = context.socket(zmq.DEALER), 0
        self.name, self.socket.linger = name, 0
        self.socket.connect(address)

    def frames(self, kind, observation=None, **fields):
        self.number += 1
        fields = {"client": self.name, "request": self.number, "answered": self.number, **fields}
        if observation is None:
            return [msgpack.packb([kind, fields, []])]
        header = [kind, fields, [["observation", "<f8", [1, 2]]]]
        return [msgpack.packb(header), struct.pack("<2d", *observation)]

    async def send(self, frames):
        await self.socket.send_multipart(frames)
        header, *data = await self.socket.recv_multipart()
        kind, fields, layout = msgpack.unpackb(header)
        return {"kind": kind, **fields, **{a[0]: d for a, d in zip(layout, data, strict=True)}}

    async def call(self, *arguments, **fields):
        return await self.send(self.frames(*arguments, **fields))


@pytest.fixture
def context():
    context = zmq.asyncio.Context()
    yield context
    context.destroy(0)


async def test_a_plain_client_plays_and_its_retry_outlasts_a_restart(context, tmp_path):
    async with Trainer(PAIR, run_dir=tmp_path) as trainer:
        client = Plain(context, address := await trainer.listen())
        description = json.loads((await client.call("describe"))["json"])
        assert description["inputs"] == {"observation": {"dtype": "<f4", "shape": [2]}}
        assert description["actions"] == {"action": {"dtype": "<i8", "shape": []}}
        assert struct.unpack("<q", (await client.call("action", [0, 1]))["action"])[0] in range(3)
        for kind in ("weights", "segments", "hello", "scale"):
            assert (await client.call(kind))["error"] == "ProtocolError"
        key = (await client.call("start", id="a", ttl=30))["episode"]
        act = client.frames("act", [0, 1], episode=key)
        first = await client.send(act)
    client.socket.close()

    async with Trainer(PAIR, run_dir=tmp_path, resume=True) as trainer:
        client = Plain(context, await trainer.listen(address))
        client.number = first["request"]
        assert await client.send(act) == first
        refusal = await client.call("reward", episode=key, reward=float("nan"))
        assert (refusal["kind"], refusal["error"]) == ("error", "ObservationError")
        await client.call("reward", episode=key, reward=2)
        assert not (await client.call("end", episode=key))["active"]
        client.socket.close()
        assert (trainer.stats().steps, trainer.stats().mean_return) == (1, 2)


def spoiled(rng, client, key):
    odd = [
        None,
        True,
        -1,
        2**64 - 1,
        1e308,
        float("nan"),
        "",
        "x" * 5000,
        "\0",
        key,
        0.5,
        b"",
        [[]],
    ]
    names = "episode id ttl default_reward reward_wait record reward step final truncated discard"
    names = [*names.split(), "deterministic", "answered", "request", "client"]
    kinds = [
        "describe",
        "action",
        "forward",
        "start",
        "find",
        "act",
        "reward",
        "override",
        "end",
        "abort",
        "leave",
        "grant",
    ]
    fields = {"episode": key} | {
        rng.choice(names): rng.choice(odd) for _ in range(rng.randrange(3))
    }
    frames = client.frames(rng.choice(kinds), rng.choice([None, [0, 1], [1e308, 0]]), **fields)
    kind, fields, layout = msgpack.unpackb(frames[0])
    match rng.randrange(8):
        case 0:
            at = rng.randrange(len(frames[0]))
            frames[0] = frames[0][:at] + rng.randbytes(rng.randrange(3)) + frames[0][at + 1 :]
        case 1:
            frames = [rng.choice([b"", b"\x91" * 9000, b"\xdd\xff\xff\xff\xff", b"\x80" * 20_000])]
        case 2:
            frames += [b"more"] * rng.choice([1, 300])
        case 3 | 4 | 5:
            shape = rng.choice(
                [[], [0], [0, 2], [2], [1], [1, 3], [1, 1, 2], [2000, 2], [0, 2**62]]
            )
            dtype = rng.choice(["|b1", "|u1", "<u8", "<f2", "<f4", ">f4", "|O"])
            size = int(dtype[2:] or 8) * (
                shape[0] * (shape[-1] if shape[1:] else 1) if shape else 1
            )
            name = rng.choice(["observation", "action", "state", "action_mask", "other", 7])
            header = [kind, fields, [*layout, [name, dtype, shape]]]
            frames = [msgpack.packb(header), *frames[1:], rng.randbytes(size)]
    return frames


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
async def test_no_message_stops_the_server_or_disturbs_another_client(policy, context, seed):  # noqa: F811
    rng, failures, visits = random.Random(seed), [], 0
    asyncio.get_running_loop().set_exception_handler(lambda _, failure: failures.append(failure))

    async def visit(_):
        nonlocal visits
        async with client.episode() as episode:
            await episode.act([7, 7])
            await episode.reward(7)
            await episode.end()
        visits += 1

    async def misbehave():
        for number in range(40):
            rogue = Plain(context, address, f"rogue {number}")
            key = (await rogue.call("start"))["episode"]
            for _ in range(50):
                await rogue.socket.send_multipart(spoiled(rng, rogue, key))
            last = rogue.frames("describe")
            await rogue.socket.send_multipart(last)
            while len(await rogue.socket.recv_multipart()) < 4:  # only a description has more
                pass
            if number % 10 == 0:
                await rogue.socket.send_multipart([last[0], bytes(9 << 20)])
                await asyncio.sleep(0.05)
            rogue.socket.close()

    async with serving(policy) as (bench, address), connect(address) as client:
        await with_traffic(misbehave(), visit, 2)
        bench.desk.abort_all(discard=False)
        bench.wait(1e9)
        steps = await bench.all_steps()
    assert failures == []
    assert (steps.reward[steps.observation[:, 0] == 7] == 7).sum() >= visits > 0


def test_receipts_go_when_confirmed_or_old_and_are_bounded(monkeypatch):
    monkeypatch.setattr(receipts, "MOST_PER_CLIENT", 3)
    kept = receipts.Receipts()
    for number in range(3):
        assert kept.recall("a", number, 0) is None
        kept.keep("a", number, [b"%d" % number])
    with pytest.raises(receipts.OverloadedError):
        kept.recall("a", 3, 0)
    assert [kept.recall("a", number, 2) for number in range(4)] == [[], [], [b"2"], None]
    monkeypatch.setattr(receipts, "KEEP_SECONDS", -1)
    kept.recall("b", 0, 0)
    assert kept.pack() == [("b", 0, [])]
