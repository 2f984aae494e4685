"""The autobatching policy server."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.spaces import Spaces, to_batch
from asyncrl.errors import (
    ObservationError,
    PolicyError,
    SettingsError,
    UsageError,
    require_int,
    require_number,
)
from asyncrl.models.checkpoint import Checkpoint, PathLike
from asyncrl.serving.runner import BatchPolicy, Rows, Runner
from asyncrl.tasks import off_loop
from asyncrl.wire.weights import PolicyState

MAX_WAITING_REQUESTS = 100_000


class Context(NamedTuple):
    log_prob: Any  # a float, or one per row
    version: int  # of the weights that answered
    state: Array | None  # to pass as `state=` with the next observation


class Decision(NamedTuple):
    action: Any
    context: Context


class Distribution(NamedTuple):
    parameters: Array  # logits; or for a Box, means and then log standard deviations
    version: int
    state: Array | None


@dataclass(slots=True)
class _Request:
    observations: Array
    explore: bool
    state: Array | None
    answer: asyncio.Future[tuple[Rows, int]]  # the batch's rows, and the first that is this one's


class AsyncPolicy:
    """Gathers concurrent requests into one forward pass, and remembers nothing about a caller.

    A batch runs when it has `autobatch_size` rows, when every registered agent is waiting, or
    after `max_wait` seconds. With no agents registered, it runs on the loop's next turn.
    """

    def __init__(
        self,
        policy: BatchPolicy,
        autobatch_size: int = 128,
        *,
        max_wait: float = 0.002,
        seed: int | None = None,
    ) -> None:
        if not isinstance(policy, BatchPolicy):
            raise SettingsError(
                "policy must come from asyncrl.load, or have observation_space, action_space, "
                f"weights, initial_state, forward and with_weights; {policy!r:.80} doesn't"
            )
        require_int("autobatch_size", autobatch_size)
        require_number("max_wait", max_wait, 0)
        self._spaces = Spaces(policy.observation_space, policy.action_space)
        self._runner = Runner(policy, seed)
        self._autobatch_size = autobatch_size
        self._max_wait = max_wait
        self._agents = 0
        self._updating = anyio.Lock()  # so that updates take effect in the order of the calls
        self._waiting: deque[_Request] = deque()
        self._waiting_rows = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._server: asyncio.Task[None] | None = None  # lives only while a batch is due

    async def action(
        self, observation: Any, deterministic: bool = False, *, state: Array | None = None
    ) -> Decision:
        """The action for one observation, or the actions for a batch of them."""
        rows, mine = await self._ask(observation, not deterministic, state)
        log_prob = float(rows.log_probs[mine]) if isinstance(mine, int) else rows.log_probs[mine]
        next_state = None if rows.state is None else rows.state[mine]
        return Decision(rows.actions[mine], Context(log_prob, rows.version, next_state))

    async def forward(self, observation: Any, *, state: Array | None = None) -> Distribution:
        """The parameters of the action distribution."""
        rows, mine = await self._ask(observation, False, state)
        next_state = None if rows.state is None else rows.state[mine]
        return Distribution(rows.parameters[mine], rows.version, next_state)

    def increment_agents(self, n: int = 1) -> None:
        """Register callers that a batch should wait for."""
        require_int("n", n, 0)
        self._agents += n

    def decrement_agents(self, n: int = 1) -> None:
        require_int("n", n, 0)
        if n > self._agents:
            raise UsageError(f"can't remove {n} agents: {self._agents} are registered")
        self._agents -= n
        self._schedule()

    async def state(self) -> PolicyState:
        """A copy of the weights, and their version."""
        weights, version = self._runner.policy.weights, self._runner.version
        return PolicyState(await off_loop(_copied, weights), version)

    async def update(self, state: PolicyState) -> None:
        """Use a copy of these weights from the next batch on."""
        if not isinstance(state, PolicyState):
            raise SettingsError(f"update takes what `state()` returns, not {state!r:.80}")
        require_int("version", state.version, 0)
        async with self._updating:
            policy = await off_loop(_reweighted, self._runner.policy, state.weights)
            self._runner.policy, self._runner.version = policy, state.version

    async def load_record(self, record: PathLike) -> None:
        """`update` from a checkpoint file or a run folder."""
        checkpoint = await off_loop(Checkpoint.read, record)
        if checkpoint.spaces != self._spaces:
            raise SettingsError(f"{record} is for {checkpoint.spaces}, not {self._spaces}")
        if checkpoint.model != getattr(self._runner.policy, "model", None):
            raise SettingsError(f"{record} holds a different model: {checkpoint.model}")
        await self.update(PolicyState(checkpoint.policy.weights, checkpoint.version))

    async def _ask(
        self, observation: Any, explore: bool, state: Array | None
    ) -> tuple[Rows, int | slice]:
        batch, single = to_batch(self._spaces.observation_space, observation)
        states = self._states(state, len(batch), single)
        if len(self._waiting) >= MAX_WAITING_REQUESTS:
            raise PolicyError(f"{MAX_WAITING_REQUESTS} requests are already waiting; retry later")
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(batch, explore, states, answer))
        self._waiting_rows += len(batch)
        self._schedule()
        try:
            rows, first = await answer
        except asyncio.CancelledError:
            self._forget_cancelled()
            raise
        return rows, first if single else slice(first, first + len(batch))

    def _states(self, state: Array | None, rows: int, single: bool) -> Array | None:
        initial = self._runner.policy.initial_state
        if initial is None:
            if state is not None:
                raise ObservationError("this policy has no memory, so state must be None")
            return None
        shape = (rows, *initial.shape)
        if state is None:
            return np.broadcast_to(initial, shape)
        expected = initial.shape if single else shape
        try:
            array = np.array(state, initial.dtype)
        except (TypeError, ValueError) as error:
            raise ObservationError(f"state is not an array of numbers: {error}") from error
        if array.shape != expected:
            raise ObservationError(f"state has shape {array.shape}, not {expected}")
        return array.reshape(shape)

    def _forget_cancelled(self) -> None:
        """Leave no timer behind when the last caller is cancelled: its loop may be about to end."""
        while self._waiting and self._waiting[0].answer.done():
            self._waiting_rows -= len(self._waiting.popleft().observations)
        if not self._waiting:
            self._cancel_deadline()

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _is_due(self) -> bool:
        waiting = len(self._waiting)
        return waiting >= max(self._agents, 1) or self._waiting_rows >= self._autobatch_size

    def _schedule(self) -> None:
        if self._server is not None or not self._waiting:
            return
        if self._is_due():
            self._start()
        elif self._deadline is None:
            self._deadline = asyncio.get_running_loop().call_later(self._max_wait, self._start)

    def _start(self) -> None:
        self._cancel_deadline()
        self._server = asyncio.create_task(self._serve(), name="asyncrl policy batch")
        self._server.add_done_callback(self._finish)

    def _finish(self, server: asyncio.Task[None]) -> None:
        self._server = None
        if not server.cancelled():
            self._schedule()

    async def _serve(self) -> None:
        """Run one batch. The next starts a turn later, so the rest of the loop gets its share."""
        batch: list[_Request] = []
        room = self._autobatch_size
        while self._waiting and (not batch or len(self._waiting[0].observations) <= room):
            request = self._waiting.popleft()
            self._waiting_rows -= len(request.observations)
            if not request.answer.done():
                batch.append(request)
                room -= len(request.observations)
        if batch:
            await self._answer(batch)

    async def _answer(self, batch: list[_Request]) -> None:
        sizes = [len(request.observations) for request in batch]
        states = [request.state for request in batch if request.state is not None]
        try:
            rows = await self._runner.run(
                np.concatenate([request.observations for request in batch]),
                np.array([request.explore for request in batch], np.float32).repeat(sizes)[:, None],
                np.concatenate(states) if states else None,
            )
        except Exception as error:
            if len(batch) > 1:  # one request may be to blame, so each is tried alone
                for request in batch:
                    await self._answer([request])
                    await asyncio.sleep(0)
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        first = 0
        for request, size in zip(batch, sizes, strict=True):
            if not request.answer.done():
                request.answer.set_result((rows, first))
            first += size


class LearnedPolicy(AsyncPolicy):
    """A trainer's policy server. Only the learner sets its weights."""

    @property
    def runner(self) -> Runner:
        """For actors, whose requests are already gathered into checked batches."""
        return self._runner

    def adopt(self, state: PolicyState) -> None:
        self._runner.policy = self._runner.policy.with_weights(state.weights)
        self._runner.version = state.version

    async def update(self, state: PolicyState) -> None:
        raise UsageError(
            "only the learner sets a trainer's weights; to serve others, "
            "make an AsyncPolicy(asyncrl.load(path))"
        )


def _copied(weights: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.array(weight) for name, weight in weights.items()}


def _reweighted(policy: BatchPolicy, weights: Mapping[str, Array]) -> BatchPolicy:
    if differing := set(weights) ^ set(policy.weights):
        raise SettingsError(f"the weights and the policy differ in having {sorted(differing)}")
    copies = {name: np.array(weights[name], old.dtype) for name, old in policy.weights.items()}
    for name, weight in copies.items():
        if weight.shape != policy.weights[name].shape:
            raise SettingsError(
                f"{name} has shape {weight.shape}, not {policy.weights[name].shape}"
            )
        if not np.isfinite(weight).all():
            raise SettingsError(f"{name} holds values that are not finite")
    return policy.with_weights(copies)
