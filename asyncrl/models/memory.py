"""A GRU or an LSTM over runs of consecutive steps."""

from typing import Any

import torch
from torch import Tensor, nn

MOST_PADDED = 2  # rows run through the network per real row


class Memory(nn.Module):
    """The state of an LSTM is its two vectors side by side."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self._is_lstm = kind == "lstm"
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)
        if not next(self.rnn.parameters()).is_meta:
            self._initialise()

    @torch.no_grad()
    def _initialise(self) -> None:
        """With torch's defaults, an input fades within a few steps, before its use is learned."""
        weights: Any = self.rnn.all_weights[0]
        of_inputs, of_state, bias, second_bias = weights
        of_inputs.normal_(std=self.rnn.input_size**-0.5)
        for gate in torch.split(of_state, self.size):
            nn.init.orthogonal_(gate)
        bias.zero_()
        second_bias.zero_()
        bias[self.size : 2 * self.size] = 1  # in both kinds, the gate that keeps the state

    def step(self, x: Tensor, state: Tensor) -> Tensor:
        """The next state of each row. Its first `size` columns are the output."""
        weights: Any = self.rnn.all_weights[0]
        if self._is_lstm:
            return torch.cat(torch.lstm_cell(x, state.chunk(2, 1), *weights), 1)
        return torch.gru_cell(x, state, *weights)

    def forward(self, x: Tensor, state: Tensor, first: Tensor) -> Tensor:
        """The output at each row. A run of rows starts from `state` wherever `first` is true."""
        starts = first.nonzero()[:, 0]
        lengths = torch.diff(starts, append=starts.new_tensor([len(x)]))
        lengths, by_length = lengths.sort(descending=True, stable=True)
        starts = starts[by_length]
        outputs, orders = [], []
        # Padded, because the backward pass of a packed sequence is quadratic on a CPU.
        while len(starts):
            longest, runs = int(lengths[0]), torch.arange(1, len(starts) + 1, device=x.device)
            alike = int((runs * longest <= MOST_PADDED * lengths.cumsum(0)).sum())
            times = torch.arange(longest, device=x.device)[:, None]
            rows = (starts[:alike] + times).clamp_(max=len(x) - 1).ravel()
            real = (times < lengths[:alike]).ravel().nonzero()[:, 0]
            padded = x.index_select(0, rows).view(longest, alike, -1)
            outputs.append(self._unroll(padded, state[starts[:alike]]).index_select(0, real))
            orders.append(rows[real])
            starts, lengths = starts[alike:], lengths[alike:]
        return torch.cat(outputs).index_select(0, torch.cat(orders).argsort())

    def _unroll(self, x: Tensor, state: Tensor) -> Tensor:
        """From [time, runs, inputs] to [time x runs, size]."""
        initial = tuple(part.contiguous() for part in torch.split(state[None], self.size, 2))
        output: Tensor = self.rnn(x, initial if self._is_lstm else initial[0])[0]
        return output.flatten(0, 1)
