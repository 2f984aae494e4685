"""Actors that join a learner which didn't start them, and outlast its restarts."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NoReturn

import anyio
import numpy as np

from asyncrl.acting.config import CrewConfig
from asyncrl.acting.crew import Crew
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.cluster.health import Health
from asyncrl.cluster.process import Local
from asyncrl.envs.probe import probe
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import ProtocolError, SettingsError
from asyncrl.models.config import CUSTOM, Model
from asyncrl.reporting.stats import CrewReport
from asyncrl.tasks import race
from asyncrl.wire.addresses import temporary_folder
from asyncrl.wire.codec import Message
from asyncrl.wire.connection import Route
from asyncrl.wire.socket import Socket
from asyncrl.wire.visits import new_name
from asyncrl.wishes import Wishes

ASK_SECONDS, REPORT_SECONDS, FAREWELL_SECONDS = 1.0, 0.5, 5.0
WARNING_SECONDS = 10.0


async def ask_for_setup(route: Route) -> tuple[Spaces, Model]:
    """The learner's spaces and model, whenever there is a learner."""
    replies: list[Message] = []
    while not replies:
        if route.address is None:
            await anyio.sleep(0.05)
            continue
        with closing(Socket.connect(route.address, None, route.keys)) as socket:
            with anyio.move_on_after(ASK_SECONDS):
                while not socket.send(Message("setup")):
                    await anyio.sleep(0.01)
                while not replies:
                    await anyio.sleep(0.01)
                    socket.drain(lambda _, reply: replies.append(reply))
    try:
        setup = replies[0].json
        spaces, fields = Spaces.rebuild(setup, replies[0].arrays), dict(setup["model"])
    except (ValueError, TypeError, LookupError) as error:
        raise ProtocolError(f"{route.address} is not a learner of this version") from error
    if fields["encoder"] == CUSTOM:
        raise SettingsError("the learner's model has your own module, whose code is never sent")
    return spaces, Model(**fields)


class Visitor:
    """One process's actors. It asks the learner for what a trainer would have told it."""

    def __init__(
        self, env: str, wishes: Wishes, route: Route, on_joined: Callable[[], object]
    ) -> None:
        self.route = route
        self._on_joined = on_joined
        self.latest = self._told = CrewReport()
        self._env = env
        self._wishes = wishes
        self._crew: Crew | None = None
        self._stopping = asyncio.Event()

    def stop(self) -> None:
        self._stopping.set()

    async def scale(self, actors: int) -> None:
        self._wishes = replace(self._wishes, actors=actors)
        if self._crew is not None:
            await self._crew.scale(actors)

    async def run(self) -> None:
        """Act until stopped or cancelled, and then hand in the last steps if that is quick."""
        found: list[tuple[CrewConfig, int]] = []

        async def configure() -> None:
            found.append(await self._configure())

        await race(self._stopping.wait, configure)
        if not found:
            return
        config, actors = found[0]
        async with EnvCrew.open(config) as self._crew:
            try:
                await race(self._stopping.wait, partial(self._act, self._crew, config, actors))
            finally:
                with anyio.move_on_after(config.grace + FAREWELL_SECONDS, shield=True):
                    await self._crew.scale(0)
                    self._tell(self._crew, await self._crew.pause(deliver=True))
                    await anyio.sleep(0.05)  # for that to leave

    async def _configure(self) -> tuple[CrewConfig, int]:
        source = await probe(self._env)  # so that a wrong name needn't wait for a learner
        spaces, model = await self._ask()
        if model.critic == "central":
            source = await probe(self._env, central=True)
        if (source.spaces, source.spaces.masked) != (spaces, spaces.masked):
            masks = "" if source.spaces != spaces else ", and only one of them has action masks"
            raise SettingsError(f"{self._env} has {source.spaces}; the learner has {spaces}{masks}")
        settings = self._wishes.settle(source, None, model, None)
        config = CrewConfig(
            source=source,
            model=model,
            width=settings.envs_per_actor,
            seed=1 + settings.seed // 2,
            index=1,
            crews=1,
            grace=settings.limits.grace,
            supervision=settings.supervision,
            folder=temporary_folder(),
            life=(1 << 30) + secrets.randbits(30),  # for streams of its own
        )
        return config, settings.actors

    async def _act(self, crew: Crew, config: CrewConfig, actors: int) -> None:
        await crew.scale(actors)
        await crew.connect(self.route, new_name())
        await crew.resume()
        health = Health([Local(crew)], config.supervision)
        self._on_joined()
        reporting = partial(self._keep_reporting, crew, health)
        await race(crew.wait_for_fault, reporting, partial(self._watch_learner, config))

    async def _ask(self) -> tuple[Spaces, Model]:
        seconds = WARNING_SECONDS
        while True:
            with anyio.move_on_after(seconds):
                return await ask_for_setup(self.route)
            cause = "it is down, or these keys are not among its actors'"
            if self.route.address is None:
                cause = "none is listed in Redis"
            logging.getLogger("asyncrl").warning("Still waiting for the learner: %s.", cause)
            seconds *= 2

    async def _watch_learner(self, config: CrewConfig) -> NoReturn:
        """When no steps are being made, see whether the learner is there and is still the same."""
        while True:
            steps = self.latest.steps
            await anyio.sleep(WARNING_SECONDS)
            if self.latest.steps == steps and await self._ask() != (
                config.source.spaces,
                config.model,
            ):
                raise SettingsError("the learner has other spaces or another model now; start anew")

    async def _keep_reporting(self, crew: Crew, health: Health) -> NoReturn:
        while True:
            self._tell(crew, await crew.report())
            await health.check([self.latest])
            await anyio.sleep(REPORT_SECONDS)

    def _tell(self, crew: Crew, report: CrewReport) -> None:
        """What is new since the last report that could be sent."""
        self.latest, told = report, self._told
        episodes = report.episodes - told.episodes
        fields = {"actors": report.actors, "episodes": episodes}
        fields["rebuilds"] = report.rebuilds - told.rebuilds
        returns = np.array(report.recent_returns[-episodes:] if episodes else [], float)
        if crew.connection.send(Message("report", fields, {"returns": returns})):
            self._told = report
