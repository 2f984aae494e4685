"""From a trainer's settings to what each of its processes is started with."""

import math
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from asyncrl.acting.config import CrewConfig
from asyncrl.acting.crew import Crew
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.acting.text_crew import TextCrew
from asyncrl.algorithms.grpo import GRPO
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.cluster.panel import Panel
from asyncrl.cluster.process import Launcher, Process
from asyncrl.cluster.spawn import KEEP_ALL_MEMORY, Job, LocalChild, Site, using_threads
from asyncrl.envs.source import EnvSource
from asyncrl.learning.config import LearnerConfig, Seat
from asyncrl.settings import Settings
from asyncrl.tasks import CLEANUP_SECONDS
from asyncrl.wire.connection import Route
from asyncrl.wire.keys import fresh_keys

NICENESS = 10  # of actor processes: on a shared core, the learner and the application go first
LIVES_PER_RANK = 1 << 16  # which keeps the streams of different trainers apart


class Blueprint:
    """Crew 0 is on the caller's loop, and the next are the actor processes.

    With central inference, one more is its server, which has no actors.
    """

    def __init__(
        self, source: EnvSource, settings: Settings, folder: str, seeds: np.random.Generator
    ) -> None:
        self._settings = settings
        self._seeds = seeds
        self._token = secrets.token_hex(16).encode()
        self._central = f"ipc://{folder}/policy" if settings.inference == "central" else None
        self._launcher: Launcher = partial(LocalChild.launch, Site(folder))
        self._server_keys = self._client_keys = None
        cores = max(settings.limits.cores // settings.learners, 1)
        if settings.launcher is not None:
            from asyncrl.cluster.on_ray import RayChild  # which imports ray

            self._launcher = partial(RayChild.launch, settings)
            self._server_keys, self._client_keys = fresh_keys()
            cores = math.ceil(settings.launcher.learner_options.get("num_cpus", 1))
        self.crews = settings.processes + 1 + (self._central is not None)
        self.kind_of_crew = EnvCrew if settings.model.language is None else TextCrew
        # A thread that spins while it waits keeps actors from its core. With replay, they are idle.
        is_replaying = isinstance(settings.algorithm, OffPolicy)
        self._variables = {} if is_replaying else {"OMP_WAIT_POLICY": "PASSIVE"}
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
            algorithm=settings.algorithm if isinstance(settings.algorithm, GRPO) else None,
            device=settings.device,
            life=settings.rank.rank * LIVES_PER_RANK if settings.rank else 0,
        )
        self._learner = LearnerConfig(
            spaces=source.spaces,
            algorithm=settings.algorithm,
            model=settings.model,
            device=settings.device,
            seed=int(seeds.integers(1 << 62)),
            cores=cores,
            address="",
            token=self._token,
            keys=self._server_keys,
            reward_limit=source.reward_limit,
            lockstep=settings.reproducible,
            batch_wait=settings.limits.batch_wait,
        )

    def learners(self, sites: Sequence[Site]) -> list[LearnerConfig]:
        settings, configs = self._settings, []
        patience = settings.supervision.frozen_after + settings.limits.unresponsive
        meeting = f"tcp://{sites[0].host}:{sites[0].free_port}"
        if settings.launcher is None:
            meeting = f"file://{sites[0].folder}/{secrets.token_hex(4)}.meeting"
        for rank, site in enumerate(sites):
            seat = Seat(rank, len(sites), meeting, patience, False) if len(sites) > 1 else None
            if (own := settings.rank) is not None:
                seat = Seat(own.rank, own.world_size, f"tcp://{own.address}", patience, True)
            address = f"tcp://{site.host}:*"
            if settings.transport == "ipc":
                address = f"ipc://{site.folder}/data{rank}"
            seed = self._learner.seed + rank
            configs.append(
                replace(self._learner, address=address, seat=seat, seed=seed, folder=site.folder)
            )
        return configs

    def crew(self, index: int, life: int = 0, folder: str | None = None) -> CrewConfig:
        config = replace(self._crew, index=index, life=self._crew.life + life, folder=folder)
        if life:
            config = replace(config, seed=self._env_seed())
        if index and self._central is not None and self.server_address(index) is None:
            # Unpickling the user's module would import torch.
            return replace(
                config, model=replace(config.model, encoder="auto"), central=self._central
            )
        return config

    def route(self, index: int, addresses: Sequence[str]) -> Route:
        """Crews take the learners in turn. Only a link between machines can fail by itself."""
        route = Route(addresses[index % len(addresses)], self._client_keys)
        if self._settings.launcher is not None:
            route.patience, route.group = self._settings.supervision.frozen_after / 2, addresses
        return route

    def server_address(self, index: int) -> str | None:
        """Where this crew listens, if it is the server of central inference."""
        return self._central if index > self._settings.processes else None

    def identity(self, peer: int | str, life: int = 0) -> bytes:
        """By which the learner knows a crew."""
        return self._token + f"-{peer}.{life}".encode()

    @asynccontextmanager
    async def launch_learners(self) -> AsyncIterator[Panel]:
        names = [f"learner process {rank}" for rank in range(self._settings.learners)]
        names = names if len(names) > 1 else ["the learner process"]
        jobs = [
            Job(name, 0, variables=KEEP_ALL_MEMORY | self._variables, is_learner=True)
            for name in names
        ]
        async with Panel.launch(self._launcher, jobs) as panel:
            for member in panel.members:
                member.child.place(0, self._settings.limits.pinned_cpus)
            yield panel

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
        elif self.kind_of_crew is TextCrew and self._settings.launcher is None:
            threads = max(limits.cores // self._settings.processes, 1)
        job = Job(
            name, CLEANUP_SECONDS + 1, limits.unresponsive, using_threads(threads) | self._variables
        )
        process: Process[Crew]
        async with Process.launch(self._launcher, job) as process:
            process.child.place(niceness, limits.pinned_cpus)
            yield process

    def _env_seed(self) -> int:
        return int(self._seeds.integers(1, 1 << 30))
