"""W7: weights over tcp to receivers in other processes, beside raw ZMQ frames of the same bytes.

The weights are tensors of up to 16 MB.
Receivers get a transfer each, as on separate machines; or they share one, as on the same machine.
"""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median

import numpy as np
import uvloop

from asyncrl.tasks import race
from asyncrl.wire import keys
from asyncrl.wire.addresses import private_folder
from asyncrl.wire.codec import Message
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.sharing import SharingConnection
from asyncrl.wire.socket import Socket
from asyncrl.wire.weights import PolicyState
from benchmarks.findings import Findings, Options

MEGABYTES, RECEIVERS = (1, 50, 500), ((1, "apart"), (8, "apart"), (8, "sharing"))
TENSOR_BYTES, RAW_FRAME_BYTES = 16_000_000, 1 << 22
WARM_UP = 2  # rounds
LEAST_ROUNDS, LEAST_SECONDS = 5, 1.0


async def receive(way: str, address: str, name: str, key_file: str) -> None:
    """Take weights until the input closes, and print the loop's longest stall in ms."""
    route = Route(address, keys.ClientKeys.read(key_file) if key_file else None)
    held, stalls, ended = [None], [0.0], asyncio.Event()
    if way == "raw":
        socket = Socket.connect(address, name.encode(), route.keys)._socket
        socket.send(b"ready")
        while True:
            if len(socket.recv(copy=False)) == 1:  # the mark that ends a round
                socket.send(b"done")

    async def tick() -> None:
        # One receiver is watched: eight timers would take a fifth of the machine.
        await connection.wait_until(lambda: name == "0" and connection.uplink.version >= WARM_UP)
        while True:
            started = time.perf_counter()
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - started - 0.001)

    with private_folder() as folder:
        hold = partial(held.__setitem__, 0)
        connection = (
            Connection(hold, int) if way == "apart" else SharingConnection(hold, int, folder)
        )
        connection.uplink.envs = 1
        asyncio.get_running_loop().add_reader(0, ended.set)
        await race(partial(connection.serve, route, name.encode()), tick, ended.wait)
    print(1000 * max(stalls))


def rounds() -> Iterator[int]:
    yield from range(WARM_UP)
    started = time.perf_counter()
    for number in count(WARM_UP):
        if number > LEAST_ROUNDS and time.perf_counter() > started + LEAST_SECONDS:
            return
        yield number


async def send_weights(socket: Socket, weights: dict, names: list[bytes]) -> list[float]:
    hub, versions, news = Hub(socket.send, print), {}, asyncio.Event()

    def note(sender: bytes, message: Message) -> None:
        hub.receive(sender, message)
        versions[sender] = message["version"]

    def exchange() -> None:
        socket.drain(note)
        hub.answer(0, 1)
        news.set()

    async def publish() -> None:
        for version in rounds():
            started = time.perf_counter()
            hub.publish(PolicyState(weights, version))
            exchange()
            while any(versions.get(name) != version for name in names):
                news.clear()
                await news.wait()
            seconds.append(time.perf_counter() - started)
            if not version:
                await asyncio.sleep(1)  # for all to have found their relay

    seconds: list[float] = []
    await race(partial(socket.read, exchange), publish)
    return seconds


async def send_raw(socket: Socket, weights: dict, names: list[bytes]) -> list[float]:
    raw, seconds = socket._socket, []
    views = [tensor.view(np.uint8) for tensor in weights.values()]
    frames = [
        v[at : at + RAW_FRAME_BYTES] for v in views for at in range(0, len(v), RAW_FRAME_BYTES)
    ]
    ready = asyncio.Event()
    greetings = []

    def greet() -> None:  # in `read`, which also admits their keys
        greetings.append(raw.recv_multipart())
        if len(greetings) == len(names):
            ready.set()

    await race(partial(socket.read, greet), ready.wait)
    for _ in rounds():
        started = time.perf_counter()
        for name, frame in product(names, [*frames, b"."]):
            raw.send_multipart([name, frame], copy=False)
        for _ in names:
            raw.recv_multipart()
        seconds.append(time.perf_counter() - started)
    return seconds


async def measure(way: str, weights: dict, receivers: int, files: list) -> tuple[float, float]:
    """Seconds until all have one version, and the longest stall of one receiver's loop."""
    names = [b"%d" % number for number in range(receivers)]
    known = keys.ServerKeys.read(files[0], "actors") if files[0] else None
    with closing(Socket.bind("tcp://127.0.0.1:*", known)) as socket, ExitStack() as stack:
        children = []
        for name in names:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                way,
                socket.address,
                name,
                files[1],
            ]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            children.append(stack.enter_context(subprocess.Popen(command, **pipes)))
            stack.callback(children[-1].kill)
        seconds = await (send_raw if way == "raw" else send_weights)(socket, weights, names)
        stall = 0 if way == "raw" else max(float(child.communicate()[0]) for child in children)
    return median(seconds[WARM_UP:]), stall


def compare(options: Options) -> Findings:
    header = ("W7: MB", "Receivers", "Link", "GB/s in all", "Raw frames", "Share", "Stall, ms")
    findings = Findings(header)
    with tempfile.TemporaryDirectory() as folder:
        links = {"plain": ["", ""], "CURVE": keys.generate(Path(folder), [], ["actor"])}
        for size, (receivers, ours), link in product(MEGABYTES, RECEIVERS, links):
            data = np.ones(size * 1_000_000 // 4, np.float32)
            weights = dict(enumerate(np.array_split(data, -(-data.nbytes // TENSOR_BYTES))))
            runs = [
                [uvloop.run(measure(way, weights, receivers, links[link])) for way in (ours, "raw")]
                for _ in range(options.repeats or 3)
            ]
            (taken, stall), (raw, _) = np.median(runs, 0)
            rates = [f"{size * receivers / 1000 / seconds:.2f}" for seconds in (taken, raw)]
            cells = (str(size), f"{receivers} {ours}", link, *rates)
            findings.rows.append((*cells, f"{raw / taken:.0%}", f"{stall:.0f}"))
    return findings


if __name__ == "__main__":
    uvloop.run(receive(*sys.argv[1:]))
