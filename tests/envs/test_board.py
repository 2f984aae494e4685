from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from asyncrl import Model, ObservationError
from asyncrl.envs.board import Board
from asyncrl.envs.spaces import Spaces

LAYOUT = Model().layout(Spaces(Box(-1, 1, (2,)), Discrete(2)))
ZERO = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    "reward",
    [
        2,
        np.float16(2),
        np.array(2.0),
        np.array([2.0]),
        [2],
        Decimal(2),
        Fraction(2),
        torch.tensor([2.0]),
    ],
)
@pytest.mark.parametrize("flag", [True, 1, np.True_, np.array([True])])
def test_one_number_is_one_number_however_it_is_wrapped(reward, flag):
    board = Board(LAYOUT, rows=1)
    assert board.step(0, ([0.5, 1], reward, False, flag, {}))
    steps = board.take(np.array([0]))
    assert [column.tolist() for column in steps] == [[2], [[0.5, 1]], [False], [True], [True]]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((ZERO, 1.0, False, {}), r"must return \(observation, reward, terminated, truncated"),
        (None, "must return"),
        ((ZERO, None, False, False, {}), "None as reward"),
        ((ZERO, np.ones(2), False, False, {}), "as reward"),
        ((ZERO, 1.0, np.ones(2, bool), False, {}), "as terminated"),
        ((ZERO, 1.0, False, {"key": 1}, False), "as truncated"),
        ((0.0, 1.0, False, False, {}), r"shape \(\)"),
    ],
)
def test_a_malformed_step_is_explained_and_not_recorded(result, message):
    board = Board(LAYOUT, rows=1)
    with pytest.raises(ObservationError, match=message):
        board.step(0, result)
    assert not board.outcome.any()
