"""A trainer's learner processes, which live and die together."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, Self, TypeVar, TypeVarTuple

import anyio
from anyio.abc import TaskStatus

from asyncrl.cluster.process import Launcher, Process
from asyncrl.cluster.spawn import Job
from asyncrl.errors import ProcessError
from asyncrl.learning.learner import Learner
from asyncrl.tasks import gather, race, task_group

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

NOTICE_SECONDS = 1.0  # for a death to be seen here, after the other learners have seen it


class Panel:
    """All have the same weights and counts, so most questions need only go to the first."""

    def __init__(self, members: Sequence[Process[Learner]]) -> None:
        self.members = members

    @classmethod
    @asynccontextmanager
    async def launch(cls, launcher: Launcher, jobs: Sequence[Job]) -> AsyncIterator[Self]:
        members: dict[int, Process[Learner]] = {}

        async def hold(rank: int, task_status: TaskStatus[None]) -> None:
            async with Process.launch(launcher, jobs[rank]) as members[rank]:
                task_status.started()
                await anyio.sleep_forever()

        async with task_group() as group:
            await gather(partial(group.start, hold, rank) for rank in range(len(jobs)))
            yield cls([members[rank] for rank in sorted(members)])
            group.cancel_scope.cancel()

    async def call(self, method: Callable[[Learner, *Ts], Awaitable[R]], *arguments: *Ts) -> R:
        return await self.members[0].call(method, *arguments)

    async def call_each(
        self, method: Callable[[Learner, *Ts], Awaitable[R]], *arguments: *Ts
    ) -> list[R]:
        results: dict[int, R] = {}

        async def call(rank: int) -> None:
            results[rank] = await self.members[rank].call(method, *arguments)

        if len(self.members) == 1:
            return [await self.call(method, *arguments)]
        try:
            await gather(partial(call, rank) for rank in range(len(self.members)))
        except ProcessError as error:  # a broken group stays broken
            with anyio.move_on_after(NOTICE_SECONDS):
                await self.wait_for_death()
            self.kill(f"was killed: {error}")
            await self.wait_for_death()
        return [results[rank] for rank in sorted(results)]

    @property
    def is_dead(self) -> bool:
        return any(member.is_dead for member in self.members)

    async def kill_if_frozen(self, seconds: float) -> NoReturn:
        await race(*(partial(member.kill_if_frozen, seconds) for member in self.members))
        raise AssertionError("unreachable")

    async def wait_for_death(self) -> NoReturn:
        await race(*(member.wait_for_death for member in self.members))
        raise AssertionError("unreachable")

    def kill(self, cause: str) -> None:
        for member in self.members:
            member.kill(cause)
