"""From what a trainer was given to its running parts."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from asyncrl.cluster.fleet import Fleet
from asyncrl.envs.pool import Pool
from asyncrl.envs.probe import probe
from asyncrl.envs.source import EnvLike, EnvSource
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.text import TextTask
from asyncrl.errors import SettingsError, require_extra
from asyncrl.models.config import Model
from asyncrl.monitor import Monitor
from asyncrl.options import Ray
from asyncrl.reception import Reception
from asyncrl.reporting.metrics import Metrics
from asyncrl.resuming import Resume, as_follower, on_env, starting_point
from asyncrl.run_folder import RunFolder
from asyncrl.tasks import off_loop
from asyncrl.wishes import Wishes


@asynccontextmanager
async def open_parts(
    env: EnvLike | Spaces | TextTask, wishes: Wishes, resume: Resume, metrics: Metrics
) -> AsyncIterator[tuple[Monitor, Reception]]:
    pool, is_same_run = pool_of(env), resume is True
    if wishes.rank is not None and wishes.rank.rank:
        wishes, resume = as_follower(wishes, resume)
    async with AsyncExitStack() as stack:
        folder = None
        if wishes.run_dir is not None:
            folder = stack.enter_context(RunFolder.claimed(wishes.run_dir))
        start = await off_loop(starting_point, resume, folder, wishes.model)
        model = start.model if start else wishes.model or Model()
        source = await source_of(env, model)
        if start is not None:
            start.require_for(source.spaces, wishes.model)
            start = on_env(start, source.id, is_same_run)
        cpus = None if wishes.launcher is None else await off_loop(_attach, wishes.launcher)
        settings = wishes.settle(source, pool, model, start, cpus)
        fleet = await stack.enter_async_context(Fleet.open(source, pool, settings, metrics, start))
        monitor = await stack.enter_async_context(Monitor.open(fleet, folder))
        yield monitor, await stack.enter_async_context(Reception.open(monitor, folder))


def _attach(launcher: Ray) -> int:
    require_extra("ray", "ray")
    from asyncrl.cluster.on_ray import attach

    return attach(launcher)


async def source_of(
    env: EnvLike | Spaces | TextTask, model: Model, trained_on: EnvSource | None = None
) -> EnvSource:
    if isinstance(env, TextTask) != (model.language is not None):
        raise SettingsError(
            "a TextTask goes with a language model, as in "
            "Trainer(task, model='distilbert/distilgpt2'), and neither goes with anything else"
        )
    if isinstance(env, TextTask):
        assert model.language is not None
        return env.source(model.language.max_length)
    central = model.critic == "central" and trained_on is None
    if isinstance(env, Spaces):
        return EnvSource.without_envs(env, central)
    return await probe(env, central, trained_on.turns if trained_on else None)


def pool_of(env: object) -> Pool | None:
    return env if isinstance(env, Pool) else None
