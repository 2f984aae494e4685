"""One actor: a coroutine that asks for actions and steps its envs."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from asyncrl.acting.dispatcher import Dispatcher, Request
from asyncrl.envs.adapters import Envs
from asyncrl.tasks import interrupt


class Actor:
    def __init__(self, slot: int, dispatcher: Dispatcher) -> None:
        self.slot = slot
        self._dispatcher = dispatcher
        self._task: asyncio.Task[object] | None = None
        self._grace: asyncio.TimerHandle | None = None
        self.built = asyncio.Event()  # its envs exist, or never will
        self.gone = asyncio.Event()  # they are closed
        self._request: Request | None = None
        self._leaving = False

    @property
    def is_waiting(self) -> bool:
        """True when it has no step in flight."""
        return self._request is not None and not self._request.done()

    def leave(self, grace: float) -> None:
        """Take no new step, and cancel the one in flight after `grace` seconds."""
        self._leaving = True
        if self._request is not None and not self._request.done():
            self._dispatcher.withdraw(self._request)
        elif self._task is not None:
            self._grace = self._task.get_loop().call_later(grace, interrupt, self._task)

    async def play(
        self,
        opening: AbstractAsyncContextManager[Envs],
        seed: int,
        on_fault: Callable[[Exception], None],
        on_exit: Callable[[], None],
    ) -> None:
        """The actor's whole life. Every step resumes each frame above it, so there are few."""
        self._task = asyncio.current_task()
        try:
            if self._leaving:
                return
            async with opening as envs:
                self.built.set()
                await envs.reset(seed)
                request, step, finish = self._dispatcher.request, envs.step, envs.finish
                while not self._leaving:
                    self._request = request(self.slot)
                    actions = await self._request
                    if actions is None or self._leaving:
                        break
                    if finish(await step(actions)) and not self._leaving:
                        await envs.restart()
        except asyncio.CancelledError:
            if not self._leaving:
                raise
        except Exception as error:
            on_fault(error)
        finally:
            if self._grace is not None:
                self._grace.cancel()
            on_exit()
            self.built.set()
            self.gone.set()
