"""A learner that is one of several. See "Several learners" in docs/protocol.md."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import anyio

from asyncrl.arrays import Array
from asyncrl.errors import AsyncRLError, LearnerError, ProcessError, ProtocolError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.learner import LEAST_BATCH, Learner
from asyncrl.reporting.stats import LearnerReport
from asyncrl.tasks import off_loop
from asyncrl.wire.addresses import IPC, at_host, host_of, is_local, is_loopback
from asyncrl.wire.keys import ServerKeys
from asyncrl.wire.socket import Socket

if TYPE_CHECKING:
    from asyncrl.learning.joint_trainee import JointTrainee

BUSY_SECONDS, IDLE_SECONDS = 0.01, 0.05  # between meetings, at most


class Status(NamedTuple):
    """What each learner brings to a meeting. All then decide alike, from the same facts."""

    limit: float  # 0 unless it is in `train`
    runs: int  # that it has ended
    is_running: bool  # from `train` to `stop`
    restores: bool  # whether it has weights to go back to
    envs: int
    ready: int
    batch_size: int
    is_overdue: bool  # its episodes have waited long enough for a batch to fill
    served: int
    newest_elsewhere: int
    strangers: list[bytes]  # that have said hello to it
    marks: dict[bytes, int]  # those that have risen since the last meeting
    door: str


def portions(held: list[int], steps: int) -> list[int]:
    """What rounding leaves goes to those that hold least, or their last steps would never go."""
    whole = sum(held)
    each = [own * steps // whole for own in held]
    rounded_down = [rank for rank, own in enumerate(held) if own * steps % whole]
    for rank in sorted(rounded_down, key=held.__getitem__)[: steps - sum(each)]:
        each[rank] += 1
    return each


class Colleague(Learner):
    """It meets the others all the time, and changes weights and versions only at a meeting."""

    _trainee: "JointTrainee"

    def __init__(self, config: LearnerConfig, socket: Socket) -> None:
        from asyncrl.learning.group import Group  # which imports torch

        assert config.seat is not None
        self._seat, self._others = config.seat, Group(config.seat)
        super().__init__(config, socket)
        self._strangers = self._hub.strangers = {}
        self._statuses: list[Status] = []  # of the last meeting
        self._told: dict[bytes, int] = {}  # marks
        self._is_running = False
        self._runs = self._restored_run = self._foreign_steps = 0
        self._restore: Mapping[str, Array] | None = None
        self._failure: AsyncRLError | None = None
        self._met = asyncio.Event()

    def _prepare(self, config: LearnerConfig) -> "JointTrainee":
        from asyncrl.learning.joint_trainee import JointTrainee

        return JointTrainee(config, self._others)

    async def start(self) -> tuple[str, str]:
        """All begin from the state of rank 0."""
        trainee, own = self._trainee, self._trainee.trained_steps
        first = self._others.share([own, trainee.updates, self._version, self._first_version])[0]
        trainee.trained_steps, trainee.updates, version, self._first_version = first
        self._foreign_steps = max(trainee.trained_steps - own, 0)
        trainee.follow(0)
        self._version = version - 1
        self._publish()
        self._group.start_soon(self._keep_meeting)
        return await super().start()

    async def admit(self, address: str, keys: ServerKeys | None) -> str:
        """Only the first of those that were given this address can have it."""
        seat, host = self._seat, host_of(address)
        if (self._others.local_rank if seat.has_own_trainer else seat.rank) == 0:
            return await super().admit(address, keys)
        if address.startswith(IPC):
            return await super().admit(f"{address}-{seat.rank}", keys)
        is_on_another_machine = not (seat.has_own_trainer or is_loopback(self._others.host))
        if is_on_another_machine and not is_local(address):
            host = self._others.host
        return await super().admit(f"tcp://{host}:*", keys)

    async def train(self, total: float) -> None:
        """It also returns when another learner's run has ended."""

        def is_over() -> bool:
            is_left = any(status.runs > self._runs for status in self._statuses)
            return is_left or self._trainee.trained_steps >= self._limit

        self._limit, self._is_running = total, True
        if isinstance(self._failure, LearnerError):  # of a run that had been cancelled
            self._failure = None
        try:
            await self._wait_until(lambda: is_over() or self._failure is not None)
            if self._failure is not None and not is_over():
                raise self._failure
        finally:
            self._limit = 0

    async def stop(self, restore: Mapping[str, Array] | None) -> bool:
        """It waits for the others that are in this run: any may have weights to go back to."""
        self._limit, self._due, self._is_running = 0, math.inf, False
        self._runs, self._restore = self._runs + 1, restore
        await self._wait_until(
            lambda: self._is_alone or (self._has_told_of_stop and self._all_stopped)
        )
        if self._is_alone and await super().stop(self._restore):
            self._restored_run = self._runs
        return self._restored_run == self._runs

    async def is_alive(self) -> bool:
        return not self._is_alone

    async def report(self) -> LearnerReport:
        """Other trainers' steps count like those of actors from outside, once trained on."""
        report = await super().report()
        steps = report.visitors.steps + self._foreign_steps * self._seat.has_own_trainer
        return replace(report, visitors=replace(report.visitors, steps=steps))

    @property
    def _is_alone(self) -> bool:
        return isinstance(self._failure, ProcessError)

    @property
    def _has_told_of_stop(self) -> bool:
        return (self._statuses[self._seat.rank].runs if self._statuses else 0) == self._runs

    @property
    def _all_stopped(self) -> bool:
        latest = max((status.runs for status in self._statuses), default=0)
        return not any(status.is_running and status.runs < latest for status in self._statuses)

    @property
    def _all_train(self) -> bool:
        least = min((status.limit for status in self._statuses), default=0)
        return self._trainee.trained_steps < least and len({s.runs for s in self._statuses}) == 1

    @property
    def _has_news(self) -> bool:
        """Whether it has its part of a batch, or something to tell that can't wait."""
        (envs, ready), size = self._elsewhere, self._plan.batch_size
        if self._strangers or not self._has_told_of_stop:
            return True
        if not (self._all_train and envs + self._hub.envs):
            return False
        return self._intake.ready >= min(
            size * self._hub.envs / (envs + self._hub.envs), size - ready
        )

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._changed.set()
        while not condition():
            await self._met.wait()

    async def _keep_meeting(self) -> None:
        while not self._is_alone:
            with anyio.move_on_after(BUSY_SECONDS if self._limit else IDLE_SECONDS):
                while not self._has_news:
                    self._changed.clear()
                    await self._changed.wait()
            try:
                await self._meet()
            except (LearnerError, ProcessError) as error:
                self._failure = error
            if self._is_alone:  # its own actors can still hand in their steps
                self._hub.strangers, self._elsewhere = None, (0, 0)
            self._exchange()
            self._met.set()
            self._met = asyncio.Event()

    async def _meet(self) -> None:
        shared = await off_loop(self._others.share, self._status())
        self._statuses = statuses = [Status(*fields) for fields in shared]
        for status in statuses:
            self._hub.inherit(status.marks)
            self._hub.served = max(self._hub.served, status.served)
        self._hand_over([status.strangers for status in statuses])
        self._outrank(max(status.newest_elsewhere for status in statuses))
        if self._door is not None:
            self._door.learners = [status.door for status in statuses if status.door]
        others = statuses[: self._seat.rank] + statuses[self._seat.rank + 1 :]
        self._elsewhere = sum(s.envs for s in others), sum(s.ready for s in others)
        restorers = [rank for rank, status in enumerate(statuses) if status.restores]
        if restorers and self._all_stopped:
            self._go_back(restorers[0])
        elif self._all_train:
            self._update_if_due(statuses)
        elif self._unpublished:
            self._publish()

    def _status(self) -> Status:
        marks, door = self._hub.marks, "" if self._door is None else self._door.socket.address
        told, self._told = self._told, marks
        return Status(
            limit=0 if self._failure else self._limit,
            runs=self._runs,
            is_running=self._is_running,
            restores=self._restore is not None,
            envs=self._hub.envs,
            ready=self._intake.ready,
            batch_size=self._plan.batch_size,
            is_overdue=anyio.current_time() >= self._deadline(),
            served=self._hub.served,
            newest_elsewhere=self._hub.newest_elsewhere,
            strangers=list(self._strangers),
            marks={
                identity: mark for identity, mark in marks.items() if mark != told.get(identity)
            },
            door=door if is_loopback(self._others.host) else at_host(door, self._others.host),
        )

    def _hand_over(self, strangers: list[list[bytes]]) -> None:
        """A peer is heard by one learner at a time, which goes on from the mark of the last."""
        takers = {peer: rank for rank, peers in enumerate(strangers) for peer in peers}
        if not takers:
            return
        leaving = [peer for peer, rank in takers.items() if rank != self._seat.rank]
        for marks in self._others.share({peer: self._hub.release(peer) for peer in leaving}):
            self._hub.inherit(marks)
        for peer, rank in takers.items():
            hello = self._strangers.pop(peer, None)
            if rank == self._seat.rank and hello is not None:
                with suppress(ProtocolError):
                    self._hub.welcome(peer, hello)

    def _go_back(self, source: int) -> None:
        if self._statuses[self._seat.rank].restores and self._restore is not None:
            self._trainee.load(self._restore)
            self._restore = None
        self._trainee.follow(source)
        self._restored_run = self._statuses[source].runs
        self._publish()

    def _update_if_due(self, statuses: list[Status]) -> None:
        """Each gives to the batch in proportion to what it holds."""
        ready, size = sum(status.ready for status in statuses), statuses[0].batch_size
        if ready < (LEAST_BATCH if any(status.is_overdue for status in statuses) else size):
            return
        steps = min(ready, size)
        own = portions([status.ready for status in statuses], steps)[self._seat.rank]
        self._elsewhere = self._elsewhere[0], self._elsewhere[1] - (steps - own)
        segments, new = self._intake.take(own) if own else (None, 0)
        trained = self._trainee.trained_steps
        with self._updating(segments, is_short=steps < size):
            self._trainee.update_jointly(segments, new)
        self._foreign_steps += self._trainee.trained_steps - trained - new

    @property
    def _host(self) -> str:
        return self._others.host

    def _heed_earlier_learner(self) -> None:
        """That is left to the next meeting."""
