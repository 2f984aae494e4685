"""A learner's `PolicyWorker` calls, passed on from the application."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from asyncrl.cluster.fleet import Fleet
from asyncrl.cluster.watchdog import PULSE_SECONDS
from asyncrl.errors import AsyncRLError, UsageError
from asyncrl.files import PathLike
from asyncrl.learning.learner import Learner
from asyncrl.learning.worker import PolicyWorker
from asyncrl.tasks import race

CALLS = {name for name in vars(PolicyWorker) if not name.startswith("_")} - {"invoke"}
COLLECTIVE = {"init_collective", "broadcast_weights", "finish_training", "shutdown"}
SHUT_DOWN = "been shut down"
SILENT_SECONDS = 10 * PULSE_SECONDS  # with no answer and no pulse, it is not alive


class Operator:
    """Stands for one rank's `PolicyWorker`. Calls that all must make together go to all."""

    def __init__(self, fleet: Fleet, rank: int, is_open: Callable[[], bool]) -> None:
        self._fleet = fleet
        self._rank = rank
        self._is_open = is_open

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        if name not in CALLS:
            raise AttributeError(f"a PolicyWorker has no {name}")
        return partial(self._call, name)

    def __dir__(self) -> list[str]:
        return sorted(CALLS)

    async def is_alive(self) -> bool:
        """A learner that is in a long update doesn't answer, but has a pulse."""
        panel, answers = self._fleet.learner.process, []
        if panel.is_dead or not self._is_open() or self._fleet.end_of_training == SHUT_DOWN:
            return False
        child = panel.members[self._rank].child

        async def ask() -> None:
            answers.append(await self._call("is_alive"))

        async def feel_pulse() -> None:
            before = await child.vital_signs()
            await anyio.sleep(SILENT_SECONDS)
            answers.append(await child.vital_signs() not in (before, None) and not panel.is_dead)

        with suppress(AsyncRLError):
            await race(ask, feel_pulse)
        return bool(answers and answers[0])

    async def shutdown(self) -> bool:
        fleet = self._fleet
        if self._is_open():
            with anyio.move_on_after(fleet.settings.limits.unresponsive), suppress(AsyncRLError):
                await fleet.note_learner()
                await fleet.archive.keep_up()  # for `save`
                await self._call("shutdown")
            fleet.end_of_training = SHUT_DOWN
            fleet.learner.kill("was shut down")
            with suppress(AsyncRLError):
                await fleet.learner.wait_for_failure()
            if not fleet.ledger.is_running:  # a run does so itself
                fleet.ledger.settle()
        return True

    async def finish_training(self) -> None:
        if self._fleet.ledger.is_running:
            raise UsageError("this trainer is running; stop it before you finish its training")
        self._fleet.end_of_training = self._fleet.end_of_training or "finished its training"
        await self._call("finish_training")

    async def stop_gpu_profiling(self, path: PathLike = "trace.json") -> str:
        return str(await self._call("stop_gpu_profiling", Path(path).expanduser().absolute()))

    async def report_node_ip_and_gpu_id(self) -> tuple[Any, ...]:
        return tuple(await self._call("report_node_ip_and_gpu_id"))

    async def _call(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        inspect.signature(getattr(PolicyWorker, name)).bind(self, *arguments, **keywords)
        if not self._is_open():
            raise UsageError("the trainer is not open; call this inside its `async with` block")
        if isinstance(data := keywords.get("data"), Mapping):  # such as a tokenizer's tensors
            keywords["data"] = {
                k: v.cpu().numpy() if hasattr(v, "cpu") else v for k, v in data.items()
            }
        request: tuple[Any, ...] = Learner.invoke, name, arguments, keywords
        learner = self._fleet.learner
        if name in COLLECTIVE:
            return (await learner.visit(lambda panel: panel.call_each(*request)))[self._rank]
        return await learner.visit(lambda panel: panel.members[self._rank].call(*request))
