"""A crew whose actors each have a language model answer one row of a text task at a time."""

from __future__ import annotations

import asyncio
import itertools
import math
import secrets
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

import anyio
import numpy as np
from anyio.abc import TaskGroup

from asyncrl.acting.config import CrewConfig
from asyncrl.acting.conversations import Conversations, as_segment
from asyncrl.acting.crew import LONGEST_FAULT, MOST_FAULTS_REPORTED, Crew
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.envs.pool import Lease
from asyncrl.envs.source import EnvSource
from asyncrl.envs.text import Messages
from asyncrl.errors import AsyncRLError, SettingsError, require_extra
from asyncrl.reporting.stats import ACTOR_RECORD, RECENT_EPISODES, CrewReport
from asyncrl.reporting.stopwatch import Stopwatch
from asyncrl.tasks import gather, off_loop
from asyncrl.wire.weights import PolicyState

if TYPE_CHECKING:
    from asyncrl.language.speaker import Speaker, Transcript

EVALUATED_AT_ONCE = 64


@dataclass(eq=False)
class _Actor:
    id: int
    hired_at: float
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    left: asyncio.Event = field(default_factory=asyncio.Event)
    is_leaving: bool = False
    steps: int = 0
    total_return: float = 0.0
    restarts: int = 0
    failures: int = 0  # in a row
    fault: AsyncRLError | None = None


