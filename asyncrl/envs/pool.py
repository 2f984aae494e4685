"""Envs that each need a scarce resource."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from typing import Any, NamedTuple

from asyncrl.errors import SettingsError, UsageError


class Lease(NamedTuple):
    resource: Any


class Pool:
    """Makes envs with `factory(resource)`, never two live ones with the same resource.

    The process that made the pool lends its resources, wherever their envs then run.
    """

    def __init__(self, factory: Callable[[Any], Any], resources: Iterable[Any]) -> None:
        if not callable(factory):
            raise SettingsError(f"factory must make an env from a resource, not be {factory!r:.80}")
        if isinstance(resources, str | bytes) or not isinstance(resources, Iterable):
            raise SettingsError(f"resources must be a list, not {resources!r:.80}")
        self.factory = factory
        self._free = deque(map(Lease, resources))
        self._size = len(self._free)
        if not self._size:
            raise SettingsError("a pool needs at least one resource")

    def __len__(self) -> int:
        return self._size

    @property
    def free(self) -> int:
        return len(self._free)

    def with_factory(self, factory: Callable[[Any], Any]) -> "Pool":
        """A pool that lends the same resources to another factory."""
        pool = copy(self)
        pool.factory = factory
        return pool

    def borrow(self, count: int) -> list[Lease]:
        if count > self.free:
            raise UsageError(
                f"{count} more of the pool's {self._size} resources are needed, but only "
                f"{self.free} are free; something else is using the rest"
            )
        return [self._free.popleft() for _ in range(count)]

    def give_back(self, leases: Iterable[Lease]) -> None:
        """Call this only when their envs are closed."""
        self._free.extend(leases)
