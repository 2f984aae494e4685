"""What a learner does on a GPU, checked there, and on a CPU as far as that can be."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from asyncrl import DQN, IMPALA, PPO, SAC, LearnerError, Model, Schedule, Spaces
from asyncrl.algorithms.catalog import head_for
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.mirror import Mirror
from asyncrl.learning.replay import Replay
from asyncrl.learning.replayer import Replayer
from asyncrl.learning.trainee import Trainee
from asyncrl.models import encoders
from asyncrl.models.graphs import Graphs
from asyncrl.wire.segments import Segments
from tests.batches import pack
from tests.learning.ranks import random_segments
from tests.learning.test_replay import PLENTY, SPACES, World

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
NESTED = Dict(
    image=Box(0, 255, (36, 36, 1), np.uint8),
    items=Sequence(Box(0, 9, (2,))),
    choices=MultiDiscrete([3, 4], start=[1, 2]),
)
FALLING = Schedule({0: 1e-3, 500: 1e-4})
REPLAY = {"batch_size": 8, "warmup_steps": 0, "replay_ratio": 0.1, "buffer_size": 200}
CASES = {
    "PPO": (
        PPO(
            learning_rate=FALLING,
            clip_range=FALLING,
            entropy_coefficient=FALLING,
            minibatch_size=24,
        ),
        Dict(a=Discrete(3), b=Box(-1, 1, (2,))),
    ),
    "DQN": (DQN(learning_rate=FALLING, target_interval=5, prioritized=True, **REPLAY), Discrete(3)),
    "SAC": (SAC(learning_rate=FALLING, **REPLAY), Box(-1, 1, (2,))),
}
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero")


class Recording(TorchDispatchMode):
    """Lists the operations. It refuses those for which the host would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, keywords = operation.__name__.partition(".")[0], keywords or {}
        assert name not in WAITING
        assert not (
            name == "index"
            and any(x.dtype == bool for x in tree_leaves(arguments[1]) if x is not None)
        )
        for place, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = arguments[place] if place < len(arguments) else keywords[argument.name]
                self.overwritten += [(x, x.clone()) for x in tree_leaves(given)]
        result = operation(*arguments, **keywords)
        self.operations.append((operation, arguments, keywords, result))
        return result


class Rehearser:
    """Like a CUDA graph, it repeats the same operations on the same memory, and no Python."""

    replays = 0

    def warm_up(self, step):
        return step()

    def capture(self, step):
        with torch.random.fork_rng(), Recording() as recording:
            outputs = step()
        for tensor, before in reversed(recording.overwritten):
            tensor.data.copy_(before)

        @torch.no_grad()
        def replay():
            self.replays += 1
            for operation, arguments, keywords, results in recording.operations:
                if not operation.is_view:
                    plain, named = tree_map_only(
                        torch.Tensor, lambda x: x.data, (arguments, keywords)
                    )
                    for old, new in zip(
                        tree_leaves(results), tree_leaves(operation(*plain, **named)), strict=True
                    ):
                        if old is not None and old.data_ptr() != new.data_ptr():
                            old.data.copy_(new)

        return outputs, replay


def trainee_of(algorithm, action_space, device):
    spaces, model = Spaces(NESTED, action_space), Model(hidden=(8,), head=head_for(algorithm))
    config = LearnerConfig(spaces, algorithm, model, device, 0, 1, "", b"")
    return (Replayer if hasattr(algorithm, "replay_ratio") else Trainee)(config), config


def batches(config, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield Segments.join(random_segments(rng, config, 20)).split(48)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_learn_what_plain_ones_do(name, device, monkeypatch):
    monkeypatch.setattr(encoders, "convolves_in_bfloat16", lambda *_: device == "cuda")
    states = []
    for is_graphed in (False, True):
        trainee, config = trainee_of(*CASES[name], device)
        graphs = trainee._network.graphs
        graphs.capturer = (graphs.capturer or Rehearser()) if is_graphed else None
        for segments in batches(config, 4):
            trainee.update(segments, 48)
        priorities = getattr(trainee.replay, "priorities", None)
        states.append(trainee.tensors | trainee.metrics)
        states[-1]["priorities"] = priorities.of_places if priorities else 0
    assert len(graphs._graphs) == 1
    assert device == "cuda" or graphs.capturer.replays > 10
    for key, plain in states[0].items():
        tolerance = 1e-5 if device == "cpu" else 0.02  # a GPU's convolutions are 16-bit
        np.testing.assert_allclose(states[1][key], plain, 100 * tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("algorithm", [PPO(), IMPALA()])
def test_an_update_never_waits_for_the_device(algorithm):
    trainee, config = trainee_of(algorithm, CASES["PPO"][1], "cpu")
    batch = trainee._to_batch(next(batches(config, 1)), 48)
    with Recording() as recording:
        algorithm.update(trainee._network, batch)
    assert batch.sampled is not None
    assert len(recording.operations) > 100


@pytest.mark.parametrize("device", DEVICES)
def test_padded_inference_gives_each_row_its_own_result(device, make_checkpoint):
    network, checkpoint = make_checkpoint(NESTED, Discrete(3), Model(hidden=(8,), memory="lstm"))
    graphs, layout = Graphs(torch.device(device), True), checkpoint.policy.layout
    graphs.capturer = graphs.capturer or Rehearser()
    policy = network.policy.to(device).requires_grad_(False).eval()
    for rows in (5, 6, 7, 8, 1, 5, 8, 3):
        fields = layout.split(pack(layout, [NESTED.sample() for _ in range(rows)]))
        padded, plain = policy.evaluate_padded(fields, graphs), checkpoint.policy.forward(fields)
        for own, expected in zip(padded, plain, strict=True):
            np.testing.assert_allclose(own, expected, atol=1e-5 if device == "cpu" else 0.1)
    assert len(graphs._graphs) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", SPACES)
def test_the_frames_on_the_device_are_the_buffers_until_they_do_not_fit(kind, device):
    world = World(SPACES[kind], 0)
    replay = Replay(world.layout, 50, None, PLENTY, 0)
    replay.add(world.take(9))
    mirror = Mirror(replay, world.layout, torch.device(device), PLENTY)
    for turn in range(30):
        replay.add(world.take(9))
        mirror._most_bytes = PLENTY if turn < 25 else 0
        mirror.catch_up()
        assert bool(mirror._pools) == (turn < 25)
        for after in (False, True):
            places = np.arange(len(replay))
            np.testing.assert_equal(
                mirror.observations(places, after).cpu().numpy(), replay.observations(places, after)
            )


@pytest.mark.parametrize("device", DEVICES)
def test_running_out_of_memory_names_the_setting_to_lower(device, monkeypatch):
    trainee, config = trainee_of(*CASES["PPO"], device)
    monkeypatch.setattr(PPO, "update", lambda *_: torch.empty(1 << 55, device=device))
    with pytest.raises(LearnerError, match=f"out of memory on {device}; lower minibatch_size"):
        trainee.update(next(batches(config, 1)), 48)
