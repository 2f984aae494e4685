"""Weights in packed buckets, from a learner to inference ranks of a collective group."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from asyncrl.errors import (
    ProcessError,
    SettingsError,
    UnavailableError,
    require_int,
    require_number,
)
from asyncrl.learning.config import Seat
from asyncrl.options import Rank
from asyncrl.wire.codec import Message
from asyncrl.wire.weights import Assembler, PolicyState, to_chunks


class WeightReceiver:
    """A rank of the group that `init_collective` makes. Its calls block. See docs/worker.md."""

    def __init__(
        self, ip: str, port: int, rank: int, world_size: int, *, timeout: float = 300
    ) -> None:
        """It waits `timeout` seconds for the others, here and in each transfer."""
        from asyncrl.learning.group import Group  # which imports torch

        require_int("port", port)
        require_number("timeout", timeout, above=0)
        meeting = f"tcp://{Rank(rank, world_size, f'{ip}:{port}').address}"
        with _unavailable():
            self._group = Group(Seat(rank, world_size, meeting, timeout, join_seconds=timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def receive(self) -> PolicyState:
        """The weights of the next `broadcast_weights`."""
        return self.transfer(None)

    def close(self) -> None:
        self._group.close()

    def transfer(self, state: PolicyState | None) -> PolicyState:
        """Rank 0 passes the weights, and all get them."""
        import torch

        chunks = [] if state is None else to_chunks(state)
        assembler, whole = Assembler(), state
        plan = [(dict(chunk.fields), len(chunk.arrays["data"])) for chunk in chunks]
        listing = chunks[0].arrays["json"].tobytes() if chunks else b""
        with _unavailable():
            plan, listing = self._group.share([plan, listing])[0]
            for index, (fields, size) in enumerate(plan):
                data = chunks[index].arrays["data"] if chunks else np.empty(size, np.uint8)
                self._group.broadcast(torch.from_numpy(data), 0)
                if not chunks:
                    arrays = {"data": data, "json": np.frombuffer(listing, np.uint8)}
                    whole = assembler.add(Message("weights", fields, arrays))
        if whole is None:
            raise SettingsError("rank 0 of the group must be a learner")
        return whole


@contextmanager
def _unavailable() -> Iterator[None]:
    """A failure here leaves the learners, and any group of their own, as they were."""
    try:
        yield
    except ProcessError as error:
        raise UnavailableError(str(error)) from error.__cause__
