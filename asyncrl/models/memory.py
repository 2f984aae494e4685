"""A GRU or an LSTM over runs of consecutive steps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class Memory(nn.Module):
    """The state of an LSTM is its two vectors side by side."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.size = size
        self._is_lstm = kind == "lstm"
        self.rnn = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, size)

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
        times = torch.arange(int(lengths[0]), device=x.device)[:, None]
        alive = times < lengths  # [time, run]
        order = (starts + times)[alive]  # the rows, a time step after another, with no padding
        initial = tuple(
            part.contiguous() for part in torch.split(state[starts][None], self.size, 2)
        )
        packed = PackedSequence(x.index_select(0, order), alive.sum(1).cpu())
        output, _ = self.rnn(packed, initial if self._is_lstm else initial[0])
        in_order: Tensor = output.data.index_select(0, order.argsort())
        return in_order
