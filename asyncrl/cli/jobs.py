"""`asyncrl learner`, `actor`, `status` and `tell`: a run over several machines."""

import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from asyncrl.cli.flags import (
    AlgorithmFlags,
    LimitFlags,
    LoggingFlags,
    ModelFlags,
    RunFlags,
    SupervisionFlags,
)
from asyncrl.cli.signals import run_until_interrupted
from asyncrl.cli.train import group, make_trainer, read_settings, run_trainer
from asyncrl.cluster.directory import Directory, Member, Order
from asyncrl.cluster.visitor import Visitor
from asyncrl.errors import SettingsError, UnavailableError
from asyncrl.options import Supervision
from asyncrl.reporting.progress import logger
from asyncrl.tasks import task_group
from asyncrl.trainer import Trainer
from asyncrl.wire.addresses import at_host, checked, host_of
from asyncrl.wire.connection import Route
from asyncrl.wire.keys import ClientKeys
from asyncrl.wire.visits import SILENCE_SECONDS
from asyncrl.wishes import MAX_ACTORS, Wishes, require_actors

USUAL_ADDRESS = "tcp://127.0.0.1:5556"
SHOWN = ("actors", "steps", "trained_steps", "steps_per_second", "mean_return", "restarts")


@dataclass(frozen=True, kw_only=True)
class JobFlags:
    redis: Annotated[str | None, Parameter(env_var="ASYNCRL_REDIS")] = None
    "The URL of the job's directory. With a password in it, prefer the variable."
    job: str = "default"
    "The job's name there."

    def open(self) -> AbstractAsyncContextManager[Directory]:
        if self.redis is None:
            raise SettingsError("name the job's directory, with --redis URL or ASYNCRL_REDIS")
        return Directory.open(self.redis, self.job)


Job = Annotated[JobFlags, group("Job")]


def learner(
    env: str | None = None,
    /,
    *,
    address: str = USUAL_ADDRESS,
    keys: Path | None = None,
    advertise: str | None = None,
    config: Path | None = None,
    job: Job = JobFlags(),
    run: Annotated[RunFlags, group("Run")] = RunFlags(),
    algorithm: Annotated[AlgorithmFlags, group("Algorithm")] = AlgorithmFlags(),
    model: Annotated[ModelFlags, group("Model")] = ModelFlags(),
    limits: Annotated[LimitFlags, group("Limits")] = LimitFlags(),
    supervision: Annotated[SupervisionFlags, group("Supervision")] = SupervisionFlags(),
    logging: Annotated[LoggingFlags, group("Logging")] = LoggingFlags(),
) -> None:
    """Train as `train` does, on the steps of any number of `asyncrl actor` commands.

    Parameters
    ----------
    env
        A Gymnasium id or module:factory, which gives the spaces and is used for evaluation.
    address
        Where to listen for actors: tcp://HOST:PORT, with * for any, or ipc://PATH.
    keys
        The server's file from asyncrl keygen, which any address but loopback needs.
    advertise
        The host that Redis tells actors to connect to. By default, this one.
    config
        A TOML file of settings. Flags override it.
    """
    checked(address, keys is not None, listens=True)
    settings = read_settings(env, config, run, algorithm, model, limits, supervision, logging)
    trainer = make_trainer({"actors": 0, "processes": 1} | settings)

    @asynccontextmanager
    async def admitting() -> AsyncIterator[None]:
        bound = await trainer.admit_actors(address, keys=keys)
        logger().info("listening", address=bound)
        async with nullcontext() if job.redis is None else _leading(trainer, job, bound, advertise):
            yield

    run_until_interrupted(run_trainer(trainer, settings, admitting()))


@asynccontextmanager
async def _leading(
    trainer: Trainer, job: JobFlags, bound: str, host: str | None
) -> AsyncIterator[None]:
    """A learner that ends its run stops the job. After an error or a signal, the actors wait."""
    if host and host_of(bound):
        bound = bound.replace(host_of(bound), host, 1)
    bound = at_host(bound, socket.gethostname())

    async def obey(order: Order) -> None:
        if order[0] == "stop":
            trainer.stop()
        elif order[0] == "checkpoint" and trainer.settings.run_dir is not None:
            await trainer.save(f"{trainer.settings.run_dir}/")

    async with job.open() as directory:
        async with task_group() as tasks:
            describe = lambda: Member("learner", bound, trainer.stats().figures())  # noqa: E731
            tasks.start_soon(directory.attend, describe, obey)
            yield
            tasks.cancel_scope.cancel()
        with suppress(UnavailableError):
            await directory.tell("stop")


