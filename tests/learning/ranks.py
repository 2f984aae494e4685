"""One of three ranks, which each check their joint updates against a lone learner's."""

import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from asyncrl import IMPALA, PPO, LearnerError, Model, SettingsError, Spaces
from asyncrl.learning.config import LearnerConfig, Seat
from asyncrl.learning.dealing import deal
from asyncrl.learning.group import Group
from asyncrl.learning.joint_trainee import JointTrainee
from asyncrl.learning.trainee import Trainee
from asyncrl.models import encoders
from asyncrl.wire.segments import Segments
from tests.batches import pack

PLAIN = Spaces(Box(1000, 1001, (3,)), Box(-1, 1, (2,)))
NESTED = Spaces(
    Dict(image=Box(0, 255, (36, 36, 1), np.uint8), items=Sequence(Box(0, 9, (2,)))), Discrete(3)
)
WHOLE = PPO(epochs=3, minibatch_size=10_000, entropy_coefficient=0.01)


def config(algorithm, spaces=PLAIN, model=Model(hidden=(8,))):
    return LearnerConfig(spaces, algorithm, model, DEVICE, 0, 1, "", b"")


def random_segments(rng, config, count):
    layout, parts = config.model.layout(config.spaces), []
    config.spaces.observation_space.seed(int(rng.integers(1000)))
    for stream, steps in enumerate(rng.integers(1, 12, count)):
        rows = pack(layout, [config.spaces.observation_space.sample() for _ in range(steps + 1)])
        actions = 3 * rng.random((steps, *layout.actions.sample_shape))
        log_prob = np.where(rng.random(steps) < 0.1, np.nan, -2 * rng.random(steps))
        columns = {"observation": rows[:-1], "next_observation": rows[-1:]}
        parts.append(
            Segments(
                **columns,
                action=actions.astype(layout.actions.sample_dtype),
                log_prob=log_prob.astype(np.float32),
                version=np.zeros(steps, int),
                reward=rng.normal(5, 3, steps),
                terminated=rng.random(steps) < 0.1,
                stream=np.array([stream]),
                start=np.array([0]),
                length=np.array([steps]),
                truncated=np.array([False]),
            )
        )
    return parts


def own_of(parts, counts):
    own = parts[sum(counts[: GROUP.rank]) :][: counts[GROUP.rank]]
    return Segments.join(own) if own else None


def update(joint, parts, counts):
    own = own_of(parts, counts)
    joint.update_jointly(own, 0 if own is None else len(own))
    assert len(set(GROUP.share(b"".join(t.tobytes() for t in joint.tensors.values())))) == 1


def check_that_updates_equal_a_lone_learners(config):
    rng, joint, lone = np.random.default_rng(0), JointTrainee(config, GROUP), Trainee(config)
    for counts in ([6, 6, 6], [0, 20, 0], [1, 0, 14], [0, 1, 0], [0, 1, 1], [9, 2, 5]):
        whole = Segments.join(parts := random_segments(rng, config, sum(counts)))
        update(joint, parts, counts)
        lone.update(whole, len(whole))
        for name, tensor in lone.tensors.items():
            np.testing.assert_allclose(joint.tensors[name], tensor, 2e-3, 2e-5, err_msg=name)
        assert (joint.trained_steps, joint.updates) == (lone.trained_steps, lone.updates)


def check_that_dealing_keeps_the_batch_and_evens_it_out():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        counts = rng.multinomial(rng.integers(1, 30), rng.dirichlet([0.3] * 3)).tolist()
        parts = random_segments(rng, config(WHOLE), sum(counts))
        share, sizes = deal(GROUP, own_of(parts, counts))
        rewards = GROUP.share([] if share is None else share.reward.tolist())
        assert [r for own in rewards for r in own] == Segments.join(parts).reward.tolist()
        assert list(map(len, rewards)) == sizes
        assert sum(sizes) < 33 or max(abs(size - sum(sizes) / 3) for size in sizes) <= 11


@dataclass(frozen=True, kw_only=True)
class Wayward(PPO):
    """Only rank 1 does as `fault` says, after one step."""

    fault: str = ""

    def update(self, network, batch):
        replace(WHOLE, epochs=1).update(network, batch)
        if GROUP.rank == 1 and self.fault == "raises":
            raise OSError("rank 1 is unwell")
        return {} if GROUP.rank == 1 and self.fault else WHOLE.update(network, batch)


def check_that_an_update_that_goes_wrong_in_one_is_undone_in_all():
    for fault, message in (("raises", "rank 1 is unwell"), ("returns", "different paths")):
        joint = JointTrainee(own := config(Wayward(fault=fault)), GROUP)
        parts, before = random_segments(np.random.default_rng(0), own, 12), joint.tensors
        with pytest.raises(LearnerError, match=message):
            update(joint, parts, [4, 4, 4])
        np.testing.assert_equal(joint.tensors, before)
        assert (joint.trained_steps, joint.dropped_steps) == (0, len(own_of(parts, [4, 4, 4])))
    with pytest.raises(SettingsError, match="differ in their model"):
        JointTrainee(config(WHOLE, model=Model(hidden=(8 + GROUP.rank,))), GROUP)
    with pytest.raises(SettingsError, match="differ in their algorithm"):
        JointTrainee(config(PPO(epochs=1 + GROUP.rank)), GROUP)


@dataclass(frozen=True, kw_only=True)
class Selfish(PPO):
    """It has its own minibatch size in each rank, and changes a weight by itself."""

    def update(self, network, batch):
        metrics = replace(WHOLE, minibatch_size=1 + 7 * GROUP.rank).update(network, batch)
        network.policy.log_std.data.fill_(GROUP.rank)
        return metrics


def check_that_what_ranks_do_alone_is_averaged():
    joint = JointTrainee(own := config(Selfish()), GROUP)
    update(joint, random_segments(np.random.default_rng(0), own, 30), [25, 0, 5])
    assert 0.8 < joint.tensors["policy.log_std"][0] < 1.2


if __name__ == "__main__":
    rank, folder, DEVICE = sys.argv[1:]
    # In 32 bits throughout, since coarser rounding would hide a fault.
    torch.backends.cudnn.allow_tf32 = False
    encoders.convolves_in_bfloat16 = lambda *_: False
    GROUP = Group(Seat(int(rank), 3, f"file://{folder}/meeting", 30, False))
    check_that_dealing_keeps_the_batch_and_evens_it_out()
    check_that_updates_equal_a_lone_learners(config(WHOLE))
    model = Model(hidden=(8,), memory="gru", memory_size=4)
    check_that_updates_equal_a_lone_learners(config(IMPALA(), NESTED, model))
    check_that_an_update_that_goes_wrong_in_one_is_undone_in_all()
    check_that_what_ranks_do_alone_is_averaged()
