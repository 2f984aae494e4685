"""Weights that reach a machine once, and failing over between learners."""

import asyncio
from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np

from asyncrl.wire import connection, relays
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.sharing import SharingConnection
from asyncrl.wire.socket import Socket
from asyncrl.wire.weights import Assembler, to_chunks
from tests.toys import until
from tests.wire.test_protocol import segment, state

LARGE = relays.RELAYED_BYTES // 4


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_each_machine_gets_one_copy_and_another_takes_over_from_a_silent_relay(
    tmp_path_factory, monkeypatch
):
    monkeypatch.setattr(connection, "HELLO_SECONDS", 0.02)
    monkeypatch.setattr(relays, "PATIENCE", 10_000)
    copies, held, tasks, ends = Counter(), {}, {}, {}

    def send(message, to):
        copies[to] += message.kind == "weights"
        return socket.send(message, to)

    def exchange():
        socket.drain(hub.receive)
        hub.answer(0, 1)

    async def publish(version, size=LARGE):
        copies.clear()
        hub.publish(state(version, size))
        exchange()
        await until(lambda: all(name in held and held[name].version == version for name in ends))
        assert all((held[name].weights["w"] == version).all() for name in ends)
        return sorted(copies.elements())

    with closing(Socket.bind("tcp://127.0.0.1:*")) as socket:
        hub = Hub(send, None)
        tasks[b""] = asyncio.create_task(socket.read(exchange))
        try:
            for name in (b"a0", b"a1", b"a2", b"a3", b"b1", b"b2"):
                folder = None if name == b"a0" else str(tmp_path_factory.mktemp("r"))
                ends[name] = end = SharingConnection(partial(held.__setitem__, name), int, folder)
                end.uplink.whereabouts["machine"], end.uplink.envs = name[:1].decode(), 1
                tasks[name] = asyncio.create_task(end.serve(Route(socket.address), name))
            assert await publish(0, 10) == sorted(ends)
            await publish(1)
            await until(lambda: all(end.uplink.source for end in ends.values()))
            first, second = await publish(2)
            assert (first[:1], second[:1], await publish(3)) == (b"a", b"b", [first, second])

            del ends[first]
            await cancel([tasks[first]])
            with monkeypatch.context() as briefly:
                briefly.setattr(relays, "PATIENCE", 3)
                await publish(4)
            await until(lambda: len({end.uplink.source for end in ends.values()}) == 2)
            heir, same = await publish(5)
            assert (heir in (first, b"a0"), same) == (False, second)
        finally:
            await cancel(tasks.values())


def test_weights_memory_is_used_again_only_when_nothing_holds_it():
    assembler = Assembler()

    def receive(version):
        *_, last = map(assembler.add, to_chunks(state(version, 1_500_000)))
        return last.weights["w"][5:]

    kept = [receive(version) for version in range(3)]
    place = kept.pop(1).ctypes.data
    assert receive(3).ctypes.data == place
    assert [set(np.unique(weights)) for weights in kept] == [{0}, {2}]


async def test_a_connection_leaves_a_learner_that_is_out_of_reach_but_not_a_busy_one(tmp_path):
    with closing(Socket.bind("tcp://127.0.0.1:*")) as busy:
        group = [f"ipc://{tmp_path}/none", busy.address, f"ipc://{tmp_path}/other"]
        route, seen = Route(group[0], None, 0.1, group), set()
        task = asyncio.create_task(Connection(None, int).serve(route, b"peer"))
        await until(lambda: route.address == busy.address)
        for _ in range(80):
            seen.add(route.address)
            await asyncio.sleep(0.01)
        await cancel([task])
    assert seen == {group[1]}


def test_an_actor_takes_only_listed_addresses_that_it_may_use():
    listed = ["tcp://0.0.0.0:2", "tcp://10.0.0.2:3", "tcp://127.0.0.1:4", "ipc:///x", "nonsense"]
    far, near = Route("tcp://far:1", keys=object()), Route("tcp://127.0.0.1:1")
    for route in (far, near):
        route.spread(listed, b"peer")
    assert far.group == ["tcp://far:2", "tcp://10.0.0.2:3", "tcp://far:1"]
    assert near.group == ["tcp://127.0.0.1:2", *listed[2:4], "tcp://127.0.0.1:1"]


def test_the_streams_of_a_peer_that_died_are_closed():
    closed = []
    hub = Hub(lambda message, to: True, lambda segments: None, closed.extend)
    end = Connection(None, int).uplink
    end._send = partial(hub.receive, b"peer")
    for stream in (3, 4, 5, 6):
        end.put(replace(segment(0, 2, stream), truncated=np.array([stream == 6])))
    end.close([4])
    end.send_all()
    hub.dismiss(b"peer")
    assert closed == [4, 3, 5]
