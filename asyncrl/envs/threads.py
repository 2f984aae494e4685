"""Blocking envs made async, a thread each."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

from asyncrl.envs.masks import mask_method
from asyncrl.envs.pool import Pool
from asyncrl.envs.source import EnvLike, factory_of, label_of
from asyncrl.tasks import CLEANUP_SECONDS


def threaded(env: EnvLike) -> EnvLike:
    """Async envs, from an id, a factory or a pool of envs that block on I/O.

    Each env is built, stepped and closed in one thread of its own.
    """
    factory = factory_of(env)

    async def build(*resource: Any) -> ThreadedEnv:
        threaded_env = ThreadedEnv(partial(factory, *resource))
        await threaded_env.wait_until_built()
        return threaded_env

    build.__qualname__ = label_of(env)
    return env.with_factory(build) if isinstance(env, Pool) else build


class _Worker:
    """A daemon thread: the interpreter would wait for an executor's, however stuck its env."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        Thread(target=self._work, name="asyncrl env", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return future

    def stop(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        for function, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)


class ThreadedEnv:
    def __init__(self, factory: Callable[[], Any]) -> None:
        self._thread = _Worker()
        self._built = self._thread.submit(factory)

    async def wait_until_built(self) -> None:
        try:
            await asyncio.wrap_future(self._built)
        except BaseException:
            # A constructor can't be interrupted. Its env may hold a pool's resource until closed.
            with suppress(Exception):
                await asyncio.wait_for(self.close(), CLEANUP_SECONDS)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._built.result(), name)

    @property
    def action_masks(self) -> Callable[[], Any] | None:
        method = mask_method(self._built.result())
        return None if method is None else partial(self._call, method)

    async def state(self) -> Any:
        return await self._call(self._built.result().state)

    @property
    def unwrapped(self) -> Any:
        env = self._built.result()
        return getattr(env, "unwrapped", env)

    async def reset(self, **arguments: Any) -> Any:
        return await self._call(partial(self._built.result().reset, **arguments))

    async def step(self, action: Any) -> Any:
        return await self._call(partial(self._built.result().step, action))

    async def close(self) -> None:
        # Shielded, so that a close that is queued behind a long step still happens.
        await asyncio.shield(asyncio.wrap_future(self._finish()))

    def _call(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(function))

    def _finish(self) -> Future[None]:
        closed = self._thread.submit(self._close_env)
        self._thread.stop()
        return closed

    def _close_env(self) -> None:
        env = self._built.result()
        if hasattr(env, "close"):
            env.close()
