"""From a trainer's settings to what each of its processes is started with."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np

from asyncrl.acting.config import CrewConfig
from asyncrl.acting.crew import Crew
from asyncrl.cluster.process import KEEP_ALL_MEMORY, Process, using_threads
from asyncrl.envs.source import EnvSource
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.learner import Learner
from asyncrl.settings import Settings
from asyncrl.tasks import CLEANUP_SECONDS

NICENESS = 10  # of actor processes: on a shared core, the learner and the application go first


class Blueprint:
    """Crew 0 is on the caller's loop, and the next are the actor processes.

    With central inference, one more is its server, which has no actors.
    """

    def __init__(
        self, source: EnvSource, settings: Settings, folder: str, seeds: np.random.Generator
    ) -> None:
        self._settings = settings
        self._folder = folder
        self._seeds = seeds
        self._token = secrets.token_hex(16).encode()
        self._central = f"ipc://{folder}/policy" if settings.inference == "central" else None
        self.crews = settings.processes + 1 + (self._central is not None)
        self._crew = CrewConfig(
            source=source,
            model=settings.model,
            width=settings.envs_per_actor,
            seed=self._env_seed(),
            index=0,
            crews=settings.processes + 1,
            grace=settings.limits.grace,
            info_keys=settings.logging.info_keys,
            lockstep=settings.reproducible,
            unresponsive=settings.limits.unresponsive,
            supervision=settings.supervision,
        )
        self.learner = LearnerConfig(
            spaces=source.spaces,
            algorithm=settings.algorithm,
            model=settings.model,
            device=settings.device,
            seed=int(seeds.integers(1 << 62)),
            cores=settings.limits.cores,
            address="tcp://127.0.0.1:*" if settings.transport == "tcp" else f"ipc://{folder}/data",
            token=self._token,
            reward_limit=source.reward_limit,
            lockstep=settings.reproducible,
            batch_wait=settings.limits.batch_wait,
        )

    def crew(self, index: int, life: int = 0) -> CrewConfig:
        config = replace(self._crew, index=index, life=life)
        if life:
            config = replace(config, seed=self._env_seed())
        if index and self._central is not None and self.server_address(index) is None:
            # Unpickling the user's module would import torch.
            return replace(
                config, model=replace(config.model, encoder="auto"), central=self._central
            )
        return config

    def server_address(self, index: int) -> str | None:
        """Where this crew listens, if it is the server of central inference."""
        return self._central if index > self._settings.processes else None

    def identity(self, peer: int | str, life: int = 0) -> bytes:
        """By which the learner knows a crew."""
        return self._token + f"-{peer}.{life}".encode()

    @asynccontextmanager
    async def launch_learner(self) -> AsyncIterator[Process[Learner]]:
        process: Process[Learner]
        name = "the learner process"
        async with Process.launch(name, self._folder, 0, variables=KEEP_ALL_MEMORY) as process:
            process.place(0, self._settings.limits.pinned_cpus)
            yield process

    @asynccontextmanager
    async def launch_crew(self, index: int) -> AsyncIterator[Process[Crew]]:
        limits = self._settings.limits
        name, niceness, threads = (
            f"actor process {index} (env {self._crew.source.name})",
            NICENESS,
            1,
        )
        if self.server_address(index) is not None:
            name, niceness, threads = "the inference process", 0, max(limits.cores // 2, 1)
        process: Process[Crew]
        async with Process.launch(
            name, self._folder, CLEANUP_SECONDS + 1, limits.unresponsive, using_threads(threads)
        ) as process:
            process.place(niceness, limits.pinned_cpus)
            yield process

    def _env_seed(self) -> int:
        return int(self._seeds.integers(1, 1 << 30))
