"""Task ownership, for code that is entered, called and cancelled from tasks it doesn't control."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakSet

import anyio
from anyio.abc import TaskGroup

from asyncrl.errors import UsageError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

CLEANUP_SECONDS = 10.0

_finishing: WeakSet[asyncio.Task[Any]] = WeakSet()


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """An anyio task group that raises its first error itself, not an `ExceptionGroup`."""
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return
    raise first


async def gather(calls: Iterable[Callable[[], Awaitable[object]]]) -> None:
    """Make the calls concurrently. The first error cancels the rest."""
    async with task_group() as group:
        for call in calls:
            group.start_soon(_await, call)


async def race(*calls: Callable[[], Awaitable[object]]) -> None:
    """Make the calls concurrently. The first to end, either way, cancels the rest."""

    async def run(call: Callable[[], Awaitable[object]]) -> None:
        await call()
        group.cancel_scope.cancel()

    async with task_group() as group:
        for call in calls:
            group.start_soon(run, call)


async def _await(call: Callable[[], Awaitable[object]]) -> None:
    await call()


async def off_loop(function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Call in a thread, without queueing behind the application's own work in its pools."""
    return await anyio.to_thread.run_sync(function, *arguments, limiter=anyio.CapacityLimiter(1))


async def natively(call: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Make the call in a plain asyncio task, which a cancellation `interrupt`s.

    The user's code runs this way. anyio would cancel it again at every await, `finally` included.
    """
    task = asyncio.create_task(call())
    return await _outcome(task, on_cancel=lambda: interrupt(task))


async def finished(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Wait for tasks that need no help to end, even if cancelled."""
    if waited := list(tasks):
        await _outcome(asyncio.gather(*waited, return_exceptions=True), on_cancel=lambda: None)


def interrupt(task: asyncio.Task[Any]) -> None:
    """Cancel the task once, unless it is finishing; and again if it takes too long to end."""
    if task.done():
        return
    if not task.cancelling() and task not in _finishing:
        task.cancel()
    timer = task.get_loop().call_later(CLEANUP_SECONDS, task.cancel)
    task.add_done_callback(lambda _: timer.cancel())


def finish_undisturbed() -> None:
    """Say that this task has only cleanup left, which `interrupt` shouldn't cut short."""
    if (task := asyncio.current_task()) is not None:
        _finishing.add(task)


async def _outcome(future: asyncio.Future[T], on_cancel: Callable[[], object]) -> T:
    """The future's result. A cancelled caller runs `on_cancel` and still waits for the end."""
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        on_cancel()
        with anyio.CancelScope(shield=True):
            while not future.done():
                try:
                    await asyncio.wait([future])
                except asyncio.CancelledError:  # a shield doesn't stop `Task.cancel`
                    continue
        if not future.cancelled():
            future.exception()  # the cancellation takes its place
        raise
    return future.result()


class Supervisor:
    """One task that holds a resource open and owns the jobs that use it.

    A task group must be left by the task that entered it. Applications open and close a trainer
    from different tasks (lifespan hooks, notebook cells), so the group lives here.
    """

    def __init__(self) -> None:
        self._scope = anyio.CancelScope()
        self._jobs: TaskGroup | None = None
        self._task: asyncio.Task[None]

    async def open(self, resource: AbstractAsyncContextManager[T]) -> T:
        """Enter `resource`. After an error or a cancellation, nothing of it is left."""
        opened: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(resource, opened), name="asyncrl supervisor")
        try:
            await asyncio.wait([opened, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.close()
            raise
        if self._task.done():
            self._task.result()
            raise UsageError("it was closed as it opened")
        entered: T = opened.result()
        return entered

    async def close(self) -> None:
        """Cancel the jobs and leave the resource, to the end even if cancelled."""
        self._jobs = None
        self._scope.cancel()
        await _outcome(self._task, on_cancel=self._scope.cancel)

    async def run(
        self, job: Callable[[], Awaitable[T]], on_cancel: Callable[[], object] | None = None
    ) -> T:
        """Run `job` here. Cancelling the caller cancels it, or asks it to end by `on_cancel`."""
        scope = anyio.CancelScope()
        return await _outcome(self.start(job, scope), on_cancel or scope.cancel)

    def start(
        self, job: Callable[[], Awaitable[T]], scope: anyio.CancelScope | None = None
    ) -> asyncio.Future[T]:
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def work() -> None:
            try:
                with scope or anyio.CancelScope():
                    result.set_result(await job())
            except Exception as error:
                result.set_exception(error)
            finally:
                if not result.done():
                    result.set_exception(UsageError("the trainer was closed during this call"))

        if self._jobs is None:
            raise UsageError("the trainer is closed; make a new one")
        self._jobs.start_soon(work)
        return result

    async def _hold(
        self, resource: AbstractAsyncContextManager[Any], opened: asyncio.Future[Any]
    ) -> None:
        with self._scope:
            async with resource as entered, task_group() as self._jobs:
                opened.set_result(entered)
                await anyio.sleep_forever()
