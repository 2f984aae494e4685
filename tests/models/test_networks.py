import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Sequence

import asyncrl
from asyncrl import CheckpointError, Model
from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import image_axes
from asyncrl.models.memory import Memory
from asyncrl.models.network import PolicyNetwork
from tests.batches import batch_of, pack


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize("seed", range(6))
def test_runs_of_any_lengths_match_stepping_one_row_at_a_time(kind, seed):
    torch.manual_seed(seed)
    lengths = random.Random(seed).choices([1, 1, 1, 2, 5, 40], k=1 + 4 * seed)
    first = torch.cat([torch.arange(length) == 0 for length in lengths])
    memory, x = Memory(kind, 3, 5), torch.randn(len(first), 3, requires_grad=True)
    stored = torch.randn(len(first), 10 if kind == "lstm" else 5)
    state, outputs = None, []
    for row in range(len(first)):
        state = memory.step(x[row, None], stored[row, None] if first[row] else state)
        outputs.append(state[0, :5])
    expected, found = torch.stack(outputs), memory(x, stored, first)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(y.square().sum(), x) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.parametrize("steps", [2, 129, 257, 1000])
def test_minibatches_cover_the_batch_once_and_none_is_a_sliver(make_checkpoint, memory, steps):
    network, _ = make_checkpoint(Discrete(2), Discrete(2), Model(memory=memory))
    batch = batch_of(reward=np.zeros(steps), first=np.arange(steps) % 7 == 0)
    parts = list(network.minibatches(batch, 128))
    assert sorted(torch.cat(parts).tolist()) == list(range(steps))
    assert min(map(len, parts)) >= min(steps, 100)
    if memory:
        order = torch.cat(parts)
        assert ((order.diff() == 1) | batch.first[order[1:]]).all()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4, 84, 84), (1, 2)),
        ((210, 160, 3), (0, 1)),
        ((3, 120, 160), (1, 2)),
        ((8, 8, 12), (0, 1)),
        ((17, 9, 9), (1, 2)),
        ((4, 96, 96, 3), (1, 2)),
        ((20, 30), (0, 1)),
        ((480, 640, 3), (0, 1)),
        ((5, 300, 1), (0, 1)),
    ],
)
def test_an_image_of_any_size_and_order_gets_a_modest_network(shape, axes):
    space = Box(0, 255, shape, np.uint8)
    network = PolicyNetwork(Spaces(space, Discrete(3)), Model())
    assert image_axes(shape) == axes
    assert any(isinstance(module, torch.nn.Conv2d) for module in network.modules())
    assert sum(map(torch.numel, network.parameters())) < 5_000_000
    assert network.evaluate({"observation": space.sample()[None]})[0].shape == (1, 3)


def test_a_learners_nature_cnn_is_near_an_actors_whatever_it_computes_in():
    torch.manual_seed(0)
    network = PolicyNetwork(Spaces(Box(0, 1, (4, 84, 84)), Discrete(3)), Model())
    inputs = {"observation": torch.randn(8, 4, 84, 84)}
    learners, actors = (network.train(mode).encoder(inputs) for mode in (True, False))
    assert learners.dtype == torch.float32
    assert (learners - actors).norm() < 0.02 * actors.norm()


@pytest.mark.parametrize("stack", [False, True])
def test_a_sequences_padding_has_no_effect_and_its_order_has(make_checkpoint, stack):
    space = Sequence(Box(-1, 1, (2,)), stack=stack)
    _, checkpoint = make_checkpoint(space, Box(-np.inf, np.inf, (2,)))
    short, items = checkpoint.policy, np.float32([[0.5, 1], [-1, 0], [0, 0.3]])
    roomy = type(short)(short.spaces, Model(hidden=(16, 8), max_items=99), short.weights)
    for count in range(4):
        np.testing.assert_allclose(short.act(items[:count])[0], roomy.act(items[:count])[0], 1e-4)
    assert not np.allclose(short.act(items)[0], short.act(items[::-1])[0])


def test_thousands_of_masked_actions_leave_the_rest_exact(make_checkpoint):
    network, checkpoint = make_checkpoint(Discrete(2), MultiDiscrete([5000, 4]), masked=True)
    mask = np.isin(np.arange(5004), [17, 4000])  # and nothing in the second choice
    actions, _ = checkpoint.policy.act([0] * 300, False, action_mask=np.tile(mask, (300, 1)))
    assert set(map(tuple, actions.tolist())) == {(17, 0), (4000, 0)}
    rows = pack(network.policy.layout, [0, 0], [mask, mask])
    scores = network.score(batch_of(observation=rows, action=np.array([[17, 0], [4000, 0]])))
    assert scores.log_prob.exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert 0 < scores.entropy.item() <= np.log(2)
    loss = scores.log_prob.sum() + scores.entropy
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, network.policy.parameters()))


def test_a_module_of_your_own_is_supplied_again_at_loading(make_checkpoint, tmp_path):
    module = torch.nn.Linear(3, 4)
    _, checkpoint = make_checkpoint(Box(-1, 1, (3,)), Box(-9, 9, (1,)), Model(encoder=module))
    checkpoint.write(tmp_path)
    with pytest.raises(CheckpointError, match=r"your own module.*model="):
        asyncrl.load(tmp_path)
    with pytest.raises(CheckpointError, match="doesn't fit the module"):
        asyncrl.load(tmp_path, model=torch.nn.Linear(3, 5))
    fresh = torch.nn.Linear(3, 4)
    before, random_state = fresh.weight.clone(), torch.get_rng_state()
    loaded = asyncrl.load(tmp_path, model=fresh)
    assert loaded.act([0.1, 0, 1])[0] == checkpoint.policy.act([0.1, 0, 1])[0]
    assert torch.equal(fresh.weight, before)
    assert fresh.training
    assert torch.equal(torch.get_rng_state(), random_state)
