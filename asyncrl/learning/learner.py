"""The learner's loop: take in segments, update, publish weights, grant credit."""

import asyncio
import gc
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

import anyio
import numpy as np
from anyio.abc import TaskStatus

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.arrays import Array
from asyncrl.errors import SettingsError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.door import Door
from asyncrl.learning.intake import Intake, WindowedIntake
from asyncrl.learning.replay_file import read_replay, write_replay
from asyncrl.learning.worker import PolicyWorker
from asyncrl.models.checkpoint import Checkpoint, acting_weights
from asyncrl.reporting.stats import CrewReport, LearnerReport
from asyncrl.tasks import task_group
from asyncrl.wire.addresses import listening
from asyncrl.wire.codec import MAX_FRAME_BYTES, Message
from asyncrl.wire.hub import Hub
from asyncrl.wire.keys import ServerKeys
from asyncrl.wire.segments import Segments
from asyncrl.wire.socket import Socket
from asyncrl.wire.weights import PolicyState, after_a_restart

if TYPE_CHECKING:
    from asyncrl.learning.trainee import Trainee

# Actors may fill the batch that is taken next and one more, which they collect while that one is
# trained on. Any further lead would only make their data staler.
CREDIT_IN_BATCHES = 2
# A call from the parent, such as `stop`, takes a few turns of the loop to arrive.
TURNS_PER_UPDATE = 6
READ_AHEAD = 64  # messages of each actor from outside
LEAST_BATCH = 2  # a lone step has nothing to be compared with


