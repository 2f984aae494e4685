import errno
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl import CheckpointError, Model
from asyncrl.files import write_atomically
from asyncrl.models import checkpoint as checkpoints
from asyncrl.models.checkpoint import LATEST


@pytest.fixture
def checkpoint(make_checkpoint):
    return make_checkpoint(Box(-1, 1, (3,)), Discrete(2))[1]


@pytest.mark.parametrize(
    "spaces",
    [
        (Box(-np.inf, np.inf, (2, 2), np.float64), Discrete(3, start=-1)),
        (Discrete(4, start=7), Box(np.float32([-1, 0]), np.float32([1, np.inf]))),
        (Box(0, 255, (), np.uint8), Box(-4, 4, (), np.int32)),
    ],
)
def test_a_checkpoint_carries_its_spaces_and_normaliser(make_checkpoint, spaces, tmp_path):
    _, checkpoint = make_checkpoint(*spaces, Model(hidden=(5,), activation="relu"))
    write_atomically(tmp_path / LATEST, checkpoint.to_bytes())
    observations = np.stack([spaces[0].sample() for _ in range(30)])
    for path in (tmp_path, str(tmp_path / LATEST)):
        policy = asyncrl.load(path)
        assert (policy.observation_space, policy.action_space) == spaces
        expected = checkpoint.policy.act(observations)[0]
        np.testing.assert_array_equal(policy.act(observations)[0], expected, strict=True)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        write_atomically(tmp_path / "file", b"new")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_what_is_not_a_whole_checkpoint_is_refused(checkpoint, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    nan = {**checkpoint.tensors, "policy.actor.layers.0": np.full((16, 4), np.nan, np.float32)}
    headless = {k: v for k, v in checkpoint.tensors.items() if not k.endswith(".2")}
    for data in (
        b"",
        checkpoint.to_bytes()[:-1],
        pickle.dumps(Trap()),
        safetensors.numpy.save({"w": np.zeros(3)}),
        replace(checkpoint, tensors=nan).to_bytes(),
        replace(checkpoint, tensors=headless).to_bytes(),
        replace(checkpoint, model=Model(memory="gru")).to_bytes(),
    ):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(CheckpointError, match="file is damaged or is not an asyncrl"):
            asyncrl.load(tmp_path / "file")
    assert not (tmp_path / "unpickled").exists()
    with pytest.raises(CheckpointError, match="No such file"):
        asyncrl.load(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(checkpoint, tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(checkpoints, "FORMAT_VERSION", 2)
        write_atomically(tmp_path / LATEST, checkpoint.to_bytes())
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        asyncrl.load(tmp_path)
