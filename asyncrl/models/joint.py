"""The sums over a batch that several learners make together. Alone, a learner has all its rows."""

from contextvars import ContextVar
from typing import Protocol

import torch
from torch import Tensor


class Joint(Protocol):
    """One learner's part in an update. All of them make the same calls, in the same order."""

    rank: int
    sizes: list[int]  # each learner's steps; the batch is theirs end to end

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all learners, in place."""


JOINT: ContextVar[Joint | None] = ContextVar("JOINT", default=None)


def average(tensor: Tensor) -> Tensor:
    """From a mean over this learner's steps to the mean over all, in place."""
    if (joint := JOINT.get()) is None:
        return tensor
    return joint.sum(tensor.mul_(joint.sizes[joint.rank] / sum(joint.sizes)))


def total(tensor: Tensor) -> Tensor:
    """The sum over all learners, in place."""
    return tensor if (joint := JOINT.get()) is None else joint.sum(tensor)


def moments_of(rows: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of all learners' counted rows. Of none, they are 0.

    It overwrites the rows: for wide observations, a copy takes longer than the arithmetic.
    """
    if counted is None:
        count, mean = rows.new_full((), len(rows)), rows.sum(0) / max(len(rows), 1)
        variance = rows.sub_(mean).square_().sum(0) / max(len(rows), 1)
    else:  # selecting them would wait for a GPU
        count, counted = counted.sum().to(rows.dtype), counted.view(-1, *[1] * (rows.ndim - 1))
        mean = rows.where(counted, 0).sum(0) / count.clamp(min=1)
        variance = (rows - mean).where(counted, 0).square_().sum(0) / count.clamp(min=1)
    if (joint := JOINT.get()) is None:
        return count, mean, variance
    each = _from_each(joint, torch.stack([count.expand_as(mean), mean, variance]))
    counts, means, variances = each.unbind(1)
    count = counts.sum(0).max()
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def evenly_spaced(steps: int, wanted: int) -> slice:
    """This learner's rows among about `wanted` that are spread over the whole batch."""
    sizes, rank = ([steps], 0) if (joint := JOINT.get()) is None else (joint.sizes, joint.rank)
    stride = max(sum(sizes) // wanted, 1)
    return slice(-sum(sizes[:rank]) % stride, None, stride)


def count_parts(steps: int, size: int) -> int:
    """Into how many parts each learner cuts its steps, for about `size` of them all in each."""
    if (joint := JOINT.get()) is None:
        return max(round(steps / size), 1)
    size = int(_from_each(joint, torch.tensor(size)).max())
    return min(max(round(sum(joint.sizes) / size), 1), *joint.sizes)


def _from_each(joint: Joint, own: Tensor) -> Tensor:
    each = own.new_zeros((len(joint.sizes), *own.shape))
    each[joint.rank] = own
    return joint.sum(each)
