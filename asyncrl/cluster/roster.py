"""Which crew has how many actors, and with a pool, which resources."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from asyncrl.acting.crew import Crew
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.cluster.process import Service
from asyncrl.envs.pool import Lease, Pool
from asyncrl.errors import AsyncRLError
from asyncrl.tasks import gather

SHARE_TO_LEND = 4  # an evaluation takes the resources of at most one actor in this many


class Roster:
    """Spreads actors evenly over the actor processes, or leaves them on the caller's loop."""

    pool: Pool | None = None

    def __init__(
        self,
        crews: Sequence[Service],
        patience: float,
        on_change: Callable[[int], Awaitable[None]],
    ) -> None:
        self.actors = 0
        self.orders: dict[int, tuple[int, list[Lease] | None]] = {}  # the latest, by crew
        self._crews = crews
        self._patience = patience
        self._on_change = on_change
        self._lent: list[tuple[Pool, list[Lease]]] = []  # to evaluations
        self._turn = anyio.Lock()

    async def scale(self, actors: int) -> None:
        self.actors = actors
        await self._staff(actors)

    @asynccontextmanager
    async def lending(
        self, pool: Pool, wanted: int, borrower: Service
    ) -> AsyncIterator[list[Lease]]:
        """Up to `wanted` resources for an evaluation. If none is free, some actors sit it out."""
        async with self._turn:
            leases: list[Lease] = []
            self._lent.append((pool, leases))
            try:
                if pool is self.pool and not pool.free:
                    await self._make_room(wanted)
                leases += pool.borrow(max(min(wanted, pool.free), 1))
                yield leases
            finally:
                # A crew that has failed is reported by the run, and keeps its leases until `close`.
                with anyio.move_on_after(self._patience, shield=True), suppress(AsyncRLError):
                    await borrower.call(Crew.wait_for_evaluations)
                    pool.give_back(self._lent.pop()[1])
                    if pool is self.pool:
                        await self._staff(self.actors)

    def close(self) -> None:
        """Call this when every crew has ended."""
        for pool, leases in self._lent:
            pool.give_back(leases)

    async def _make_room(self, resources: int) -> None:
        pass

    async def _staff(self, actors: int) -> None:
        indices = range(1, len(self._crews)) or [0]
        each, extra = divmod(actors, len(indices))
        shares = {index: each + (place < extra) for place, index in enumerate(indices)}
        await gather(partial(self._fill, index, share) for index, share in shares.items())

    async def _fill(self, index: int, actors: int, leases: list[Lease] | None = None) -> None:
        self.orders[index] = actors, leases
        await self._crews[index].call(Crew.scale, actors, leases)
        await self._on_change(index)


class PooledRoster(Roster):
    """Each actor also holds `each` of a pool's resources, which caps their number."""

    pool: Pool

    def __init__(
        self,
        crews: Sequence[Service],
        patience: float,
        on_change: Callable[[int], Awaitable[None]],
        pool: Pool,
        each: int,
    ) -> None:
        super().__init__(crews, patience, on_change)
        self.pool = pool
        self._each = each
        self._held: dict[int, list[Lease]] = {}  # by crew, in the order of its actors

    async def scale(self, actors: int) -> None:
        async with self._turn:
            within_reach = sum(map(len, self._held.values())) + self.pool.free
            if actors < self.actors:
                await self._sort(failing_last=True)
            await super().scale(min(actors, within_reach // self._each))

    def close(self) -> None:
        super().close()
        for held in self._held.values():
            self.pool.give_back(held)

    async def _make_room(self, resources: int) -> None:
        spared = min(math.ceil(resources / self._each), self.actors // SHARE_TO_LEND)
        await self._sort(failing_last=False)
        await self._staff(max(self.actors - max(spared, 1), 0))

    async def _sort(self, failing_last: bool) -> None:
        """A resource may be what makes its actor fail. The last are the ones that are let go."""
        for index, held in self._held.items():
            with anyio.move_on_after(self._patience, shield=True):  # both must be sorted
                order = await self._crews[index].call(EnvCrew.sort, failing_last)
                each, staffed = self._each, len(order) * self._each
                held[:staffed] = [held[at * each + own] for at in order for own in range(each)]

    async def _fill(self, index: int, actors: int, leases: list[Lease] | None = None) -> None:
        held, needed = self._held.setdefault(index, []), actors * self._each
        held += self.pool.borrow(max(needed - len(held), 0))
        await super()._fill(index, actors, held[:needed])
        self.pool.give_back(held[needed:])
        del held[needed:]
