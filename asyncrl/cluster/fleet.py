"""One learner and its crews of actors, started, steered and stopped as a whole."""

import math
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
from asyncrl.cluster.archive import Archive
from asyncrl.cluster.process import KEEP_ALL_MEMORY, Local, Process, Service, using_threads
from asyncrl.cluster.roster import PooledRoster, Roster
from asyncrl.envs.adapters import Options
from asyncrl.envs.pool import Pool
from asyncrl.envs.registry import export_registry
from asyncrl.envs.source import EnvSource
from asyncrl.envs.turns import Turns
from asyncrl.episodes.courier import Courier
from asyncrl.episodes.desk import Desk
from asyncrl.errors import ProcessError, UsageError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.learner import Learner
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.models.policy import Policy
from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import Ledger
from asyncrl.settings import Settings
from asyncrl.tasks import CLEANUP_SECONDS, gather, race, task_group

REPORT_SECONDS = 0.1
MIN_EVALUATION_ENVS = 16
MAX_FOLDER_BYTES = 64  # an ipc path can have about 100
NICENESS = 10  # of actor processes: on a shared core, the learner and the application go first


class Fleet:
    """Crew 0 is on the caller's loop. With actor processes it has no actors, but still serves.

    With central inference, the last crew is its server, which has no actors either.
    """

    learner: Process[Learner]
    local: Crew
    archive: Archive
    desk: Desk
    courier: Courier

    def __init__(
        self,
        source: EnvSource,
        pool: Pool | None,
        settings: Settings,
        metrics: Metrics,
        start: Checkpoint | None,
    ) -> None:
        self.source = source
        self.settings = settings
        self.ledger = Ledger(settings.processes + 1 + (settings.inference == "central"), metrics)
        self._start_from = start
        self._crews: list[Service[Crew]] = []
        self._staffed: list[Service[Crew]] = []  # those that may have actors
        basics = (self._staffed, settings.limits.unresponsive, self._note_crew)
        each = source.builds(settings.envs_per_actor)
        self._roster = Roster(*basics) if pool is None else PooledRoster(*basics, pool, each)
        resumed_at = start.about.get("trained_steps", 0) if start else 0
        # A resumed run must not replay the episodes that it began with.
        self._seeds = np.random.default_rng([settings.seed, resumed_at])

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        settings, limits = self.settings, self.settings.limits
        async with AsyncExitStack() as stack:
            stack.callback(self._roster.close)
            folder = _private_folder()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            if limits.serial_builds:
                self.source = replace(self.source, turns=Turns(folder))
            self.learner = await stack.enter_async_context(
                Process.launch("the learner process", folder, patience=0, variables=KEEP_ALL_MEMORY)
            )
            self.learner.place(0, limits.pinned_cpus)
            crew = CrewConfig(
                source=self.source,
                model=settings.model,
                width=settings.envs_per_actor,
                seed=int(self._seeds.integers(1, 1 << 30)),
                index=0,
                crews=settings.processes + 1,
                grace=limits.grace,
                info_keys=settings.logging.info_keys,
                lockstep=settings.reproducible,
                unresponsive=limits.unresponsive,
            )
            self.local = await stack.enter_async_context(Crew.open(crew))
            self._crews.append(Local(self.local))
            self.desk = Desk(self.local.policy, limits, self._why_not_record())
            stack.callback(self.desk.close)
            self.courier = Courier(self.desk)
            self.ledger.report_episodes = self.courier.report
            openings = await self._launch_crews(stack, crew, folder)
            group = await stack.enter_async_context(task_group())
            stack.callback(group.cancel_scope.cancel)
            address, token = await self._start(openings, folder)
            group.start_soon(self._carry_episodes, address, token + b"-episodes")
            yield self

    async def _launch_crews(
        self, stack: AsyncExitStack, local: CrewConfig, folder: str
    ) -> list[Callable[[], Awaitable[None]]]:
        """Start their processes, and return the calls that open them."""
        settings, limits = self.settings, self.settings.limits
        openings: list[Callable[[], Awaitable[None]]] = []
        registry = export_registry() if settings.processes else []

        async def launch(name: str, config: CrewConfig, niceness: int, threads: int = 1) -> None:
            process: Process[Crew] = await stack.enter_async_context(
                Process.launch(
                    name, folder, CLEANUP_SECONDS + 1, limits.unresponsive, using_threads(threads)
                )
            )
            process.place(niceness, limits.pinned_cpus)
            config = replace(config, index=len(self._crews))
            openings.append(partial(process.open, Crew.open, config, registry))
            self._crews.append(process)

        acting = local
        if settings.inference == "central":  # unpickling the user's module would import torch
            model = replace(local.model, encoder="auto")
            acting = replace(local, model=model, central=_central_address(folder))
        for index in range(1, settings.processes + 1):
            await launch(f"actor process {index} (env {self.source.name})", acting, NICENESS)
        self._staffed += self._crews
        if settings.inference == "central":
            await launch("the inference process", local, 0, max(limits.cores // 2, 1))
        return openings

    def _why_not_record(self) -> str | None:
        if self.settings.reproducible:
            return "this trainer is reproducible"
        return (
            "this trainer has a central critic"
            if self.source.spaces.state_space is not None
            else None
        )

    async def _carry_episodes(self, address: str, identity: bytes) -> None:
        await self.courier.wait_until_used()
        self.learner.place(NICENESS // 2, None)  # now the application has requests to answer
        self.local.keep_fresh()
        await self.courier.serve(address, identity)

    async def _start(
        self, openings: list[Callable[[], Awaitable[None]]], folder: str
    ) -> tuple[str, bytes]:
        """Returns the learner's address, and the token that it hears."""
        settings, token = self.settings, secrets.token_hex(16).encode()
        config = LearnerConfig(
            spaces=self.source.spaces,
            algorithm=settings.algorithm,
            model=settings.model,
            device=settings.device,
            seed=int(self._seeds.integers(1 << 62)),
            cores=settings.limits.cores,
            address="tcp://127.0.0.1:*" if settings.transport == "tcp" else f"ipc://{folder}/data",
            token=token,
            reward_limit=self.source.reward_limit,
            lockstep=settings.reproducible,
            batch_wait=settings.limits.batch_wait,
        )

        async def build_envs() -> None:  # while the learner imports torch
            await gather(openings)
            await self.scale(settings.actors)

        await gather([partial(self.learner.open, Learner.open, config, []), build_envs])
        self.archive = Archive(self.learner, self.ledger, self.source, settings, self.snapshot)
        if self._start_from is not None:
            await self.archive.resume(self._start_from)
            await self.note_learner()
        address, device = await self.learner.call(Learner.describe)
        self.settings = replace(self.settings, device=device)
        if settings.inference == "central":
            await self._crews[-1].call(Crew.listen, _central_address(folder), device)
        await gather(
            partial(crew.call, Crew.connect, address, b"%b-%d" % (token, index))
            for index, crew in enumerate(self._crews)
        )
        return address, token

    async def scale(self, actors: int) -> None:
        if actors:
            self.source.require_envs("an actor")
        try:
            await self._roster.scale(actors)
        finally:
            self.settings = self.settings.with_actors(self._roster.actors)

    async def configure(self, options: Options) -> None:
        self.source.require_envs("configure_envs")
        if not self.source.takes_options:
            raise UsageError(
                f"env {self.source.name} resets its rows by itself, where options can't reach; "
                "use a Sync or AsyncVectorEnv, or AutoresetMode.DISABLED"
            )
        for crew in reversed(self._crews):  # options that can't travel then change nothing
            await crew.call(Crew.configure, options)

    async def wait_until_trained(self, steps: float) -> None:
        while self.ledger.trained_steps < steps:
            await anyio.sleep(REPORT_SECONDS if steps < math.inf else math.inf)

    async def act(self) -> NoReturn:
        """Let the actors run and keep the ledger fresh, until one of them fails."""

        async def follow(note: Callable[[], Awaitable[None]]) -> NoReturn:
            while True:
                await anyio.sleep(REPORT_SECONDS)
                await note()

        self.courier.resume()
        calls: list[Callable[[], Awaitable[object]]] = [partial(follow, self.note_learner)]
        for index, crew in enumerate(self._crews):
            calls.append(partial(crew.call, Crew.wait_for_fault))
            calls.append(partial(crew.call, Crew.resume))
            calls.append(partial(follow, partial(self._note_crew, index)))
        await gather(calls)
        raise AssertionError("unreachable")

    async def pause(self, restore: Checkpoint | None) -> None:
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
                await self.learner.call(Learner.restore, restore.tensors)
            await gather(partial(pause_crew, index, True) for index in range(len(self._crews)))
            await self.courier.pause(deliver=True)
            await self.note_learner()
            await self.local.wait_for_version(self.ledger.version)

        try:
            await race(pause_in_order, self.learner.wait_for_death)
        except ProcessError as error:
            self.ledger.write_off_learner()
            await self.courier.pause(deliver=False)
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

    def snapshot(self) -> tuple[Policy, int]:
        """The newest policy that has arrived here, and its version."""
        runner = self.local.policy.runner
        assert isinstance(runner.policy, Policy)
        return runner.policy, runner.version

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
        settings = self.settings
        source, pool = other or (self.source, self._roster.pool)
        source.require_envs("an evaluation without env=")
        job = EvaluationJob(
            replace(source, turns=self.source.turns),
            *snapshot,
            episodes=episodes,
            # Above the seeds that training envs start from.
            seed=int(self._seeds.integers(3 << 29, 7 << 28)) if seed is None else seed,
            deterministic=deterministic,
            envs=max(settings.actors * settings.envs_per_actor, MIN_EVALUATION_ENVS),
            cut=cut,
        )
        crew = self._crews[0 if other is not None and source.is_async else -1]
        if pool is None:
            return await crew.call(Crew.evaluate, job)
        async with self._roster.lending(pool, min(job.envs, episodes), crew) as leases:
            return await crew.call(Crew.evaluate, replace(job, leases=leases))

    async def _note_crew(self, index: int) -> None:
        self.ledger.note_crew(index, await self._crews[index].call(Crew.report))

    async def note_learner(self) -> None:
        self.ledger.note_learner(await self.learner.call(Learner.report))


def _central_address(folder: str) -> str:
    return f"ipc://{folder}/policy"


def _private_folder() -> str:
    too_deep = len(tempfile.gettempdir().encode()) > MAX_FOLDER_BYTES
    return tempfile.mkdtemp(prefix="asyncrl-", dir="/tmp" if too_deep else None)
