"""One actor: a coroutine that asks for actions and steps its envs."""

import asyncio
from contextlib import AbstractAsyncContextManager

import anyio

from asyncrl.acting.dispatcher import Dispatcher, Request
from asyncrl.envs.adapters import Envs
from asyncrl.envs.source import is_left_open
from asyncrl.tasks import interrupt


class Actor:
    """It keeps its slot through several lives, each with envs of its own."""

    def __init__(self, slot: int, dispatcher: Dispatcher) -> None:
        self.slot = slot
        self.built = asyncio.Event()  # its first envs exist, or never will
        self.gone = asyncio.Event()  # its last are closed
        self.is_leaving = False
        self.fault: Exception | None = None  # that is ending this life
        self._dispatcher = dispatcher
        self._task: asyncio.Task[object] | None = None
        self._grace: asyncio.TimerHandle | None = None
        self._request: Request | None = None
        self._stopping = False
        self._rest: anyio.CancelScope | None = None

    @property
    def is_idle(self) -> bool:
        """True when it has no call of an env in flight."""
        is_waiting = self._request is not None and not self._request.done()
        return is_waiting or self._rest is not None or self.gone.is_set()

    @property
    def step(self) -> object:
        """Something that is the same for as long as one step, or the start of a life, lasts."""
        return self._request or self._task

    def leave(self, grace: float) -> None:
        """Take no new step, and cancel the one in flight after `grace` seconds."""
        self.is_leaving = True
        self.wake()
        self._stop(grace)

    def fail(self, fault: Exception) -> None:
        """End this life at once."""
        self.fault = self.fault or fault
        self._stop(0)

    async def rest(self, seconds: float) -> None:
        """Wait between two lives."""
        with anyio.CancelScope() as self._rest:
            await anyio.sleep(seconds)
        self._rest, self.fault, self._stopping = None, None, self.is_leaving

    def wake(self) -> None:
        if self._rest is not None:
            self._rest.cancel()

    async def play(self, opening: AbstractAsyncContextManager[Envs], seed: int) -> None:
        """One life. Every step resumes each frame above it, so there are few."""
        self._task = asyncio.current_task()
        try:
            if self._stopping:
                return
            async with opening as envs:
                self.built.set()
                await envs.reset(seed)
                request, step, finish = self._dispatcher.request, envs.step, envs.finish
                while not self._stopping:
                    self._request = request(self.slot)
                    actions = await self._request
                    if actions is None or self._stopping:
                        break
                    if finish(await step(actions)) and not self._stopping:
                        await envs.restart()
        except asyncio.CancelledError:
            if not self._stopping:
                raise
        except Exception as error:
            self.fault = error if is_left_open(error) else self.fault or error
        finally:
            if self._grace is not None:
                self._grace.cancel()
            self._task = self._request = self._grace = None

    def _stop(self, grace: float) -> None:
        self._stopping = True
        if self._request is not None and not self._request.done():
            self._dispatcher.withdraw(self._request)
        elif self._task is not None and self._grace is None:
            self._grace = self._task.get_loop().call_later(grace, interrupt, self._task)
