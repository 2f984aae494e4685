import pytest
import torch

from asyncrl.models.mlp import MLP


@pytest.mark.parametrize("sizes", [(5, 2), (5, 7, 1), (5, 16, 8, 4, 3)])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_outputs_and_gradients_match_autograds(sizes, activation, one_hot):
    rows = 20
    torch.manual_seed(0)
    mlp = MLP(sizes, activation, output_gain=1)
    for layer in mlp.layers:
        layer.data[:, -1].normal_()
    given = torch.randint(5, (rows,)) if one_hot else torch.randn(rows, 5, requires_grad=True)

    x = torch.eye(5)[given] if one_hot else given
    for layer in mlp.layers:
        expected = x @ layer[:, :-1].T + layer[:, -1]
        x = getattr(torch, activation)(expected)

    inputs = [*mlp.parameters(), *([] if one_hot else [given])]
    output, direction = mlp(given).T, torch.randn_like(expected) / rows
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        torch.autograd.grad(output, inputs, direction),
        torch.autograd.grad(expected, inputs, direction),
    )
    torch.testing.assert_close(mlp.requires_grad_(False)(given).T, expected)
