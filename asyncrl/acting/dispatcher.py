"""The loop that records what actors did and tells them what to do next, a batch at a time."""

import asyncio
import time
from collections import OrderedDict
from itertools import islice
from typing import NoReturn

import numpy as np

from asyncrl.acting.collector import Collector
from asyncrl.arrays import Array
from asyncrl.serving.runner import Runner
from asyncrl.wire.uplink import Uplink

Request = asyncio.Future[Array | None]  # an actor's actions, or None when it is to leave


class Dispatcher:
    """Serves actors in the order that they ask. Actor `slot` has `width` rows of the board.

    It never waits for a batch to fill, so no env waits for another: whoever asked during one turn
    of the loop is answered in the next. At most `rows_per_turn` rows are, which bounds the time
    that the released actors then take from everything else on the loop.
    """

    def __init__(
        self, collector: Collector, runner: Runner, uplink: Uplink, width: int, rows_per_turn: int
    ) -> None:
        self._collector = collector
        self._runner = runner
        self._uplink = uplink
        self._width = width
        self._actors_per_turn = max(rows_per_turn // width, 1)
        self._create_future = asyncio.get_running_loop().create_future
        self._requests: OrderedDict[int, Request] = OrderedDict()  # by slot, oldest first
        self._rows: Array = np.zeros((0, width), int)  # of each slot
        self._wakeup: asyncio.Future[None] | None = None
        self.running = False
        self.busy_seconds = 0.0
        self.blocked_seconds = 0.0  # running, but without credit

    def rows(self, slots: list[int]) -> Array:
        if max(slots) >= len(self._rows):
            self._rows = np.arange(2 * (max(slots) + 1) * self._width).reshape(-1, self._width)
        return self._rows.take(slots, 0).ravel()

    def request(self, slot: int) -> Request:
        request = self._requests[slot] = self._create_future()
        if self._wakeup is not None:
            self.wake()
        return request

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
        slots = list(islice(self._requests, self._actors_per_turn))
        requests = [self._requests.pop(slot) for slot in slots]
        rows = self.rows(slots)
        observations = self._collector.board.observation.take(rows, 0)
        result = await self._runner.run(observations, 1.0, None)
        recorder = self._collector.recorder
        if recorder.length != self._uplink.rollout_length:
            recorder.resize(self._uplink.rollout_length)
        recorder.decided(
            rows,
            observation=observations,
            action=result.samples,
            log_prob=result.log_probs,
            version=np.int32(result.version),
        )
        actions = result.actions.reshape(len(slots), self._width, *result.actions.shape[1:])
        for request, own in zip(requests, actions, strict=True):
            if not request.done():
                request.set_result(own)
