"""The two ends of the protocol, joined by a simulated link and by real sockets."""

import asyncio
import random
from collections import deque
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import zmq

from asyncrl.errors import ProtocolError
from asyncrl.tasks import race
from asyncrl.wire import uplink, weights
from asyncrl.wire.codec import Message
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.segments import SegmentQueue, Segments
from asyncrl.wire.socket import Socket
from asyncrl.wire.uplink import Uplink
from asyncrl.wire.weights import PolicyState
from tests.toys import until


def segment(start, length, stream=0, width=1):
    """Steps whose reward and observation are their index."""
    index = np.arange(start, start + length + 1)
    observations = index[:, None].repeat(width, 1).astype(np.float64)
    return Segments(
        observation=observations[:-1],
        action=np.zeros(length, int),
        log_prob=np.zeros(length),
        version=np.zeros(length, int),
        reward=index[:-1].astype(float),
        terminated=np.zeros(length, bool),
        stream=np.array([stream]),
        start=np.array([start]),
        length=np.array([length]),
        truncated=np.array([True]),
        next_observation=observations[-1:],
    )


def state(version, size=100):
    return PolicyState({"w": np.full(size, version, np.float32)}, version)


@pytest.mark.parametrize("seed", range(10))
def test_a_queue_cuts_anywhere_without_changing_a_transition(seed):
    rng, queue, ends = random.Random(seed), SegmentQueue(), [0]
    for _ in range(10):
        parts = []
        for _ in range(rng.randint(1, 4)):
            parts.append(segment(ends[-1], rng.randint(1, 9)))
            ends.append(ends[-1] + len(parts[-1]))
        queue.put(Segments.join(parts))
    position = 0
    while queue.steps:
        wanted = rng.randint(1, min(queue.steps, 20))
        taken = Segments.checked(vars(queue.take(wanted)))
        assert taken.reward.tolist() == list(range(position, position + wanted))
        after = position + taken.length.cumsum()
        assert taken.start.tolist() == (after - taken.length).tolist()
        assert taken.next_observation[:, 0].tolist() == after.tolist()
        assert taken.truncated.tolist() == [end in ends for end in after]
        position += wanted
    assert position == ends[-1]


def test_segments_whose_columns_disagree_are_refused():
    with pytest.raises(ProtocolError, match="disagree"):
        Segments.checked(vars(segment(0, 4)) | {"length": np.array([5])})


