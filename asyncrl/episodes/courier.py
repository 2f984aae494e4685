"""Takes episodes' settled steps to the learner, as far as its credit goes."""

import asyncio
from collections.abc import Sequence
from functools import partial

import anyio
import numpy as np

from asyncrl.envs.actions import Actions
from asyncrl.episodes.desk import Desk
from asyncrl.episodes.story import Step
from asyncrl.reporting.stats import CrewReport
from asyncrl.tasks import race
from asyncrl.wire.connection import Connection, Route
from asyncrl.wire.segments import Segments

GATHER_SECONDS = 0.01  # between rounds, so that one message serves many episodes
WORK_PER_TURN = 256  # steps and episodes; the application's own work comes first


class Courier:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._books = desk.books
        self._connection = Connection(None, desk.books.stirred.set)
        self._uplink = self._connection.uplink
        self._uplink.has_episodes = self._uplink.holding = True

    @property
    def is_used(self) -> bool:
        return self._books.steps > 0 or self._books.held > 0

    async def wait_until_used(self) -> None:
        while not self.is_used:
            self._books.stirred.clear()
            await self._books.stirred.wait()

    async def serve(self, route: Route, identity: bytes) -> None:
        self._uplink.envs = 1
        await race(partial(self._connection.serve, route, identity), self._carry)

    def resume(self) -> None:
        self._uplink.holding = False
        self._books.stirred.set()

    async def pause(self, deliver: bool) -> None:
        """Send nothing more until `resume`. If `deliver`, wait until the learner has the rest."""
        self._uplink.holding = True
        if deliver:
            await self._connection.wait_until(lambda: not self._uplink.unacknowledged_steps)

    def report(self) -> CrewReport:
        books = self._books
        return CrewReport(
            steps=books.steps,
            pending_steps=books.pending_steps + self._uplink.steps,
            drop_reasons=dict(books.drops),
            episodes=books.episodes,
            recent_returns=list(books.recent_returns),
        )

    async def _carry(self) -> None:
        books, uplink = self._books, self._uplink
        while True:
            await books.stirred.wait()
            await anyio.sleep(GATHER_SECONDS)
            books.stirred.clear()
            uplink.envs = max(len(books.under_way), 1)
            books.ripe.update((story, None) for story in books.order.advance() if story.held)
            while books.ripe and uplink.has_credit and not (uplink.holding or self._desk.is_closed):
                self._send_some()
                await asyncio.sleep(0)

    def _send_some(self) -> None:
        books, uplink = self._books, self._uplink
        runs, work = [], 0
        while books.ripe and work < WORK_PER_TURN:
            story, _ = books.ripe.popitem(last=False)
            while steps := story.cut(uplink.rollout_length):
                runs.append((-story.key, steps))  # actors' streams count up from 0
                work += len(steps)
                if work >= WORK_PER_TURN:
                    books.ripe[story] = None
                    break
            work += 1
        if runs:
            uplink.put(_segments(runs, self._desk.layout.actions))
        uplink.close(books.closed_streams)
        books.closed_streams.clear()
        uplink.send_all()


def _segments(runs: Sequence[tuple[int, list[Step]]], actions: Actions) -> Segments:
    steps = [step for _, run in runs for step in run]
    return Segments(
        observation=np.array([step.row for step in steps]),
        action=np.array([step.sample for step in steps], actions.sample_dtype),
        log_prob=np.array([step.log_prob for step in steps], np.float32),
        version=np.array([step.version for step in steps], np.int64),
        reward=np.array([step.reward for step in steps], np.float64),
        terminated=np.array([step.terminated for step in steps]),
        stream=np.array([stream for stream, _ in runs]),
        start=np.array([run[0].index for _, run in runs]),
        length=np.array([len(run) for _, run in runs]),
        truncated=np.array([run[-1].truncated for _, run in runs]),
        next_observation=np.array([run[-1].reached for _, run in runs]),
    )
