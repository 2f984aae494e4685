import asyncio
import gc
import os
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import uvloop

from asyncrl import Model
from asyncrl.envs.spaces import Spaces
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.checkpoint import Checkpoint
from tests import warm
from tests.batches import batch_of, pack

torch.set_num_threads(1)


def pytest_collection_finish():
    """Keep all that the tests import out of full garbage collections, which stall their loops."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    warm.start_server()


@pytest.fixture(autouse=True)
def warm_children(request, monkeypatch):
    if not request.node.get_closest_marker("cold"):
        monkeypatch.setattr("asyncrl.cluster.spawn._spawn", warm.spawn)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run_loop(request):
    return request.param


@pytest.fixture
def leftovers(monkeypatch):
    """A function that lists the tasks, processes, sockets and temporary files made since."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)

        def census():
            me = psutil.Process()
            return {
                *asyncio.all_tasks(),
                *me.children(recursive=True),
                *(("socket", connection.fd) for connection in me.net_connections("all")),
                *(("file", file.path) for file in me.open_files()),
                *(Path(folder, name) for name in os.listdir(folder)),
            }

        def start():
            before = census()
            return lambda: census() - before

        yield start


@pytest.fixture
def make_checkpoint():
    """A function from spaces to a network with random weights, and its checkpoint."""

    def make(observation_space, action_space, model=None, seed=0, masked=False):
        torch.manual_seed(seed)
        spaces = Spaces(observation_space, action_space, masked)
        model = model or Model(hidden=(16, 8))
        network = ActorCritic(spaces, model, torch.device("cpu"))
        for parameter in network.parameters():
            parameter.data.normal_(std=min(0.5, 2 * parameter[0].numel() ** -0.5))
        observation_space.seed(seed)
        rows = pack(network.policy.layout, [observation_space.sample() for _ in range(32)])
        network.observe(batch_of(observation=rows))
        tensors = {name: tensor.numpy().copy() for name, tensor in network.state_dict().items()}
        return network, Checkpoint(spaces, model, tensors, seed, {})

    return make
