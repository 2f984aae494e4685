"""One learner and its crews of actors, started, steered and stopped as a whole."""

import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn, Self

import anyio
import numpy as np

from asyncrl.acting.crew import Crew, CrewConfig
from asyncrl.acting.evaluation import Evaluation, EvaluationJob
from asyncrl.cluster.process import Local, Process, Service
from asyncrl.envs.registry import export_registry
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ProcessError
from asyncrl.learning.learner import Learner, LearnerConfig
from asyncrl.models.checkpoint import ACTING, Checkpoint
from asyncrl.models.policy import Policy
from asyncrl.reporting.stats import Ledger
from asyncrl.settings import Settings, cores
from asyncrl.tasks import CLEANUP_SECONDS, gather, race

REPORT_SECONDS = 0.1
MIN_EVALUATION_ENVS = 16
MAX_FOLDER_BYTES = 64  # an ipc path can have about 100


class Fleet:
    """Crew 0 is on the caller's loop. With actor processes it has no actors, but still serves."""

    def __init__(
        self, source: EnvSource, settings: Settings, learner: Process[Learner], local: Crew
    ) -> None:
        self.source = source
        self.settings = settings
        self.learner = learner
        self.local = local
        self.ledger = Ledger(settings.processes + 1)
        self._crews: list[Service[Crew]] = [Local(local)]
        self._evaluation_seeds = np.random.default_rng([settings.seed, 1])

    @classmethod
    @asynccontextmanager
    async def open(cls, source: EnvSource, settings: Settings) -> AsyncIterator[Self]:
        async with AsyncExitStack() as stack:
            folder = _private_folder()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            learner: Process[Learner] = await stack.enter_async_context(
                Process.launch("the learner process", folder, patience=0)
            )
            crew = CrewConfig(
                source=source,
                model=settings.model,
                width=settings.envs_per_actor,
                seed=int(np.random.default_rng([settings.seed, 0]).integers(1 << 30)),
                index=0,
                crews=settings.processes + 1,
                grace=settings.limits.grace,
            )
            fleet = cls(source, settings, learner, await stack.enter_async_context(Crew.open(crew)))
            openings: list[Callable[[], Awaitable[None]]] = []
            registry = export_registry() if settings.processes else []
            for index in range(1, settings.processes + 1):
                name = f"actor process {index} (env {source.name})"
                process: Process[Crew] = await stack.enter_async_context(
                    Process.launch(name, folder, CLEANUP_SECONDS + 1, settings.limits.unresponsive)
                )
                fleet._crews.append(process)
                openings.append(
                    partial(process.open, Crew.open, replace(crew, index=index), registry)
                )
            await fleet._start(openings, folder)
            yield fleet

    async def _start(self, openings: list[Callable[[], Awaitable[None]]], folder: str) -> None:
        settings, token = self.settings, secrets.token_hex(16).encode()
        config = LearnerConfig(
            env_id=self.source.id,
            spaces=self.source.spaces,
            algorithm=settings.algorithm,
            model=settings.model,
            device=settings.device,
            seed=settings.seed % (1 << 63),
            cores=max(cores() - max(settings.processes, 1), cores() // 2),
            address="tcp://127.0.0.1:*" if settings.transport == "tcp" else f"ipc://{folder}/data",
            token=token,
        )

        async def build_envs() -> None:  # while the learner imports torch
            await gather(openings)
            await self.scale(settings.actors)

        await gather([partial(self.learner.open, Learner.open, config, []), build_envs])
        address, device = await self.learner.call(Learner.describe)
        self.settings = replace(self.settings, device=device)
        await gather(
            partial(crew.call, Crew.connect, address, b"%b-%d" % (token, index))
            for index, crew in enumerate(self._crews)
        )

    async def scale(self, actors: int) -> None:
        self.settings = self.settings.with_actors(actors)
        indices = range(1, len(self._crews)) or [0]
        each, extra = divmod(actors, len(indices))

        async def scale(index: int, share: int) -> None:
            await self._crews[index].call(Crew.scale, share)
            await self._note_crew(index)

        await gather(partial(scale, index, each + (i < extra)) for i, index in enumerate(indices))

    async def act(self) -> NoReturn:
        """Let the actors run and keep the ledger fresh, until one of them fails."""

        async def follow(note: Callable[[], Awaitable[None]]) -> NoReturn:
            while True:
                await anyio.sleep(REPORT_SECONDS)
                await note()

        calls: list[Callable[[], Awaitable[object]]] = [partial(follow, self._note_learner)]
        for index, crew in enumerate(self._crews):
            calls.append(partial(crew.call, Crew.wait_for_fault))
            calls.append(partial(crew.call, Crew.resume))
            calls.append(partial(follow, partial(self._note_crew, index)))
        await gather(calls)
        raise AssertionError("unreachable")

    async def pause(self, restore: bytes | None) -> None:
        """Stop everything and settle the ledger, as far as the live processes allow.

        With `restore`, the learner goes back to that checkpoint.
        """
        failures: list[ProcessError] = []

        async def pause_crew(index: int, deliver: bool) -> None:
            try:
                self.ledger.note_crew(index, await self._crews[index].call(Crew.pause, deliver))
            except ProcessError as error:
                self.ledger.write_off_crew(index)
                failures.append(error)

        async def pause_in_order() -> None:
            await self.learner.call(Learner.stop)
            if restore is not None:
                await self.learner.call(Learner.restore, restore)
            await gather(partial(pause_crew, index, True) for index in range(len(self._crews)))
            await self._note_learner()
            await self.local.wait_for_version(self.ledger.version)

        try:
            await race(pause_in_order, self.learner.wait_for_death)
        except ProcessError as error:
            self.ledger.write_off_learner()
            failures.append(error)
            await gather(partial(pause_crew, index, False) for index in range(len(self._crews)))
        if failures:
            raise failures[0]
        for crew in self._crews:  # a last step may have failed after the run had met its limit
            await crew.call(Crew.raise_fault)

    def kill(self, cause: str) -> None:
        for service in (self.learner, *self._crews):
            if isinstance(service, Process):
                service.kill(cause)

    async def checkpoint(self) -> bytes:
        """The learner's state; or if it has died, the last weights that it published."""
        try:
            return await self.learner.call(Learner.checkpoint)
        except ProcessError:
            policy, version = self.snapshot()
            tensors = {ACTING + name: weight for name, weight in policy.weights.items()}
            about = {"env_id": self.source.id}
            return Checkpoint(self.source.spaces, policy.model, tensors, version, about).to_bytes()

    def snapshot(self) -> tuple[Policy, int]:
        """The newest policy that has arrived here, and its version."""
        runner = self.local.policy.runner
        assert isinstance(runner.policy, Policy)
        return runner.policy, runner.version

    async def evaluate(
        self,
        snapshot: tuple[Policy, int],
        episodes: int,
        source: EnvSource | None = None,
        seed: int | None = None,
        deterministic: bool = True,
    ) -> Evaluation:
        """Play where the training envs do; but a foreign async env belongs on the caller's loop."""
        settings = self.settings
        job = EvaluationJob(
            source or self.source,
            *snapshot,
            episodes=episodes,
            # Above the seeds that training envs start from.
            seed=int(self._evaluation_seeds.integers(3 << 29, 7 << 28)) if seed is None else seed,
            deterministic=deterministic,
            envs=max(settings.actors * settings.envs_per_actor, MIN_EVALUATION_ENVS),
        )
        crew = self._crews[0 if source is not None and source.is_async else -1]
        return await crew.call(Crew.evaluate, job)

    async def _note_crew(self, index: int) -> None:
        self.ledger.note_crew(index, await self._crews[index].call(Crew.report))

    async def _note_learner(self) -> None:
        self.ledger.note_learner(await self.learner.call(Learner.report))


def _private_folder() -> str:
    too_deep = len(tempfile.gettempdir().encode()) > MAX_FOLDER_BYTES
    return tempfile.mkdtemp(prefix="asyncrl-", dir="/tmp" if too_deep else None)