class TextCrew(Crew):
    """A group that is under way when a run ends is finished, and waits for the next."""

    def __init__(self, config: CrewConfig, group: TaskGroup) -> None:
        super().__init__(config, group)
        assert config.algorithm is not None
        self._algorithm = config.algorithm
        self._uplink.holding = True
        self._speaker: Speaker | None = None  # until it is needed, since that imports torch
        self._loading = anyio.Lock()
        self._newest: PolicyState | None = None
        self._order = self._shuffled_rows()
        self._too_long: set[int] = set()  # the rows whose last prompt was
        self._ids = itertools.count(config.index, config.crews)
        self._actors: list[_Actor] = []
        self._under_way = 0  # samples
        self._stirred = asyncio.Event()
        self._clock, self._blocked = Stopwatch(), Stopwatch()
        self._steps = self._failed_groups = 0
        self._drops: Counter[str] = Counter()
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._latest_fault = ""
        self._fatal: AsyncRLError | None = None
        group.start_soon(self._outlast_writer)

    async def scale(self, actors: int, leases: Sequence[Lease] | None = None) -> None:
        if actors:
            await self._load()
        self._uplink.envs = actors * self._algorithm.group_size
        self._uplink.hello()
        leavers, self._actors = self._actors[actors:], self._actors[:actors]
        while len(self._actors) < actors:
            self._actors.append(_Actor(next(self._ids), self._clock.seconds))
            self._group.start_soon(self._act, self._actors[-1])
        for actor in leavers:
            actor.is_leaving, actor.scope.deadline = True, anyio.current_time() + self._config.grace
        self._wake()
        await gather(actor.left.wait for actor in leavers)

    async def chat(self, messages: Messages, max_new_tokens: int, temperature: float) -> str:
        talks = await self._conversations(self._config.source, temperature, None, max_new_tokens)
        transcript = talks.speaker.fitted(messages, max_new_tokens)
        return str((await talks.speaker.reply(transcript, talks.manner))["content"])

    async def resume(self) -> None:
        self._clock.start()
        await super().resume()

    async def pause(self, deliver: bool) -> CrewReport:
        self._clock.stop()
        self._blocked.stop()
        return await super().pause(deliver)

    async def report(self) -> CrewReport:
        records = np.array([self._record(actor) for actor in self._actors], ACTOR_RECORD)
        faults = [(a.id, str(a.fault)[:LONGEST_FAULT]) for a in self._actors if a.fault]
        return CrewReport(
            actors=len(self._actors),
            actor_records=records.tobytes(),
            failing=len(faults),
            set_aside=int(records["set_aside"].sum()),
            rebuilds=self._failed_groups,
            last_rebuilt_for=self._latest_fault[:LONGEST_FAULT],
            faults=faults[:MOST_FAULTS_REPORTED],
            steps=self._steps + self._drops.total(),
            pending_steps=self._uplink.steps,
            drop_reasons=dict(self._drops),
            episodes=self._steps,
            recent_returns=list(self._returns),
            inference_seconds=self._speaker.writer.busy_seconds if self._speaker else 0.0,
            blocked_seconds=self._blocked.seconds,
        )

    async def wait_for_fault(self) -> NoReturn:
        while self._fatal is None:
            await self._stirred.wait()
        raise self._fatal

    async def raise_fault(self) -> None:
        if self._fatal is not None:
            raise self._fatal

    async def raise_latest_fault(self) -> None:
        faults = [actor.fault for actor in self._actors if actor.fault]
        for actor in self._actors:
            actor.failures, actor.fault = 0, None
        if faults:
            raise faults[-1]

    def _record(self, actor: _Actor) -> tuple[float, ...]:
        """An `ACTOR_RECORD`. Its id is also its slot, and each of its steps an episode."""
        is_set_aside = actor.failures > self._config.supervision.retries
        counts = self._algorithm.group_size, actor.steps, actor.steps, actor.restarts, is_set_aside
        return actor.id, actor.id, *counts, actor.total_return, self._clock.seconds - actor.hired_at

    async def _act(self, actor: _Actor) -> None:
        size, source = self._algorithm.group_size, self._config.source
        try:
            with actor.scope:
                talks = await self._conversations(source, self._algorithm.temperature)
                while await self._wait_for_turn(actor):
                    self._under_way += size
                    try:
                        group = await self._play(talks)
                    except AsyncRLError as error:
                        self._note_failure(actor, error)
                    else:
                        self._hand_in(actor, group)
                    finally:
                        self._under_way -= size
                        self._wake()
                    if actor.failures:
                        await anyio.sleep(self._config.supervision.backoff(actor.failures - 1))
        finally:
            actor.left.set()

    async def _play(self, talks: Conversations) -> list[Transcript]:
        """The next row that leaves room for a reply."""
        size, rows = self._algorithm.group_size, talks.task.rows
        while len(self._too_long) < len(rows):
            if (group := await talks.play(rows[index := next(self._order)], size)) is not None:
                self._too_long.discard(index)
                return group
            self._too_long.add(index)
            self._drops["prompt_too_long"] += size
        raise _no_room(talks, "no prompt leaves")

    async def _wait_for_turn(self, actor: _Actor) -> bool:
        """False if the actor is to leave instead."""
        while not actor.is_leaving:
            if self._clock.is_running and self._fatal is None:
                if self._uplink.steps + self._under_way < self._uplink.credit:
                    self._blocked.stop()
                    return True
                if not self._under_way:
                    self._blocked.start()
            await self._stirred.wait()
        return False

    def _hand_in(self, actor: _Actor, group: list[Transcript]) -> None:
        rewards = [sample.reward for sample in group]
        self._steps += len(group)
        self._returns += rewards
        actor.steps += len(group)
        actor.total_return += sum(rewards)
        actor.failures, actor.fault = 0, None
        [width] = self._config.source.spaces.observation_space.shape or ()
        self._uplink.put(as_segment(group, secrets.randbits(62), width))
        if not self._uplink.holding:
            self._uplink.send_all()

    def _note_failure(self, actor: _Actor, error: AsyncRLError) -> None:
        self._drops["failed_group"] += self._algorithm.group_size
        if isinstance(error, SettingsError) or not self._config.supervision.retries:
            self._fatal = error
            return
        actor.failures, actor.restarts, actor.fault = actor.failures + 1, actor.restarts + 1, error
        self._failed_groups, self._latest_fault = self._failed_groups + 1, str(error)

    async def _evaluate(self, job: EvaluationJob) -> Evaluation:
        """Episode i is row `seed + i`, counted round and round."""
        temperature = 0 if job.deterministic else self._algorithm.temperature
        snapshot = PolicyState(job.policy.weights, job.version)
        talks = await self._conversations(job.source, temperature, snapshot)
        rows, episodes = talks.task.rows, iter(range(job.episodes))
        returns, lengths = [math.nan] * job.episodes, [0] * job.episodes

        async def work() -> None:
            for episode in episodes:
                index = (job.seed + episode) % len(rows)
                if (group := await talks.play(rows[index], 1)) is None:
                    raise _no_room(talks, f"the prompt of row {index} leaves no")
                returns[episode], lengths[episode] = group[0].reward, len(group[0].versions)

        await gather([work] * min(job.episodes, EVALUATED_AT_ONCE))
        return Evaluation(returns, lengths, statistics.fmean(returns), job.version)

    async def _conversations(
        self,
        source: EnvSource,
        temperature: float,
        snapshot: PolicyState | None = None,
        max_new_tokens: int | None = None,
    ) -> Conversations:
        speaker = await self._load()
        from asyncrl.language.speaker import Manner

        manner = Manner(max_new_tokens or self._algorithm.max_new_tokens, temperature, snapshot)
        return Conversations(source, speaker, manner, self._config.supervision.step_deadline)

    async def _load(self) -> Speaker:
        async with self._loading:
            if self._speaker is None:
                self._speaker = await off_loop(_load_speaker, self._config)
                self._speaker.writer.newest = self._newest
        return self._speaker

    async def _outlast_writer(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            if self._speaker is not None:
                with anyio.CancelScope(shield=True):
                    await off_loop(self._speaker.writer.close)

    def _shuffled_rows(self) -> Iterator[int]:
        rows = self._config.source.require_envs("a text task")().rows
        rng = np.random.default_rng([self._config.seed, self._config.index])
        while True:
            yield from rng.permutation(len(rows)).tolist()

    def _wake(self) -> None:
        self._stirred.set()
        self._stirred = asyncio.Event()

    def _adopt(self, state: PolicyState) -> None:
        super()._adopt(state)
        self._newest = state
        if self._speaker is not None:
            self._speaker.writer.newest = state


def _load_speaker(config: CrewConfig) -> Speaker:
    require_extra("language", "transformers")
    from asyncrl.language.speaker import Speaker

    assert config.model.language is not None
    return Speaker.load(config.model.language, config.device, config.seed + config.index)


def _no_room(talks: Conversations, which: str) -> AsyncRLError:
    return SettingsError(
        f"{which} room for a reply in {talks.speaker.context} tokens; "
        "raise LanguageModel(max_length=)"
    )
