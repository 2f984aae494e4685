"""Running statistics that keep a network's inputs and targets near unit scale."""

import math

import torch
from torch import Tensor, nn

from asyncrl.models.joint import moments_of

WILDEST = 30  # standard deviations; a row that lies further out counts as if it were there
LEAST_COUNT = 100  # of rows, before that can be judged


class Moments(nn.Module):
    """A running mean and variance, over all rows or over about the last `memory` batches."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor  # 1 / standard deviation

    def __init__(self, size: int, memory: float = math.inf) -> None:
        super().__init__()
        self._decay = 1 - 1 / memory
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float64))

    def update(self, rows: Tensor, counted: Tensor | None = None) -> None:
        deviations = rows.to(torch.float64, copy=True).sub_(self.mean)
        if self._decay == 1:  # and one wild value would be remembered for good
            is_known = (self.variance > 0) & (self.count >= LEAST_COUNT)
            limit = torch.where(is_known, WILDEST / self.scale, math.inf)
            deviations.clamp_(-limit, limit)
        count, shift, spread = moments_of(deviations, counted)
        share = count / self.count.mul_(self._decay).add_(count).clamp(min=1)
        self.mean += share * shift
        self.variance += share * (spread - self.variance + (1 - share) * shift**2)
        torch.where(self.count > 0, (self.variance + 1e-12).rsqrt(), self.scale, out=self.scale)


class PeakScaler(nn.Module):
    """Centres a batch, and divides it by the largest recent standard deviation.

    Dividing by the batch's own would blow up the noise that is left once a task is mastered, and
    the policy would then wander until it fails again.
    """

    peak: Tensor

    def __init__(self, memory: float = 400) -> None:
        super().__init__()
        self._decay = 1 - 1 / memory
        self.register_buffer("peak", torch.zeros((), dtype=torch.float64))

    def forward(self, values: Tensor, counted: Tensor | None = None) -> Tensor:
        """Values that aren't `counted` have no say, and come out as 0."""
        count, mean, variance = moments_of(values.to(torch.float64, copy=True), counted)
        spread = (variance * count / (count - 1).clamp(min=1)).sqrt()
        torch.maximum(self.peak * self._decay, spread, out=self.peak)
        scaled = ((values - mean) / (self.peak + 1e-12)).float()
        return scaled if counted is None else scaled.where(counted, 0)
