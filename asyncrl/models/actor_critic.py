"""A policy, a critic and their optimiser, for any spaces and model."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asyncrl.envs.spaces import Spaces
from asyncrl.models.batch import Batch
from asyncrl.models.config import Model
from asyncrl.models.critic import Critic
from asyncrl.models.graphs import Graphs
from asyncrl.models.inputs import Tensors, split
from asyncrl.models.joint import count_parts
from asyncrl.models.moments import PeakScaler
from asyncrl.models.network import PolicyNetwork
from asyncrl.models.optimizer import Adam


class Scores(NamedTuple):
    log_prob: Tensor  # [n], of the recorded actions
    entropy: Tensor  # the mean
    value: Tensor  # [n], normalised


class ActorCritic(nn.Module):
    """All that an actor-critic algorithm learns. Its `state_dict` includes the optimiser."""

    def __init__(self, spaces: Spaces, model: Model, device: torch.device) -> None:
        super().__init__()
        self.policy = PolicyNetwork(spaces, model).to(device)
        self.critic = Critic(self.policy, model).to(device)
        self.advantage_scaler = PeakScaler().to(device)
        self.optimizer = Adam(self.policy.parameters(), self.critic.parameters())
        self.usual_rate = 2.5e-4 if self.policy.is_large else 1e-3
        self.graphs = Graphs(device, self.policy.is_static)
        self._layout = self.policy.layout
        self._prepared: tuple[Batch | None, Tensors] = None, {}  # the inputs of the last observed
        # Rows per pass where no gradient is kept: what a CPU's cache or a GPU's memory holds well.
        self._chunk = max(min(1024, (1 << 21) // self._layout.bytes), 16)
        self._chunk *= 1 if device.type == "cpu" else 32

    def observe(self, batch: Batch) -> None:
        """Update the observation normalisers. Call this once per batch."""
        fields = split(self._layout, batch.observation)
        self.policy.inputs.observe(fields)
        self.critic.observe(fields)
        if self.policy.inputs.is_cheap_to_keep:
            self._prepared = batch, self.policy.inputs.forward(fields)

    def score(
        self, batch: Batch, rows: Tensor | slice = slice(None), entropy: bool = True
    ) -> Scores:
        """Score these rows, or all. Memory runs on through rows that are consecutive."""

        def select(column: Tensor) -> Tensor:
            return column[rows] if isinstance(rows, slice) else column.index_select(0, rows)

        is_prepared = self._prepared[0] is batch
        fields, first = {}, None
        if self._layout.packed or not is_prepared:
            fields = split(self._layout, select(batch.observation))
        if is_prepared:
            inputs = {name: select(x) for name, x in self._prepared[1].items()}
        else:
            inputs = self.policy.inputs.forward(fields)
        if self.policy.memory is not None:
            places = select(torch.arange(len(batch), device=batch.first.device))
            first = select(batch.first) | (places != places.roll(1) + 1)
            first[0] = True
        features, _ = self.policy.features(inputs, fields, first)
        log_prob, spread = self.policy.score(features, fields, select(batch.action), entropy)
        return Scores(log_prob, spread, self.critic.forward(features, inputs, fields))

    @torch.no_grad()
    def assess(self, batch: Batch) -> Scores:
        """`score` for the whole batch, without gradients and in bounded memory."""
        starts = range(0, len(batch), self._chunk)
        parts = [self.score(batch, slice(start, start + self._chunk)) for start in starts]
        log_probs, _, values = zip(*parts, strict=True)
        entropy = torch.stack([part.entropy * len(part.value) for part in parts]).sum()
        return Scores(torch.cat(log_probs), entropy / len(batch), torch.cat(values))

    @torch.no_grad()
    def last_values(self, batch: Batch) -> Tensor:
        """The value of what follows each segment, in the reward's units."""
        values = []
        for rows in torch.split(batch.next_observation, self._chunk):
            fields = split(self._layout, rows)
            inputs = self.policy.inputs.forward(fields)
            features, _ = self.policy.features(inputs, fields, None)
            values.append(self.critic.forward(features, inputs, fields))
        return self.critic.denormalize(torch.cat(values))

    def minibatches(self, batch: Batch, size: int) -> Iterator[Tensor]:
        """The rows, shuffled, in equal parts of about `size`. With memory, runs stay together."""
        order = torch.randperm(len(batch), device=batch.reward.device)
        if self.policy.memory is not None:
            order = order[batch.first.cumsum(0) - 1].argsort(stable=True)
        return iter(order.tensor_split(count_parts(len(batch), size)))

    def step(
        self,
        loss: Tensor,
        learning_rate: float | None = None,
        critic_learning_rate: float | None = None,
        max_grad_norm: float = 0.5,
    ) -> None:
        """One step of Adam. A rate left as None gets the usual one for a network of this size."""
        if learning_rate is None:
            learning_rate = self.usual_rate
        if critic_learning_rate is None:  # a critic that lags makes a good policy collapse
            critic_learning_rate = learning_rate * (1 if self.policy.is_large else 4)
        self.optimizer.step(loss, (learning_rate, critic_learning_rate), max_grad_norm)
