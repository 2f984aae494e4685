"""The loop that records what actors did and tells them what to do next, a batch at a time."""

import asyncio
import math
import time
from itertools import compress
from typing import NoReturn

import numpy as np

from asyncrl.acting.collector import Collector
from asyncrl.arrays import Array
from asyncrl.serving.runner import Runner
from asyncrl.wire.uplink import Uplink

Request = asyncio.Future[Array | None]  # an actor's actions, or None when it is to leave


class Dispatcher:
    """Serves actors in the order that they ask. Each has a slot: `shape` rows of the board.

    It never waits for a batch to fill, so no env waits for another: whoever asked during one turn
    of the loop is answered in the next. At most `rows_per_turn` rows are, which bounds the time
    that the released actors then take from everything else on the loop.
    """

    def __init__(
        self,
        collector: Collector,
        runner: Runner,
        uplink: Uplink,
        shape: tuple[int, ...],
        rows_per_turn: int,
    ) -> None:
        self._collector = collector
        self._runner = runner
        self._uplink = uplink
        self._shape = shape
        self._width = width = math.prod(shape)
        self._actors_per_turn = max(rows_per_turn // width, 1)
        self._create_future = asyncio.get_running_loop().create_future
        self._slots: list[int] = []  # of the actors that are waiting, oldest first
        self._requests: list[Request] = []
        self._withdrawn = 0  # since those lists were last purged
        self._rows: Array = np.zeros((0, width), int)  # of each slot
        self._wakeup: asyncio.Future[None] | None = None
        self.running = False
        self.is_deciding = False  # for actors that will step, even if it has stopped running since
        self.busy_seconds = 0.0
        self.blocked_seconds = 0.0  # running, but without credit

    def rows(self, slots: list[int]) -> Array:
        if self._width == 1:
            return np.array(slots)
        if max(slots) >= len(self._rows):
            self._rows = np.arange(2 * (max(slots) + 1) * self._width).reshape(-1, self._width)
        return self._rows.take(slots, 0).ravel()

    def request(self, slot: int) -> Request:
        request = self._create_future()
        self._slots.append(slot)
        self._requests.append(request)
        if self._wakeup is not None:
            self.wake()
        return request

    def withdraw(self, request: Request) -> None:
        """Answer a waiting actor with None, so that it leaves."""
        request.set_result(None)
        self._withdrawn += 1
        if 2 * self._withdrawn > len(self._requests):  # so that each departure costs a constant
            self._slots, self._requests = _unanswered(self._slots, self._requests)
            self._withdrawn = 0

    def wake(self) -> None:
        wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None and not wakeup.done():
            wakeup.set_result(None)

    async def serve(self) -> NoReturn:
        while True:
            started = time.perf_counter()
            self._collector.collect()
            if self._can_act():
                await self._act()
            idle_since = time.perf_counter()
            self.busy_seconds += idle_since - started
            if self._can_act():
                await asyncio.sleep(0)
                continue
            blocked = self.running and not self._uplink.has_credit
            self._wakeup = wakeup = self._create_future()
            await wakeup
            if blocked:
                self.blocked_seconds += time.perf_counter() - idle_since

    def _can_act(self) -> bool:
        return self.running and bool(self._requests) and self._uplink.has_credit

    async def _act(self) -> None:
        turn = slice(self._actors_per_turn)
        slots, requests = self._slots[turn], self._requests[turn]
        del self._slots[turn], self._requests[turn]
        if self._withdrawn:
            slots, requests = _unanswered(slots, requests)
            if not self._requests:
                self._withdrawn = 0
            if not slots:
                return
        rows = self.rows(slots)
        board, recorder = self._collector.board, self._collector.recorder
        observations = board.observation.take(rows, 0)
        fields = board.layout.split(observations)
        self.is_deciding = True
        result = await self._runner.run(fields, len(rows), streams=recorder.stream[rows])
        self.is_deciding = False
        if result.state is not None:
            # An actor may have left during the forward pass, and another taken its rows.
            stayed = np.repeat([not request.done() for request in requests], self._width)
            board.remember(rows[stayed], result.state[stayed])
        if recorder.length != self._uplink.rollout_length:
            recorder.resize(self._uplink.rollout_length)
        recorder.decided(
            rows,
            observation=observations,
            action=result.samples,
            log_prob=result.log_probs,
            version=np.int64(result.version),
        )
        actions = result.actions.reshape(len(slots), *self._shape, *result.actions.shape[1:])
        for request, own in zip(requests, actions, strict=True):
            if not request.done():
                request.set_result(own)


def _unanswered(slots: list[int], requests: list[Request]) -> tuple[list[int], list[Request]]:
    keep = [not request.done() for request in requests]
    return list(compress(slots, keep)), list(compress(requests, keep))