def actor(
    env: str,
    /,
    *,
    learner: str | None = None,
    keys: Path | None = None,
    actors: int | None = None,
    envs_per_actor: int | None = None,
    job: Job = JobFlags(),
    supervision: Annotated[SupervisionFlags, group("Supervision")] = SupervisionFlags(),
) -> None:
    """Run actors in this process for an `asyncrl learner`, which may start later and restart.

    Parameters
    ----------
    env
        A Gymnasium id or module:factory, with the learner's spaces.
    learner
        Its address. By default, the one that Redis gives, or else tcp://127.0.0.1:5556.
    keys
        An actor's file from asyncrl keygen, which any address but loopback needs.
    actors
        The number of actors.
    envs_per_actor
        The envs that each steps.
    """
    route = Route(None, None if keys is None else ClientKeys.read(keys), SILENCE_SECONDS)
    if learner is not None or job.redis is None:
        route.address = checked(learner or USUAL_ADDRESS, keys is not None, listens=False)
    rules = Supervision(**{k: v for k, v in vars(supervision).items() if v is not None})
    wishes = Wishes(actors=actors, envs_per_actor=envs_per_actor, processes=0, supervision=rules)
    log = logger()
    visitor = Visitor(env, wishes, route, lambda: log.info("joined", learner=route.address))

    async def act() -> None:
        log.info("joining", learner=route.address or f"of the job {job.job}")
        async with nullcontext() if job.redis is None else _following(visitor, job):
            await visitor.run()

    run_until_interrupted(act())


@asynccontextmanager
async def _following(visitor: Visitor, job: JobFlags) -> AsyncIterator[None]:
    route, is_routed = visitor.route, visitor.route.address is not None

    def describe() -> Member:
        own = visitor.latest
        return Member(
            "actor", None, {"actors": own.actors, "steps": own.steps, "restarts": own.rebuilds}
        )

    async def obey(order: Order) -> None:
        if order[0] == "stop":
            visitor.stop()
        elif order[0] == "scale" and order[1] <= MAX_ACTORS:
            tasks.start_soon(visitor.scale, order[1])

    async def find_learner() -> None:
        listed = [member.address for member in (await directory.members("learner")).values()]
        if listed and not {route.address, *route.group} & set(listed):
            route.address = checked(listed[0], route.keys is not None, listens=False)
            route.group = ()

    async with job.open() as directory, task_group() as tasks:
        tasks.start_soon(directory.attend, describe, obey, None if is_routed else find_learner)
        yield
        tasks.cancel_scope.cancel()


def status(*, job: Job = JobFlags()) -> None:
    """Show a job's learner and actor commands, and their latest figures."""

    async def show() -> None:
        async with job.open() as directory:
            members = await _members(directory, job)
        table = Table("name", "role", "host", *SHOWN, "address", box=None)
        for name, member in members.items():
            figures = [_shown(member.figures.get(key)) for key in SHOWN]
            cells = [name, member.role, member.host, *figures, member.address or ""]
            table.add_row(*(Text("".join(filter(str.isprintable, str(cell)))) for cell in cells))
        Console(width=200).print(table)

    run_until_interrupted(show())


async def _members(directory: Directory, job: JobFlags) -> dict[str, Member]:
    if not (members := await directory.members("learner") | await directory.members("actor")):
        raise SettingsError(f"the job {job.job} has no live learner or actor")
    return members


def _shown(figure: object) -> str:
    return f"{figure:,.1f}".removesuffix(".0") if isinstance(figure, int | float) else ""


def tell(
    command: Literal["stop", "checkpoint", "scale"],
    actors: int | None = None,
    /,
    *,
    job: Job = JobFlags(),
) -> None:
    """Send a command to those that are in a job now.

    Parameters
    ----------
    command
        stop ends the job, checkpoint makes its learner save, and scale sets its actors.
    actors
        For scale: how many each `asyncrl actor` is to have.
    """
    if (command == "scale") != (actors is not None):
        raise SettingsError("scale takes a number of actors, and the other commands take none")
    require_actors(actors or 0)

    async def send() -> None:
        async with job.open() as directory:
            count = len(await _members(directory, job))
            await directory.tell(command, actors or 0)
        print(f"Told the job {job.job} to {command}. It has {count} members.")

    run_until_interrupted(send())
