import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence

from asyncrl import Model
from tests.toys import Recall


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_recurrent_masked_hybrid_policy_plays_alike_in_onnxruntime(
    make_checkpoint, memory, tmp_path
):
    env, model = Recall(delay=8), Model(memory=memory, memory_size=6)
    policy = make_checkpoint(env.observation_space, env.action_space, model, masked=True)[1].policy
    _, outputs = policy.export(tmp_path / "policy.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (observation, info), state, ended = env.reset(seed=0), None, False
    theirs = {"next_state": np.zeros((1, 12 if memory == "lstm" else 6), np.float32)}
    while not ended:
        action, state = policy.act(observation, state=state, action_mask=info["action_mask"])
        inputs = {
            "observation['cue']": np.array([observation["cue"]]),
            "observation['time']": observation["time"][None],
            "action_mask": info["action_mask"]["button"][None].astype(bool),
            "state": theirs["next_state"],
        }
        theirs = dict(zip(outputs, session.run(None, inputs), strict=True))
        assert theirs["action['button']"].tolist() == [action["button"]]
        np.testing.assert_allclose(
            theirs["action['aim']"][0], action["aim"], atol=1e-4, strict=True
        )
        observation, _, ended, _, info = env.step(action)


def test_images_sequences_and_normalisers_are_inside_the_graph(make_checkpoint, tmp_path):
    space = Dict(
        far=Box(1e9, 1e9 + 1, (2,), np.float64),
        image=Box(0, 255, (3, 9, 9), np.uint8),
        items=Sequence(Discrete(4, start=2)),
    )
    policy = make_checkpoint(space, MultiDiscrete([9, 7], start=[-4, 0]))[1].policy
    policy.export(tmp_path / "policy.onnx")
    observations = [space.sample() for _ in range(20)]
    requests = [policy.layout.request(each, None, None)[0] for each in observations]
    inputs = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
    (found,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
    assert found.tolist() == [policy.act(each)[0].tolist() for each in observations]