class Learner(PolicyWorker):
    def __init__(self, config: LearnerConfig, socket: Socket) -> None:
        super().__init__(config)
        self._socket = socket
        self._plan = config.algorithm.plan(1, config.model)
        view = self._plan.view
        self._intake = Intake() if view is None else WindowedIntake(view)
        self._hub = Hub(self._send, self._take_in, self._intake.close)
        self._trainee = self._prepare(config)
        if view is not None and view.interval < view.length and self._trainee.replay is not None:
            raise SettingsError("a replay buffer holds each step once, so windows can't overlap")
        self._elsewhere = 0, 0  # the envs and the ready steps of any other learners
        self._due = math.inf
        self._stale_steps = 0
        self._door: Door | None = None
        self._changed = asyncio.Event()
        self._limit = 0.0  # it updates while it has trained on fewer steps
        self._version, self._first_version = -1, 0
        self._unpublished = 0  # batches
        self._policy_lag = self._update_seconds = 0.0
        self._publish()

    @classmethod
    @asynccontextmanager
    async def open(cls, config: LearnerConfig) -> AsyncIterator[Self]:
        with closing(Socket.bind(config.address, config.keys)) as socket:
            gc.disable()  # importing torch makes many objects and little garbage
            learner = cls(config, socket)
            gc.freeze()
            gc.enable()
            with learner._resources:
                async with task_group() as learner._group:
                    yield learner
                    learner._group.cancel_scope.cancel()

    async def start(self) -> tuple[str, str]:
        """Begin to hear actors. Returns the address that it is bound to, and its device."""
        self._group.start_soon(self._socket.read, self._exchange)
        return self._socket.address, str(self._trainee.device)

    async def admit(self, address: str, keys: ServerKeys | None) -> str:
        """Hear actors from outside too, and say at what address."""
        if self._door is not None:
            return self._door.socket.address
        bound: str = await self._group.start(self._keep_door, address, keys)
        return bound

    async def train(self, total: float) -> None:
        """Update until this many steps are trained on in all, or until `stop` or cancellation."""
        self._limit = total
        while self._trainee.trained_steps < self._limit:
            ready, size, deadline = self._intake.ready, self._plan.batch_size, self._deadline()
            if ready >= size or anyio.current_time() >= deadline:
                segments, new = self._intake.take(min(ready, size))
                with self._updating(segments, is_short=ready < size):
                    self._trainee.update(segments, new)
                self._exchange()
                for _ in range(TURNS_PER_UPDATE):
                    await asyncio.sleep(0)
            else:
                self._changed.clear()
                with anyio.CancelScope(deadline=deadline):
                    await self._changed.wait()

    async def stop(self, restore: Mapping[str, Array] | None) -> bool:
        """End a run, and say whether that was with earlier weights. Those get a new version."""
        self._limit, self._due = 0, math.inf
        if restore is not None:
            self._trainee.load(restore)
        if self._unpublished or restore is not None:
            self._publish()
        self._exchange()
        return restore is not None

    async def report(self) -> LearnerReport:
        return LearnerReport(
            trained_steps=self._trainee.trained_steps,
            pending_steps=self._intake.steps,
            dropped_steps=self._trainee.dropped_steps,
            stale_steps=self._stale_steps,
            updates=self._trainee.updates,
            version=self._version,
            policy_lag=self._policy_lag,
            update_seconds=self._update_seconds,
            metrics=self._trainee.metrics,
            visitors=CrewReport() if self._door is None else self._door.report(),
        )

    async def checkpoint(self) -> tuple[bytes, list[tuple[bytes, int]]]:
        """Its state, and the marks up to which it has taken in each peer's steps."""
        config, tensors = self._config, self._trainee.state()
        about = {"trained_steps": self._trainee.trained_steps, "updates": self._trainee.updates}
        data = Checkpoint(config.spaces, config.model, tensors, self._version, about).to_bytes()
        return data, list(self._hub.marks.items())

    async def dismiss(self, identity: bytes) -> None:
        self._hub.dismiss(identity)

    async def resume(
        self,
        tensors: Mapping[str, Array],
        version: int,
        counts: tuple[int, int],
        marks: Mapping[bytes, int],
    ) -> None:
        """Go on from a checkpoint, with its trained steps and updates. Call this before `start`."""
        self._trainee.trained_steps, self._trainee.updates = counts
        self._hub.inherit(marks)
        self._trainee.load(tensors)
        self._begin_versions(version)

    async def save_replay(self, path: Path, stamp: str) -> None:
        if self._trainee.replay is not None:
            write_replay(self._trainee.replay, path, stamp)

    async def load_replay(self, path: Path, stamp: str) -> None:
        if self._trainee.replay is not None:
            read_replay(self._trainee.replay, path, stamp)

    def _prepare(self, config: LearnerConfig) -> "Trainee":
        # These import torch, which only this process needs.
        from asyncrl.learning.replayer import Replayer
        from asyncrl.learning.trainee import Trainee

        return (Replayer if isinstance(config.algorithm, OffPolicy) else Trainee)(config)

    async def _keep_door(
        self, address: str, keys: ServerKeys | None, task_status: TaskStatus[str]
    ) -> None:
        with listening(address, keys, MAX_FRAME_BYTES, READ_AHEAD) as socket:
            self._door = Door(socket, self._hub, self._intake, self._config)
            task_status.started(socket.address)
            try:
                await socket.read(self._exchange)
            finally:
                self._door = None

    def _send(self, message: Message, to: bytes) -> bool:
        if to.startswith(self._config.token):
            return self._socket.send(message, to)
        return self._door is not None and self._door.socket.send(message, to)

    def _exchange(self) -> None:
        self._socket.drain(self._receive)
        if self._door is not None:
            self._door.drain()
            self._heed_earlier_learner()
        envs = max(self._hub.envs + self._elsewhere[0], 1)
        self._plan = self._config.algorithm.plan(envs, self._config.model)
        batches = 1 if self._config.lockstep else CREDIT_IN_BATCHES
        credit = batches * self._plan.batch_size - self._intake.ready - self._elsewhere[1]
        self._hub.answer(math.ceil(credit * self._hub.envs / envs), self._plan.rollout_length)
        self._changed.set()

    def _receive(self, sender: bytes, message: Message) -> None:
        if sender.startswith(self._config.token):
            self._hub.receive(sender, message)

    def _take_in(self, segments: Segments) -> None:
        if (most := self._plan.max_lag) is None:
            self._intake.put(segments)
            return
        for piece in segments.pieces(at_terminations=False):
            batches_ahead = (self._intake.ready + self._elsewhere[1]) // self._plan.batch_size
            oldest = max(int(piece.version.min()), self._first_version)
            if self._version + batches_ahead // self._plan.publish_every - oldest > most:
                self._stale_steps += len(piece)
                self._intake.close(piece.stream)
            else:
                self._intake.put(piece)

    def _deadline(self) -> float:
        """When to make do with a short batch, since an application's traffic may be low."""
        if self._limit and self._hub.has_episodes and self._intake.ready >= LEAST_BATCH:
            self._due = min(self._due, anyio.current_time() + self._config.batch_wait)
        return self._due

    @contextmanager
    def _updating(self, segments: Segments | None, is_short: bool) -> Iterator[None]:
        started, self._due = time.perf_counter(), math.inf
        with self._trainee.profiler.update():
            yield
        self._policy_lag = 0.0  # for one of several that had no steps to give
        if segments is not None:
            versions = np.maximum(segments.version, self._first_version)
            self._policy_lag = self._version - float(versions.mean())
        self._unpublished += 1
        if self._unpublished >= self._plan.publish_every or is_short or self._config.lockstep:
            self._publish()
        self._update_seconds += time.perf_counter() - started

    def _heed_earlier_learner(self) -> None:
        self._outrank(self._hub.newest_elsewhere)

    def _outrank(self, version: int) -> None:
        """Go on above a version that an actor has from an earlier learner."""
        if version >= self._first_version:
            self._begin_versions(after_a_restart(max(version, self._version)))

    def _begin_versions(self, first: int) -> None:
        self._version, self._first_version = first - 1, first
        self._publish()

    def _publish(self) -> None:
        self._version, self._unpublished = self._version + 1, 0
        self._published = PolicyState(acting_weights(self._trainee.tensors), self._version)
        self._hub.publish(self._published)
        if self._stream is not None:
            self._stream[1].publish(self._published)
