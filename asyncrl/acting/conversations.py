"""One row of a text task, played by a group of samples."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl.envs.adapters import resolved
from asyncrl.envs.source import EnvSource, blamed_on, build, in_time
from asyncrl.envs.text import PADDING, Messages, Row, TextTask, as_messages
from asyncrl.errors import SettingsError
from asyncrl.tasks import gather, natively
from asyncrl.wire.segments import Segments

if TYPE_CHECKING:
    from asyncrl.language.speaker import Manner, Speaker, Transcript


@dataclass(frozen=True)
class Conversations:
    source: EnvSource
    speaker: Speaker
    manner: Manner
    deadline: float  # seconds, for each of the task's calls

    @property
    def task(self) -> TextTask:
        task: TextTask = self.source.require_envs("a text task")()
        return task

    async def play(self, row: Row, samples: int) -> list[Transcript] | None:
        """None if the prompt leaves no room for a reply. The first error ends them all."""
        transcripts: list[Transcript] = []
        opened = asyncio.Barrier(samples)  # so that their first replies can share a prompt

        async def converse() -> None:
            with blamed_on(self.source.name):
                transcripts.append(await self._converse(deepcopy(row), opened))

        await gather([partial(natively, converse)] * samples)
        return transcripts if all(transcript.versions for transcript in transcripts) else None

    async def _converse(self, row: Row, opened: asyncio.Barrier) -> Transcript:
        task, speaker = self.task, self.speaker
        async with AsyncExitStack() as stack:
            env, prompt = None, row.get("prompt")
            if task.env is not None:
                env = await self._in_time(build(task.env, stack, self.source.turns))
                prompt = await self._in_time(resolved(env.reset(row)))
            transcript = speaker.open(as_messages(prompt, "what reset returns"), row.get("tools"))
            await opened.wait()
            while len(transcript.tokens) < speaker.context:
                reply = await speaker.reply(transcript, self.manner)
                if task.reward is not None:
                    said: Messages = deepcopy(transcript.messages)
                    transcript.reward = _number(
                        await self._in_time(resolved(task.reward(said, row)))
                    )
                    break
                if not await self._step(env, reply, transcript):
                    break
            return transcript

    async def _step(self, env: Any, reply: dict[str, Any], transcript: Transcript) -> bool:
        """Whether the conversation goes on."""
        outcome = await self._in_time(resolved(env.step(reply)))
        if not isinstance(outcome, tuple) or len(outcome) != 5:
            raise SettingsError(
                "step must return (messages, reward, terminated, truncated, info), "
                f"not {outcome!r:.80}"
            )
        answer, reward, terminated, truncated, _ = outcome
        transcript.reward = _number(transcript.reward + _number(reward))
        if terminated or truncated:
            transcript.is_cut = not terminated
            return False
        self.speaker.hear(transcript, as_messages(answer, "the first of what step returns"))
        return not transcript.is_cut

    async def _in_time(self, call: Awaitable[Any]) -> Any:
        return await in_time(call, self.source.name, self.deadline)


def as_segment(group: list[Transcript], stream: int, width: int) -> Segments:
    """A step for each sample."""
    tokens = np.full((len(group), width), PADDING, np.int32)
    log_probs = np.full(tokens.shape, np.nan, np.float32)
    for row, sample in enumerate(group):
        tokens[row, : len(sample.tokens)] = sample.tokens
        log_probs[row, : len(sample.tokens)] = sample.log_probs
    return Segments(
        observation=tokens,
        action=log_probs,
        log_prob=np.nansum(log_probs, 1),
        version=np.array([min(sample.versions) for sample in group]),
        reward=np.array([sample.reward for sample in group]),
        terminated=np.array([not sample.is_cut for sample in group]),
        stream=np.array([stream]),
        start=np.array([0]),
        length=np.array([len(group)]),
        truncated=np.array([True]),  # nothing follows it
        next_observation=tokens[:1],
    )


def _number(reward: Any) -> float:
    number = reward.item() if getattr(reward, "ndim", None) == 0 else reward
    if not isinstance(number, Real) or not math.isfinite(number):
        raise SettingsError(f"a reward must be a finite number, not {reward!r:.80}")
    return float(number)
