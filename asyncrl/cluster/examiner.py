"""Gives evaluations and chats to the crew that suits them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from asyncrl.acting.crew import Crew
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.acting.text_crew import TextCrew
from asyncrl.cluster.process import Local, Process, Service
from asyncrl.cluster.roster import Roster
from asyncrl.cluster.supervised import Supervised
from asyncrl.envs.pool import Pool
from asyncrl.envs.source import EnvSource
from asyncrl.envs.text import Messages
from asyncrl.models.policy import Policy
from asyncrl.settings import Settings

MIN_EVALUATION_ENVS = 16

AnyCrew = Local[Crew] | Supervised[Process[Crew]]


class Examiner:
    def __init__(
        self,
        crews: Sequence[AnyCrew],
        roster: Roster,
        source: EnvSource,
        settings: Callable[[], Settings],
        seeds: np.random.Generator,
    ) -> None:
        self._crews = crews
        self._roster = roster
        self._source = source
        self._settings = settings
        self._seeds = seeds

    async def chat(self, messages: Messages, max_new_tokens: int, temperature: float) -> str:
        return await self._last_crew.call(TextCrew.chat, messages, max_new_tokens, temperature)

    async def evaluate(
        self,
        snapshot: tuple[Policy, int],
        episodes: int,
        other: tuple[EnvSource, Pool | None] | None = None,
        seed: int | None = None,
        deterministic: bool = True,
        cut: bool = False,
    ) -> Evaluation:
        """Play where the training envs do; but a foreign async env belongs on the caller's loop."""
        settings = self._settings()
        source, pool = other or (self._source, self._roster.pool)
        source.require_envs("an evaluation without env=")
        job = EvaluationJob(
            replace(source, turns=self._source.turns),
            *snapshot,
            episodes=episodes,
            # Above the seeds that training envs start from.
            seed=int(self._seeds.integers(3 << 29, 7 << 28)) if seed is None else seed,
            deterministic=deterministic,
            envs=max(settings.actors * settings.envs_per_actor, MIN_EVALUATION_ENVS),
            cut=cut,
        )
        crew = self._crews[0] if other is not None and source.is_async else self._last_crew
        if pool is None:
            return await crew.call(Crew.evaluate, job)
        async with self._roster.lending(pool, min(job.envs, episodes), crew) as leases:
            return await crew.call(Crew.evaluate, replace(job, leases=leases))

    @property
    def _last_crew(self) -> Service:
        """Of those in other processes, one that is alive if there is any."""
        alive = [c for c in self._crews if isinstance(c, Supervised) and not c.process.is_dead]
        return (alive or self._crews)[-1]
