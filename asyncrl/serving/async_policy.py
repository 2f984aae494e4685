"""The autobatching policy server."""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields, rows_of
from asyncrl.errors import (
    OverloadedError,
    SettingsError,
    UsageError,
    require_instance,
    require_int,
    require_number,
)
from asyncrl.models.checkpoint import Checkpoint, Place
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import Sampler
from asyncrl.serving.foreign import BatchPolicy, Foreign
from asyncrl.serving.runner import Rows, Runner, Served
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
    parameters: Array  # logits, then means, then log standard deviations
    version: int
    state: Array | None


@dataclass(slots=True)
class _Request:
    fields: Fields
    rows: int
    explore: bool
    answer: asyncio.Future[tuple[Rows, int]]  # the batch's rows, and the first that is this one's


class AsyncPolicy:
    """Gathers concurrent requests into one forward pass, and remembers nothing about a caller.

    A batch runs when it has `autobatch_size` rows, when every registered agent is waiting, or
    after `max_wait` seconds. With no agents registered, it runs on the loop's next turn.
    """

    def __init__(
        self,
        policy: Policy | BatchPolicy,
        autobatch_size: int = 128,
        *,
        max_wait: float = 0.002,
        sampler: Sampler = Sampler(),
        seed: int | None = None,
    ) -> None:
        if not isinstance(policy, Policy | BatchPolicy):
            raise SettingsError(
                "policy must come from asyncrl.load, or have observation_space, action_space, "
                f"weights, initial_state, forward and with_weights; {policy!r:.80} doesn't"
            )
        require_int("autobatch_size", autobatch_size)
        require_number("max_wait", max_wait, 0)
        require_instance("sampler", sampler, Sampler)
        served = policy if isinstance(policy, Policy) else Foreign(policy)
        self._layout = served.layout
        self._runner = Runner(served, sampler, seed)
        self._autobatch_size = autobatch_size
        self._max_wait = max_wait
        self._agents = 0
        self._updating = anyio.Lock()  # so that updates take effect in the order of the calls
        self._waiting: deque[_Request] = deque()
        self._waiting_rows = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._server: asyncio.Task[None] | None = None  # lives only while a batch is due

    async def action(
        self,
        observation: Any,
        deterministic: bool = False,
        *,
        state: Array | None = None,
        action_mask: Any = None,
    ) -> Decision:
        """The action for one observation, or the actions for a batch of them."""
        fields, single = self._layout.request(observation, action_mask, state)
        rows, span = await self._ask(fields, not deterministic)
        if single:
            action, log_prob = rows.actions[span.start], float(rows.log_probs[span.start])
            return Decision(action, Context(log_prob, rows.version, _own(rows.state, span.start)))
        actions = self._layout.actions.batched(rows.actions[span])
        return Decision(
            actions, Context(rows.log_probs[span], rows.version, _own(rows.state, span))
        )

    async def forward(
        self, observation: Any, *, state: Array | None = None, action_mask: Any = None
    ) -> Distribution:
        """The parameters of the action distribution."""
        fields, single = self._layout.request(observation, action_mask, state)
        rows, span = await self._ask(fields, False)
        mine = span.start if single else span
        return Distribution(rows.parameters[mine], rows.version, _own(rows.state, mine))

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

    async def load_record(self, record: Place) -> None:
        """`update` from a checkpoint file, a run folder or a binary stream."""
        policy = self._runner.policy
        if not isinstance(policy, Policy):
            raise SettingsError("a checkpoint holds a different model from your own policy")
        checkpoint = await off_loop(Checkpoint.read, record, policy.model)
        checkpoint.require_head(policy.head)
        checkpoint.require_for(policy.spaces, policy.model)
        await self.update(PolicyState(checkpoint.policy.weights, checkpoint.version))

    async def _ask(self, fields: Fields, explore: bool) -> tuple[Rows, slice]:
        """The batch that answered, and the rows of it that are these."""
        size = rows_of(fields)
        if len(self._waiting) >= MAX_WAITING_REQUESTS:
            raise OverloadedError(
                f"{MAX_WAITING_REQUESTS} requests are already waiting; retry later"
            )
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(fields, size, explore, answer))
        self._waiting_rows += size
        self._schedule()
        try:
            rows, first = await answer
        except asyncio.CancelledError:
            self._forget_cancelled()
            raise
        return rows, slice(first, first + size)

    def _forget_cancelled(self) -> None:
        """Leave no timer behind when the last caller is cancelled: its loop may be about to end."""
        while self._waiting and self._waiting[0].answer.done():
            self._waiting_rows -= self._waiting.popleft().rows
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
        while self._waiting and (not batch or self._waiting[0].rows <= room):
            request = self._waiting.popleft()
            self._waiting_rows -= request.rows
            if not request.answer.done():
                batch.append(request)
                room -= request.rows
        if batch:
            await self._answer(batch)

    async def _answer(self, batch: list[_Request]) -> None:
        sizes = [request.rows for request in batch]
        explore = np.array([request.explore for request in batch], np.float32).repeat(sizes)
        try:
            rows = await self._runner.run(self._joined(batch), sum(sizes), explore[:, None])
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

    def _joined(self, batch: list[_Request]) -> Fields:
        if any(MASK in request.fields for request in batch):
            for request in batch:
                if MASK not in request.fields:
                    request.fields[MASK] = np.ones(
                        (request.rows, self._layout.actions.logits), bool
                    )
        return {name: np.concatenate([r.fields[name] for r in batch]) for name in batch[0].fields}


class OwnPolicy(AsyncPolicy):
    """With the calls that the rest of asyncrl makes."""

    ask = AsyncPolicy._ask  # for rows that have been checked already

    @property
    def runner(self) -> Runner:
        return self._runner


class LearnedPolicy(OwnPolicy):
    """A trainer's policy server. Only the learner sets its weights."""

    async def update(self, state: PolicyState) -> None:
        raise UsageError(
            "only the learner sets a trainer's weights; to serve others, "
            "make an AsyncPolicy(asyncrl.load(path))"
        )


def _own(state: Array | None, rows: int | slice) -> Array | None:
    return None if state is None else state[rows]


def _copied(weights: Mapping[str, Array]) -> dict[str, Array]:
    return {name: np.array(weight) for name, weight in weights.items()}


def _reweighted(policy: Served, weights: Mapping[str, Array]) -> Served:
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
