"""Evens out a batch among learners, however unevenly its steps reached them."""

from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from asyncrl.learning.group import Group
from asyncrl.wire.segments import Segments


def deal(group: Group, own: Segments | None) -> tuple[Segments | None, list[int]]:
    """This learner's share, and everyone's number of steps.

    The batch is the learners' segments end to end, and no segment is cut. If there are too few for
    all to have some, rank 0 gets them all.
    """
    lengths = np.zeros(0, np.int64) if own is None else own.length
    held = group.share(int(lengths.sum()))
    middles = sum(held[: group.rank]) + lengths.cumsum() - lengths / 2
    takers = (middles * group.size / sum(held)).astype(int)
    given = np.array(group.share(np.bincount(takers, lengths, group.size).tolist()), int)
    if not given.sum(0).all():
        given[:] = 0
        given[:, 0] = held
    parts = _cut(own, given[group.rank].tolist())
    if given.trace() < given.sum():
        kept, parts[group.rank] = parts[group.rank], None
        parts = list(map(_unpack, group.exchange(list(map(_pack, parts)))))
        parts[group.rank] = kept
    share = [part for part in parts if part is not None]
    return Segments.join(share) if share else None, given.sum(0).tolist()


def _cut(rest: Segments | None, sizes: Sequence[int]) -> list[Segments | None]:
    parts: list[Segments | None] = []
    for size in sizes:
        part, rest = rest.split(size) if rest is not None and size else (None, rest)
        parts.append(part)
    return parts


def _pack(part: Segments | None) -> bytes:
    return b"" if part is None else safetensors.numpy.save(vars(part))


def _unpack(parcel: bytes) -> Segments | None:
    return Segments(**safetensors.numpy.load(parcel)) if parcel else None
