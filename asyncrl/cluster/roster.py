"""Which crew has how many actors, and with a pool, which resources."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

import anyio

from asyncrl.acting.crew import Crew
from asyncrl.cluster.process import Service
from asyncrl.envs.pool import Lease, Pool
from asyncrl.errors import AsyncRLError
from asyncrl.tasks import gather

SHARE_TO_LEND = 4  # an evaluation takes the resources of at most one actor in this many


class Roster:
    def __init__(
        self,
        crews: list[Service[Crew]],
        pool: Pool | None,
        leases_per_actor: int,
        patience: float,
        on_change: Callable[[int], Awaitable[None]],
    ) -> None:
        self.pool = pool
        self._crews = crews
        self._each = leases_per_actor if pool else 0
        self._patience = patience
        self._on_change = on_change
        self._actors = 0
        self._held: dict[int, list[Lease]] = {}  # by crew, in the order of its actors
        self._lent: list[tuple[Pool, Lease]] = []  # to evaluations
        self._lock = anyio.Lock()

    async def scale(self, actors: int) -> int:
        """Returns the number of actors, which a pool may cap."""
        async with self._lock if self.pool else nullcontext():
            if self.pool:
                held = sum(map(len, self._held.values()))
                actors = min(actors, (held + self.pool.free) // self._each)
            self._actors = actors
            await self._staff(actors)
        return actors

    @asynccontextmanager
    async def lending(
        self, pool: Pool, wanted: int, borrower: Service[Crew]
    ) -> AsyncIterator[list[Lease]]:
        """Up to `wanted` resources for an evaluation. If none is free, some actors sit it out."""
        async with self._lock:
            leases: list[Lease] = []
            try:
                if pool is self.pool and not pool.free and self._actors:
                    spared = min(math.ceil(wanted / self._each), self._actors // SHARE_TO_LEND)
                    await self._staff(self._actors - max(spared, 1))
                leases = pool.borrow(max(min(wanted, pool.free), 1))
                self._lent += [(pool, lease) for lease in leases]
                yield leases
            finally:
                # A crew that has failed is reported by the run, and keeps its leases until `close`.
                with anyio.move_on_after(self._patience, shield=True), suppress(AsyncRLError):
                    await borrower.call(Crew.wait_for_evaluations)
                    del self._lent[len(self._lent) - len(leases) :]
                    pool.give_back(leases)
                    if pool is self.pool:
                        await self._staff(self._actors)

    def close(self) -> None:
        """Call this when every crew has ended."""
        for pool, lease in self._lent:
            pool.give_back([lease])
        if self.pool:
            self.pool.give_back(lease for held in self._held.values() for lease in held)

    async def _staff(self, actors: int) -> None:
        indices = range(1, len(self._crews)) or [0]
        each, extra = divmod(actors, len(indices))
        await gather(
            partial(self._fill, index, each + (i < extra)) for i, index in enumerate(indices)
        )

    async def _fill(self, index: int, actors: int) -> None:
        held, needed = self._held.setdefault(index, []), actors * self._each
        if self.pool:
            held += self.pool.borrow(max(needed - len(held), 0))
        await self._crews[index].call(Crew.scale, actors, held[:needed] if self.pool else None)
        if self.pool:
            self.pool.give_back(held[needed:])
            del held[needed:]
        await self._on_change(index)