@pytest.mark.parametrize("seed", range(20))
def test_a_link_that_drops_and_repeats_loses_and_duplicates_nothing(seed, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_BYTES", 200)
    monkeypatch.setattr(uplink, "MESSAGE_BYTES", 500)
    rng, up, down, arrived, adopted = random.Random(seed), deque(), deque(), [], []
    faults = 0.2

    def transmit(link, message):
        link.extend([message] * (rng.choice([0, 2]) if rng.random() < faults else 1))
        return True

    hub = Hub(lambda message, _: transmit(down, message), arrived.append)
    end = Uplink(lambda message: transmit(up, message), adopted.append)
    end.envs = 1
    sent = version = 0

    def exchange():
        while up and rng.random() < 0.9:
            hub.receive(b"peer", up.popleft())
        hub.answer(credit=40, rollout_length=8)
        while down and rng.random() < 0.9:
            end.receive(down.popleft())

    for _ in range(400):
        if end.has_credit:
            end.put(segment(sent, length := rng.randint(1, 8)))
            sent += length
        assert end.steps < 40 + 8
        if rng.random() < 0.2:
            hub.publish(state(version := version + 1))
        if rng.random() < 0.2:
            end.hello()
        exchange()
    faults = 0
    end.send_all()
    for _ in range(30):
        end.hello()
        exchange()

    assert sent > 300
    assert Segments.join(arrived).reward.tolist() == list(range(sent))
    assert end.steps == 0
    versions = [received.version for received in adopted]
    assert versions == sorted(set(versions))
    assert versions[-1] == version
    assert all((received.weights["w"] == received.version).all() for received in adopted)


def test_among_many_peers_a_message_costs_one_grant_and_new_credit_reaches_all():
    sent = []
    hub = Hub(lambda message, to: sent.append(to), None)
    hello = Message("hello", {"envs": 1, "sent": 0, "acknowledged": 0, "version": -1, "pull": 0})
    for number in range(100):
        hub.receive(b"%d" % number, hello)
    for credit, speaker, grants in [(1000, None, 100), (500, b"7", 1), (900, None, 100)]:
        sent.clear()
        if speaker:
            hub.receive(speaker, hello)
        hub.answer(credit, 8)
        assert len(sent) == grants
    hub.shelve(b"7")
    assert hub.envs == 99


def test_credit_is_shared_by_env_count_and_one_snapshot_is_in_flight_at_most():
    sent = []
    hub = Hub(lambda message, to: sent.append((to, message)), None)
    for name, envs in ((b"a", 3), (b"b", 1)):
        hub.receive(
            name,
            Message(
                "hello", {"envs": envs, "sent": 0, "acknowledged": 0, "version": -1, "pull": 1}
            ),
        )
    for version in range(5):
        hub.publish(state(version))
        hub.answer(credit=100, rollout_length=8)
    assert [(to, m.kind, m.fields.get("credit")) for to, m in sent] == [
        (b"a", "weights", None),
        (b"a", "grant", 75),
        (b"b", "weights", None),
        (b"b", "grant", 25),
    ]


@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_real_sockets_survive_a_rebind_cancelled_reads_and_junk(run_loop, transport, tmp_path):
    async def main():
        socket = Socket.bind(f"ipc://{tmp_path}/s" if transport == "ipc" else "tcp://127.0.0.1:*")
        address, arrived, adopted = socket.address, [], []
        hub = Hub(lambda message, to: socket.send(message, to), arrived.append)
        hub.publish(state(7, size=3_000_000))  # several chunks
        connection = Connection(adopted.append, lambda: None)
        connection.uplink.envs = 1

        def drain():
            socket.drain(hub.receive)
            hub.answer(credit=64, rollout_length=8)

        async def learn():
            nonlocal socket
            rebound = False
            while (steps := sum(map(len, arrived))) < 1600:
                await race(partial(socket.read, drain), partial(asyncio.sleep, 0.001))
                if steps > 400 and not rebound:
                    await asyncio.sleep(0.02)  # so that there is unread input to lose
                    socket.close()
                    socket, rebound = Socket.bind(address), True

        async def act():
            with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
                stranger.linger = 0
                stranger.connect(address)
                stranger.send_multipart([b"junk", b"more"])
                for index in range(200):
                    await connection.wait_until(lambda: connection.uplink.has_credit)
                    connection.uplink.put(segment(8 * index, 8, width=2000))  # over 64 KiB
                connection.uplink.send_all()
                await until(lambda: False)

        try:
            await race(learn, act, lambda: connection.serve(Route(address), b"peer"))
        finally:
            socket.close()
        return arrived, adopted

    arrived, adopted = run_loop(main())
    observations = Segments.join(arrived).observation
    assert (observations == np.arange(1600)[:, None]).all()
    assert [(got.version, got.weights["w"].sum()) for got in adopted] == [(7, 21_000_000)]


async def test_a_send_to_nobody_fails_at_once():
    with closing(Socket.bind("tcp://127.0.0.1:*")) as router:
        assert not router.send(Message("grant"), to=b"nobody")


@pytest.mark.parametrize(("snapshot_at", "wanted"), [(1, [4, 5]), (4, [5])])
def test_a_new_hub_takes_only_what_neither_its_snapshot_nor_an_acknowledgement_covers(
    snapshot_at, wanted
):
    arrived = []
    hub = Hub(lambda message, _: end.receive(message), lambda segments: None)
    end = Uplink(lambda message: hub.receive(b"peer", message), None)
    for number in range(1, 6):
        end.put(segment(number, 1))
        end.send_all()
        if number == 3:
            hub.answer(100, 1)
        if number == snapshot_at:
            marks = hub.marks
    hub = Hub(lambda message, _: end.receive(message), arrived.append)
    hub.inherit(marks)
    end.hello()
    hub.answer(100, 1)
    assert [int(part.start[0]) for part in arrived] == wanted


@pytest.mark.parametrize("seed", range(10))
def test_weights_of_any_sizes_and_dtypes_arrive_as_they_were(seed, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK_BYTES", 512)
    rng, assembler = np.random.default_rng(seed), weights.Assembler()
    shapes, dtypes = [(), (0,), (3,), (5, 7), (40, 33)], ["?", "f2", "f4", "i8"]
    sent = {
        str(name): (99 * rng.random(shapes[rng.integers(5)]).T).astype(rng.choice(dtypes))
        for name in range(seed * 3)
    }
    *first, last = weights.to_chunks(PolicyState(sent, 4))
    assert [assembler.add(chunk) for chunk in first] == [None] * len(first)
    arrived = assembler.add(last)
    assert (arrived.version, arrived.weights.keys()) == (4, sent.keys())
    for name, array in arrived.weights.items():
        np.testing.assert_array_equal(array, sent[name], strict=True)
        assert array.flags.aligned
