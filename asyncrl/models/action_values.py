"""Networks that learn the values of actions, each with a slower copy of itself for its targets."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import pairwise
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Model
from asyncrl.models.graphs import Graphs
from asyncrl.models.inputs import Tensors
from asyncrl.models.mlp import MLP
from asyncrl.models.network import PolicyNetwork
from asyncrl.models.optimizer import Adam
from asyncrl.models.samplers import LOG_SQRT_2PI

T = TypeVar("T")


class _WithTarget(nn.Module):
    """Its `state_dict` includes the target and the optimiser. Only `policy` goes to the actors."""

    policy: PolicyNetwork

    def features(self, inputs: Tensors) -> Tensor:
        return self.policy.features(inputs, {}, None)[0]

    @torch.no_grad()
    def update_target(self, share: float) -> None:
        """Move the target this share of the way to the network."""
        torch._foreach_lerp_(self._followers, self._leaders, share)

    def _copy(self, *unused: str) -> Self:
        """A target that follows the weights as they are now, less these submodules."""
        target = deepcopy(self).requires_grad_(False)
        for name in unused:
            target.set_submodule(name, nn.Identity())
        self._followers: list[Tensor] = list(target.parameters())
        self._leaders: list[Tensor] = [self.get_parameter(n) for n, _ in target.named_parameters()]
        return target


class QNetwork(_WithTarget):
    """When dueling, the policy gives only the advantages, which are all that acting needs."""

    def __init__(self, spaces: Spaces, model: Model, device: torch.device, dueling: bool) -> None:
        super().__init__()
        policy = self.policy = PolicyNetwork(spaces, model)
        self.state_value = None
        if dueling:
            sizes = [policy.size, *policy.hidden, 1]
            self.state_value = MLP(sizes, model.nonlinearity, 0.01, policy.gives_indices)
        self.target = self.to(device)._copy("policy.inputs")
        self.optimizer = Adam(self.parameters())
        self.graphs = Graphs(device, policy.is_static)

    def preferences(self, inputs: Tensors) -> Tensor:
        """`values`, less a constant for each row."""
        return self.policy.actor.forward(self.features(inputs))

    def values(self, inputs: Tensors) -> Tensor:
        """[actions, rows]."""
        features = self.features(inputs)
        values = self.policy.actor.forward(features)
        if self.state_value is None:
            return values
        return values + (self.state_value.forward(features) - values.mean(0))


class Twins(nn.Module):
    """Two MLPs that run as one batched product, which gives each of two threads a whole one."""

    def __init__(self, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self._activate = torch.tanh_ if activation == "tanh" else torch.relu_
        self._back = torch.ops.aten.tanh_backward if activation == "tanh" else _relu_backward
        self._layers: list[tuple[Tensor, Tensor]] = []
        for inputs, outputs in pairwise(sizes):
            weight = torch.empty(2, outputs, inputs).uniform_(-1, 1) / math.sqrt(inputs)
            bias = torch.empty(2, outputs, 1).uniform_(-1, 1) / math.sqrt(inputs)
            self._layers.append((nn.Parameter(weight), nn.Parameter(bias)))
        self.weights, self.biases = map(nn.ParameterList, zip(*self._layers, strict=True))

    def forward(self, x: Tensor) -> Tensor:
        """From [rows, inputs] to [2, rows]."""
        x = x.t().expand(2, -1, -1)
        for depth, (weight, bias) in enumerate(self._layers):
            x = torch.baddbmm(bias, weight, self._activate(x) if depth else x)
        return x.view(2, -1)

    @torch.no_grad()
    def lower(self, x: Tensor, may_wait: bool) -> tuple[Tensor, Tensor]:
        """Each row's lower value, and that value's slope in `x`.

        Autograd would take every row back through both twins, and through one of them for nothing.
        But choosing the rows waits for the device, so unless it `may_wait`, this does that too.
        """
        *body, (last_weight, last_bias) = self._layers
        hidden, slopes = [x.expand(2, -1, -1)], torch.empty_like(x)  # each [2, rows, units]
        for weight, bias in body:
            hidden.append(self._activate(torch.baddbmm(bias.mT, hidden[-1], weight.mT)))
        values, lower = torch.baddbmm(last_bias, last_weight, hidden[-1].mT).view(2, -1).min(0)
        if not may_wait:
            both = last_weight.expand(2, len(x), -1)
            for (weight, _), units in zip(body[::-1], hidden[:0:-1], strict=True):
                both = self._back(both, units) @ weight
            return values, both[0].where(lower[:, None] == 0, both[1])
        for twin in range(2):
            (rows,) = torch.where(lower == twin)
            slope = last_weight[twin]
            for (weight, _), units in zip(body[::-1], hidden[:0:-1], strict=True):
                slope = self._back(slope, units[twin].index_select(0, rows)) @ weight[twin]
            slopes.index_copy_(0, rows, slope)
        return values, slopes


class SoftActorCritic(_WithTarget):
    """A squashed Gaussian policy, and twin critics that share its encoder and train it."""

    ACTOR, CRITICS, TEMPERATURE = range(3)  # the optimiser's groups

    def __init__(
        self, spaces: Spaces, model: Model, device: torch.device, temperature: float
    ) -> None:
        super().__init__()
        policy = self.policy = PolicyNetwork(spaces, model)
        # Without a hidden layer, a value would be linear in the action.
        hidden = policy.hidden or model.usual_hidden
        sizes = [policy.size + policy.layout.actions.reals, *hidden, 1]
        self.critics = Twins(sizes, model.nonlinearity)
        self.target = self.to(device)._copy("policy.inputs", "policy.actor")
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature), device=device))
        others = ("policy.actor.", "log_temperature")
        critics = (p for name, p in self.named_parameters() if not name.startswith(others))
        self.optimizer = Adam(policy.actor.parameters(), critics, [self.log_temperature])
        self.graphs = Graphs(device, policy.is_static)
        self._helper: ThreadPoolExecutor | None = None

    def use_threads(self, threads: int) -> int:
        """How many each operation should have, of these.

        Half, if two tasks can run at once: an MLP's products are too small to be shared well.
        """
        if threads < 2 or self.policy.has_body or not self.log_temperature.is_cpu:
            return threads
        self._helper = ThreadPoolExecutor(1)
        return threads // 2

    def start(self, task: Callable[[], T]) -> Callable[[], T]:
        """Run tasks in order, in a second thread if there is one. Call the result to wait."""
        if self._helper is not None:
            return self._helper.submit(task).result
        result = task()
        return lambda: result

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Actions from -1 to 1, [rows, reals], and their log-probabilities, with gradients."""
        mean, log_std = self.policy.gaussian(features)  # each [reals, rows]
        noise = torch.randn_like(mean)
        unbounded = mean.addcmul(log_std.exp(), noise)
        # The slope of tanh(u) is 4 / (e^u + e^-u)^2.
        terms = torch.logaddexp(unbounded, -unbounded).sub(log_std, alpha=0.5)
        constant = len(mean) * (LOG_SQRT_2PI + math.log(4))
        log_prob = 2 * terms.addcmul(noise, noise, value=-0.25).sum(0) - constant
        return unbounded.tanh().t(), log_prob

    def values(self, features: Tensor, actions: Tensor) -> Tensor:
        """Each twin's, as [2, rows]."""
        return self.critics.forward(torch.cat([features, actions], 1))

    def lower_values(self, features: Tensor, actions: Tensor) -> Tensor:
        """The lower twin's, as [rows], with gradients for the actions alone."""
        fixed = actions.detach()
        values, slopes = self.critics.lower(
            torch.cat([features, fixed], 1), fixed.is_cpu and not self.graphs.capturer
        )
        return values + (slopes[:, features.shape[1] :] * (actions - fixed)).sum(1)


def _relu_backward(slope: Tensor, units: Tensor) -> Tensor:
    passed: Tensor = torch.ops.aten.threshold_backward(slope, units, 0)
    return passed
