"""A desk whose learner only listens, and applications for a real one."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl import Limits, Spaces
from asyncrl.episodes.courier import Courier
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.handle import EpisodeHost
from asyncrl.episodes.local import LocalEpisode
from asyncrl.serving.async_policy import OwnPolicy
from asyncrl.tasks import task_group
from asyncrl.wire.connection import Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.segments import Segments
from asyncrl.wire.socket import Socket
from tests.toys import until

PAIR = Spaces(Box(-np.inf, np.inf, (2,)), Discrete(3))


class Bench(EpisodeHost):
    def __init__(self, policy, limits):
        self.desk = Desk(OwnPolicy(policy, seed=0), limits)
        self.books, self.courier = self.desk.books, Courier(self.desk)
        self.parts, self.closed = [], []

    async def _start(self, terms):
        return LocalEpisode(self.desk, self.desk.start(terms))

    async def find_episode(self, id):
        return LocalEpisode(self.desk, self.desk.find(id))

    def wait(self, seconds):
        """Move the clock on, and ring the alarms that are then due."""
        self.books.epoch -= seconds
        for story in [*self.books.open.values(), *self.books.holding]:
            story.catch_up()

    @property
    def received(self):
        return sum(map(len, self.parts))

    async def all_steps(self):
        """All that the learner gets, once nothing is pending."""
        await until(lambda: not self.courier.report().pending_steps)
        report = self.courier.report()
        assert report.steps == self.received + sum(report.drop_reasons.values())
        return Segments.join(self.parts) if self.parts else None


@asynccontextmanager
async def bench_for(policy, rollout_length=4, **limits):
    bench = Bench(policy, Limits(**limits))
    with closing(Socket.bind("tcp://127.0.0.1:*")) as socket, closing(bench.desk):
        hub = Hub(socket.send, bench.parts.append, bench.closed.extend)

        def exchange():
            socket.drain(hub.receive)
            hub.answer(10_000, rollout_length)

        async with task_group() as group:
            group.start_soon(socket.read, exchange)
            group.start_soon(partial(bench.courier.serve, Route(socket.address), b"episodes"))
            bench.courier.resume()
            yield bench
            group.cancel_scope.cancel()


async def with_traffic(training, visit, visitors):
    """The result of `training`, during which each visitor makes one visit after another."""

    async def keep_visiting(rng):
        while True:
            await visit(rng)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(keep_visiting(np.random.default_rng(i))) for i in range(visitors)]
    tasks.append(result := asyncio.ensure_future(training))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            with suppress(asyncio.CancelledError):
                task.result()
    return result.result()
