"""The network that chooses actions."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE
from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Model
from asyncrl.models.encoders import encoder_for
from asyncrl.models.graphs import Graphs
from asyncrl.models.inputs import Inputs, Tensors
from asyncrl.models.memory import Memory
from asyncrl.models.mlp import MLP
from asyncrl.models.samplers import FORBIDDEN, LOG_SQRT_2PI, LOG_STD_RANGE
from asyncrl.models.transfers import copy_into, download, upload

INITIAL_LOG_STD = -0.5
LARGE_NETWORK = 500_000  # parameters
_NOTHING = torch.tensor(0.0)


class PolicyNetwork(nn.Module):
    """Inputs, an encoder, perhaps memory, and an MLP. Its weights travel to the actors."""

    epsilon: Tensor  # with a head of values
    epsilon_spread: Tensor

    def __init__(self, spaces: Spaces, model: Model) -> None:
        super().__init__()
        self.layout = model.layout(spaces)
        tree, actions = self.layout.observation, self.layout.actions
        self.inputs = Inputs(tree, model)
        self.is_squashed = model.head == "squashed"  # then critics join actions to the features
        self.encoder = encoder_for(tree, model, indices=not (model.memory or self.is_squashed))
        self.size = self.encoder.size  # of the features
        self.memory = None
        if model.memory:
            self.memory = Memory(model.memory, self.size, model.memory_size)
            self.size += model.memory_size
        self.has_body = bool(model.memory or list(self.encoder.parameters()))
        usual = () if self.encoder.is_large and not self.is_squashed else model.usual_hidden
        self.hidden = usual if model.hidden is None else model.hidden  # between features and heads
        self.gives_indices = self.encoder.gives_indices
        self.trunk = None
        if model.critic == "shared" and self.hidden and not self.has_body:  # nothing else to share
            self.trunk = MLP(
                [self.size, *self.hidden], model.nonlinearity, None, self.gives_indices
            )
            self.size, self.hidden, self.gives_indices = self.hidden[-1], (), False
        outputs = actions.parameters if self.is_squashed else actions.logits + actions.reals
        self.actor = MLP(
            [self.size, *self.hidden, outputs], model.nonlinearity, 0.01, self.gives_indices
        )
        if actions.reals and not self.is_squashed:
            self.log_std = nn.Parameter(torch.full((actions.reals,), INITIAL_LOG_STD))
        if model.head == "values":
            self.register_buffer("epsilon", torch.ones(()))
            self.register_buffer("epsilon_spread", torch.zeros(()))
        # Whether its kernels depend on nothing but the number of rows.
        self.is_static = not (model.is_custom or model.memory)
        self.is_large = sum(map(torch.numel, self.parameters())) > LARGE_NETWORK

    @classmethod
    def restored(cls, spaces: Spaces, model: Model, weights: Mapping[str, Array]) -> Self:
        with torch.device("meta"):  # so that no random number of the application's is drawn
            network = cls(spaces, model)
        network.load_state_dict({k: torch.tensor(v) for k, v in weights.items()}, assign=True)
        return network.requires_grad_(False).eval()

    def load(self, weights: Mapping[str, Array]) -> None:
        for name, tensor in self.state_dict().items():
            copy_into(tensor, weights[name])

    def evaluate(self, fields: Fields) -> tuple[Array, Array | None]:
        """`forward`, on arrays."""
        with torch.no_grad():
            parameters, state = self.forward({k: torch.from_numpy(v) for k, v in fields.items()})
        return parameters.numpy(), None if state is None else state.numpy()

    def evaluate_padded(self, fields: Fields, graphs: Graphs) -> tuple[Array, Array | None]:
        """`evaluate`, on a GPU. Rows are padded to a power of two, so that few graphs serve."""
        rows = len(next(iter(fields.values())))
        padded = np.arange(1 << (rows - 1).bit_length()) % rows
        tensors = {name: upload(array[padded], graphs.device) for name, array in fields.items()}
        with torch.no_grad():
            parameters, state = graphs.run(self.forward, tensors)
        arrays = download({"parameters": parameters} | ({} if state is None else {STATE: state}))
        return arrays["parameters"][:rows], None if state is None else arrays[STATE][:rows]

    def forward(self, fields: Tensors) -> tuple[Tensor, Tensor | None]:
        """One step of each row: its distribution's parameters, and its next recurrent state."""
        features, state = self.features(self.inputs.forward(fields), fields, None)
        if self.is_squashed:
            return torch.cat(self.gaussian(features)).t().contiguous(), state
        parameters = self.actor.forward(features).t()
        if self.layout.actions.reals:
            parameters = torch.cat([parameters, self.log_std.expand(parameters.shape[0], -1)], 1)
        return parameters.contiguous(), state

    def features(
        self, inputs: Tensors, fields: Tensors, first: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """What the heads take. Without `first` each row stands alone, and has a next state too."""
        x, state = self.encoder.forward(inputs), None
        if self.memory is not None and first is not None:
            x = torch.cat([x, self.memory.forward(x, fields[STATE], first)], 1)
        elif self.memory is not None:
            state = self.memory.step(x, fields[STATE])
            x = torch.cat([x, state[:, : self.memory.size]], 1)
        return x if self.trunk is None else self.trunk.forward(x).t(), state

    def gaussian(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """A squashed head's means and log standard deviations, each [reals, rows]."""
        mean, log_std = self.actor.forward(features).chunk(2)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def score(
        self, features: Tensor, fields: Tensors, samples: Tensor, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """Each sample's log-probability, and the mean entropy if it is wanted, else 0."""
        actions, rows = self.layout.actions, len(samples)
        output = self.actor.forward(features)  # [outputs, rows]
        if samples.ndim == 1 and MASK not in fields:  # one choice: the usual case, in fewer steps
            each = output.log_softmax(0)
            spread = -(each.exp() * each).sum() / rows if entropy else _NOTHING
            return each.gather(0, samples[None]).squeeze(0), spread
        samples = samples.reshape(rows, -1).t()
        log_probs, spread = [], _NOTHING
        for width, size, span, columns in actions.choices:
            logits = output if span == slice(0, len(output)) else output[span]
            if MASK in fields:
                allowed = fields[MASK][:, span].t()
                logits = logits.where(allowed, FORBIDDEN).view(width, size, rows)
                each = logits - logits.logsumexp(1, keepdim=True)  # see FORBIDDEN
            else:
                each = logits.view(width, size, rows).log_softmax(1)
            log_probs.append(each.gather(1, samples[columns, None].long()).sum((0, 1)))
            if entropy:
                spread = spread - (each.exp() * each).sum() / rows
        if actions.reals:
            mean = output[actions.logits :] if actions.logits else output
            noise = (samples[actions.indices :] - mean) * (-self.log_std).exp()[:, None]
            log_volume = (self.log_std + LOG_SQRT_2PI).sum()
            log_probs.append(-0.5 * noise.square().sum(0) - log_volume)
            if entropy:
                spread = spread + log_volume + 0.5 * actions.reals
        return sum(log_probs[1:], log_probs[0]), spread
