"""Children on a Ray cluster. A Ray actor on each one's machine stands in for its parent."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NoReturn, Self

import anyio
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.cluster.spawn import Job, LocalChild, Site
from asyncrl.cluster.watchdog import PULSE_SECONDS
from asyncrl.errors import ProcessError, SettingsError
from asyncrl.options import Ray
from asyncrl.settings import Settings
from asyncrl.tasks import off_loop, task_group
from asyncrl.wire.addresses import private_folder

FAREWELL_SECONDS = 2.0  # for a keeper to answer, beyond its child's patience


def attach(options: Ray) -> int:
    """Join the cluster unless the application has, and count its CPUs.

    Call this off the main thread, where Ray installs no signal handler.
    """
    if not ray.is_initialized():
        try:
            ray.init(options.address, configure_logging=False, ignore_reinit_error=True)
        except (ConnectionError, ValueError) as error:
            raise SettingsError(
                f"there is no Ray cluster at {options.address!r}; start one with "
                "`ray start --head`, or call ray.init() first"
            ) from error
    return int(ray.cluster_resources().get("CPU", 0))


class Keeper:
    """The Ray actor. Its child ends when it does."""

    async def start(self, job: Job) -> Site:
        self._stack = AsyncExitStack()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        site = Site(
            self._stack.enter_context(private_folder()), ray.util.get_node_ip_address(), port
        )
        self._child = await self._stack.enter_async_context(LocalChild.launch(site, job))
        return site

    async def obey(self, orders: Sequence[tuple[str, tuple[Any, ...]]]) -> None:
        for name, arguments in orders:
            getattr(self._child, name)(*arguments)

    async def ask(self, name: str) -> Any:
        return await getattr(self._child, name)()

    async def close(self) -> None:
        await self._stack.aclose()


class RayChild:
    """One whose machine is gone counts as killed, and one that is out of reach as frozen."""

    def __init__(self, keeper: Any, site: Site) -> None:
        self.site = site
        self._keeper = keeper
        self._orders: list[tuple[str, tuple[Any, ...]]] = []
        self._ordered = asyncio.Event()
        self._signs: tuple[int, float] | None = (0, 0.0)
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    @classmethod
    @asynccontextmanager
    async def launch(cls, settings: Settings, job: Job) -> AsyncIterator[Self]:
        keeper, options = await off_loop(_hire, settings, job)
        patience = 0.0
        try:
            child = cls(keeper, await _start(keeper, options, settings, job))
            patience = job.patience + FAREWELL_SECONDS
            async with task_group() as group:
                for duty in (child._forward_orders, child._follow_signs, child._await_exit):
                    group.start_soon(duty)
                yield child
                group.cancel_scope.cancel()
        finally:
            if patience and child._status.done():
                patience = FAREWELL_SECONDS
            with anyio.move_on_after(patience, shield=True):
                await _answer(keeper.close.remote())
            with anyio.move_on_after(FAREWELL_SECONDS, shield=True):
                await anyio.to_thread.run_sync(ray.kill, keeper, abandon_on_cancel=True)

    def write(self, frame: bytes) -> None:
        self._order("write", frame)

    async def read(self) -> bytes | None:
        frame: bytes | None = await _answer(self._keeper.ask.remote("read"))
        return frame

    async def exit_status(self) -> int:
        return await asyncio.shield(self._status)

    async def vital_signs(self) -> tuple[int, float] | None:
        return self._signs

    def place(self, niceness: int, cpus: Sequence[int] | None) -> None:
        self._order("place", niceness, cpus)

    def kill(self) -> None:
        self._keeper.obey.remote([("kill", ())])
        self._end(None)

    def _order(self, name: str, *arguments: object) -> None:
        self._orders.append((name, arguments))
        self._ordered.set()

    def _end(self, status: int | None) -> None:
        if not self._status.done():
            self._status.set_result(-signal.SIGKILL if status is None else status)

    async def _forward_orders(self) -> NoReturn:
        """One call at a time, because Ray keeps no order among those to an async actor."""
        while True:
            await self._ordered.wait()
            self._ordered.clear()
            orders, self._orders = self._orders, []
            await _answer(self._keeper.obey.remote(orders))

    async def _follow_signs(self) -> None:
        while self._signs is not None:
            await anyio.sleep(2 * PULSE_SECONDS)
            self._signs = await _answer(self._keeper.ask.remote("vital_signs"))

    async def _await_exit(self) -> None:
        self._end(await _answer(self._keeper.ask.remote("exit_status")))


def _hire(settings: Settings, job: Job) -> tuple[Any, dict[str, Any]]:
    assert settings.launcher is not None
    options: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
    if job.is_learner:
        resources = ray.cluster_resources()
        if isinstance(settings.algorithm, OffPolicy):  # whose buffer is saved in the run's folder
            here = ray.get_runtime_context().get_node_id()
            resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
            options = {"num_cpus": min(resources.get("CPU", 0), 1)}
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(here, soft=False)
        has_gpus = resources.get("GPU", 0) >= settings.learners
        options["num_gpus"] = int(
            has_gpus if settings.device == "auto" else settings.device != "cpu"
        )
    options |= (
        settings.launcher.learner_options if job.is_learner else settings.launcher.actor_options
    )
    try:
        return ray.remote(Keeper).options(**options).remote(), options
    except (ValueError, TypeError) as error:
        raise SettingsError(f"Ray refuses the options of {job.name}: {error}") from error


async def _start(keeper: Any, options: dict[str, Any], settings: Settings, job: Job) -> Site:
    assert settings.launcher is not None
    try:
        with anyio.fail_after(settings.launcher.patience):
            site: Site = await keeper.start.remote(job)
    except TimeoutError as error:
        needs = {name: v for name, v in options.items() if name.startswith(("num_", "res", "mem"))}
        raise ProcessError(
            f"Ray found no room for {job.name} in {settings.launcher.patience:g} s: it needs "
            f"{needs}; ask for fewer processes or learners, or add machines"
        ) from error
    except RayError as error:
        raise ProcessError(f"Ray could not start {job.name}: {str(error).strip()}") from error
    return site


async def _answer(call: Awaitable[Any]) -> Any:
    """None if the keeper has died."""
    with suppress(RayError):
        return await call
    return None
