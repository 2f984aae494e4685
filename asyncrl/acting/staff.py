"""A crew's actors: hired, dismissed, and given new envs when theirs fail."""

import asyncio
import heapq
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NoReturn

import anyio
import numpy as np
from anyio.abc import TaskGroup

from asyncrl.acting.actor import Actor
from asyncrl.acting.collector import Collector
from asyncrl.acting.config import CrewConfig
from asyncrl.acting.dispatcher import Dispatcher
from asyncrl.acting.tally import Tally
from asyncrl.arrays import Array
from asyncrl.envs.pool import Lease
from asyncrl.envs.source import blame, is_left_open, overdue
from asyncrl.errors import ObservationError
from asyncrl.tasks import natively

ACTORS_PER_TURN = 4  # hired or dismissed; each builds or closes envs
# Steps that show that a fault has passed, as a whole episode does: of each env, or where episodes
# are known to be able to end, of all of an actor's together.
SOUND_STEPS, SOUND_STEPS_IN_ALL = 1000, 100
CHECKS_PER_DEADLINE = 4
STREAM_BITS = 32  # of one process; the number of its life goes above them


class Staff:
    def __init__(
        self,
        config: CrewConfig,
        group: TaskGroup,
        collector: Collector,
        dispatcher: Dispatcher,
        on_closed: Callable[[list[int]], None],
    ) -> None:
        """`on_closed` takes the streams that have ended."""
        self._config = config
        self._group = group
        self._collector = collector
        self._dispatcher = dispatcher
        self._on_closed = on_closed
        self.options: dict[str, Any] = {}  # every env holds this very dict
        self.tally = Tally(collector, config.width)
        self.actors: list[Actor] = []
        self.rebuilds, self.last_rebuilt_for = 0, ""
        self.failures: dict[Actor, int] = {}  # in a row, of those that have any
        self.faults: dict[Actor, Exception] = {}  # their latest, oldest first
        self.fatal: Exception | None = None
        self.failed = asyncio.Event()
        self.resized = asyncio.Event()
        self.resized.set()
        self._by_slot: dict[int, Actor] = {}  # leavers too
        self._free_slots: list[int] = []
        self._target = self._lives = 0
        self._leases: Sequence[Lease] = ()  # in the order of the actors

    def resize(self, actors: int, leases: Sequence[Lease] | None) -> None:
        """`resized` is set when the new actors' envs are built, or the leavers' envs closed."""
        self._target, self.resized = actors, asyncio.Event()
        self._leases = self._leases if leases is None else leases
        self._group.start_soon(self._resize, self.resized)

    async def wait_until_idle(self) -> None:
        for actor in list(self._by_slot.values()):
            while (self._dispatcher.is_deciding or not actor.is_idle) and not self.fatal:
                await anyio.sleep(0.001)

    def sort(self, failing_last: bool) -> list[int]:
        """Choose who is dismissed first, which is the last. Returns each one's former position."""
        order = sorted(
            range(len(self.actors)),
            key=lambda at: (self.actors[at] in self.failures) == failing_last,
        )
        self.actors = [self.actors[at] for at in order]
        self.tally.reorder(order)
        return order

    def forgive_the_sound(self) -> None:
        for actor in [actor for actor in self.failures if actor.fault is None]:
            if self._is_sound(actor):
                del self.failures[actor], self.faults[actor]

    def forgive_all(self) -> None:
        for actor in self.failures:
            actor.wake()
        self.failures.clear()
        self.faults.clear()

    def reject(self, rows: Array, error: ObservationError) -> None:
        """End the lives whose envs made these unusable steps."""
        fault = blame(self._config.source.name, error)
        for slot in set((rows // self._config.width).tolist()):
            self._by_slot[slot].fail(fault)
        if not self._config.supervision.retries:
            self.fail(fault)

    def fail(self, error: Exception) -> None:
        """Stop acting for good. The first error is the one that is reported."""
        self._dispatcher.running = False
        self.fatal = self.fatal or error
        self.failed.set()

    async def enforce_deadline(self) -> NoReturn:
        """Only async envs can be cancelled. An actor process's watchdog sees to the others."""
        seconds, name = self._config.supervision.step_deadline, self._config.source.name
        seen: dict[Actor, tuple[object, int]] = {}  # its step, and the checks that it has lasted
        while True:
            await anyio.sleep(seconds / CHECKS_PER_DEADLINE)
            before, seen = seen, {}
            for actor in self.actors:
                if not actor.is_idle:
                    step, checks = before.get(actor, (None, -1))
                    seen[actor] = (actor.step, checks + 1 if step is actor.step else 0)
                    if seen[actor][1] >= CHECKS_PER_DEADLINE:
                        actor.fail(overdue(name, seconds))

    async def _resize(self, done: asyncio.Event) -> None:
        milestones = []
        while len(self.actors) != self._target and not (self.fatal and self._target):
            for _ in range(min(abs(len(self.actors) - self._target), ACTORS_PER_TURN)):
                if len(self.actors) < self._target:
                    milestones.append(self._hire().built)
                else:
                    milestones.append(self._dismiss().gone)
            await asyncio.sleep(0)
        for milestone in milestones:
            await milestone.wait()
        done.set()

    def _hire(self) -> Actor:
        config, position = self._config, len(self.actors)
        slot = heapq.heappop(self._free_slots) if self._free_slots else len(self._by_slot)
        actor = self._by_slot[slot] = Actor(slot, self._dispatcher)
        each = config.source.builds(config.width)
        leases = self._leases[position * each : (position + 1) * each]
        self.tally.hire(position, (config.life << STREAM_BITS) + self._next_number, slot)
        self.actors.append(actor)
        self._group.start_soon(self._employ, actor, leases, self._begin(actor, leases))
        return actor

    def _dismiss(self) -> Actor:
        actor = self.actors.pop()
        self.failures.pop(actor, None)
        self.faults.pop(actor, None)
        actor.leave(self._config.grace)
        return actor

    @property
    def _next_number(self) -> int:
        config = self._config
        return self._lives * config.crews + config.index

    def _begin(
        self, actor: Actor, leases: Sequence[Lease]
    ) -> Callable[[], Coroutine[Any, Any, None]]:
        """A life, with streams and seeds that no other has had."""
        config, rows = self._config, self._dispatcher.rows([actor.slot])
        first = self._next_number * config.width
        self._lives += 1
        self._collector.open(rows, (config.life << STREAM_BITS) + first + np.arange(config.width))
        opening = config.source.open(
            self._collector.board, range(rows[0], rows[-1] + 1), self.options, leases
        )
        return partial(actor.play, opening, config.seed + first)

    async def _employ(
        self,
        actor: Actor,
        leases: Sequence[Lease],
        life: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        supervision, recorder = self._config.supervision, self._collector.recorder
        rows = self._dispatcher.rows([actor.slot])
        while True:
            await natively(life)
            self._collector.collect()
            recorder.close(rows)
            self._on_closed(recorder.stream[rows].tolist())
            fault = actor.fault
            # A pool's resource that may still be in use can't be given to another env.
            if fault and (not supervision.retries or (leases and is_left_open(fault))):
                self.fail(fault)
            if fault is None or actor.is_leaving or self.fatal:
                break
            failures = 0 if self._is_sound(actor) else self.failures.get(actor, 0)
            self.faults.pop(actor, None)
            self.failures[actor], self.faults[actor] = failures + 1, fault
            self.rebuilds, self.last_rebuilt_for = self.rebuilds + 1, str(fault)
            actor.built.set()
            await actor.rest(supervision.backoff(failures))
            if actor.is_leaving:
                break
            self.tally.carry_over(self.actors.index(actor))
            life = self._begin(actor, leases)
        actor.built.set()
        actor.gone.set()
        del self._by_slot[actor.slot]
        heapq.heappush(self._free_slots, actor.slot)

    def _is_sound(self, actor: Actor) -> bool:
        rows, collector = self._dispatcher.rows([actor.slot]), self._collector
        lengths = collector.recorder.length_of(rows)
        if collector.episodes and lengths.sum() >= SOUND_STEPS_IN_ALL:
            return True
        return bool(collector.finished[rows].any() or lengths.max() >= SOUND_STEPS)
