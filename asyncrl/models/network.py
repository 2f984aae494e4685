"""The trainable networks. Only the learner imports this."""

import math

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from asyncrl.envs.spaces import Space, Spaces
from asyncrl.models.config import CLIP, Model
from asyncrl.models.mlp import MLP
from asyncrl.models.optimizer import Adam
from asyncrl.models.samplers import LOG_SQRT_2PI

INITIAL_LOG_STD = -0.5


def _width(space: Space) -> int:
    return space.low.size if isinstance(space, Box) else int(space.n)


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

    def update(self, rows: Tensor) -> None:
        deviations = rows.double() - self.mean
        share = len(rows) / self.count.mul_(self._decay).add_(len(rows))
        shift = deviations.mean(0)
        spread = deviations.sub_(shift).square_().mean(0)
        self.mean += share * shift
        self.variance += share * (spread - self.variance + (1 - share) * shift**2)
        torch.rsqrt(self.variance + 1e-12, out=self.scale)

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) * self.scale).float()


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

    def forward(self, values: Tensor) -> Tensor:
        torch.maximum(self.peak * self._decay, values.std(), out=self.peak)
        return ((values - values.mean()) / (self.peak + 1e-12)).float()


class PolicyNetwork(nn.Module):
    """The part that travels to the actors, where `policy.Policy` evaluates it."""

    def __init__(self, spaces: Spaces, model: Model) -> None:
        super().__init__()
        self._space = spaces.observation_space
        inputs, outputs = _width(self._space), _width(spaces.action_space)
        self.normalizer = Moments(inputs) if isinstance(self._space, Box) else None
        self.actor = MLP([inputs, *model.hidden, outputs], model.activation, output_gain=0.01)
        self.log_std = None
        if isinstance(spaces.action_space, Box):
            self.log_std = nn.Parameter(torch.full((outputs,), INITIAL_LOG_STD))

    def observe(self, observations: Tensor) -> None:
        """Add raw observations to the normaliser."""
        if self.normalizer is not None:
            self.normalizer.update(observations.reshape(len(observations), -1))

    def features(self, observations: Tensor) -> Tensor:
        if isinstance(self._space, Box):
            assert self.normalizer is not None
            rows = observations.reshape(len(observations), -1).double()
            return self.normalizer.forward(rows).clamp_(-CLIP, CLIP)
        return observations.long() - int(self._space.start)

    def score(self, features: Tensor, actions: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each sampled action's log-probability, and the mean entropy if it is wanted, else 0."""
        output = self.actor.forward(features)  # [outputs, rows]
        zero = output.new_zeros(())
        if self.log_std is None:
            log_probs = output.log_softmax(0)
            chosen = log_probs.gather(0, actions[None])[0]
            return chosen, -(log_probs.exp() * log_probs).sum(0).mean() if entropy else zero
        noise = (actions - output.t()) * (-self.log_std).exp()
        log_volume = (self.log_std + LOG_SQRT_2PI).sum()
        chosen = -0.5 * noise.square().sum(1) - log_volume
        return chosen, log_volume + 0.5 * len(self.log_std) if entropy else zero


class Critic(nn.Module):
    """A value function that learns normalised targets, so that the scale of rewards is moot.

    When the targets' moments move, the last layer moves so that the values don't (PopArt:
    van Hasselt et al. 2016, "Learning values across many orders of magnitude").
    """

    def __init__(self, space: Space, model: Model) -> None:
        super().__init__()
        self.mlp = MLP([_width(space), *model.hidden, 1], model.activation, output_gain=0.0)
        self.moments = Moments(1, memory=100)

    def forward(self, features: Tensor) -> Tensor:
        """Normalised values."""
        return self.mlp.forward(features).squeeze(0)

    def values(self, features: Tensor) -> Tensor:
        """Values in the reward's units."""
        return self.forward(features) / self.moments.scale + self.moments.mean

    def adapt(self, targets: Tensor) -> Tensor:
        """Follow the targets' moments, and return them normalised."""
        moments, weight, bias = self.moments, self.mlp.weights[-1], self.mlp.biases[-1]
        old_mean, old_scale = moments.mean.clone(), moments.scale.clone()
        moments.update(targets[:, None])
        weight.data *= moments.scale / old_scale
        bias.data.copy_(moments.forward(bias.data / old_scale + old_mean))
        return moments.forward(targets)


class ActorCritic(nn.Module):
    """All that an actor-critic algorithm learns. Its `state_dict` includes the optimiser."""

    def __init__(self, spaces: Spaces, model: Model, device: torch.device) -> None:
        super().__init__()
        self.policy = PolicyNetwork(spaces, model).to(device)
        self.critic = Critic(spaces.observation_space, model).to(device)
        self.advantage_scaler = PeakScaler().to(device)
        self.optimizer = Adam(self.policy, self.critic)
