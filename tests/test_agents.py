import io
import os
import signal

import gymnasium
import nbclient
import nbformat
import numpy as np
import pytest
import torch

import asyncrl
from asyncrl import PPO, BaseAgent, Model, ObservationError, PPOAgent, SettingsError, UsageError
from asyncrl.models.checkpoint import Checkpoint
from tests.toys import Census, Counter, Recall, start_script

QUICK = PPO(batch_size=64, rollout_length=4, epochs=1)


def saved(agent):
    agent.save(stream := io.BytesIO())
    stream.seek(0)
    return stream


def test_it_learns_over_several_calls_into_one_folder(tmp_path, capsys):
    agent = PPOAgent(env="CartPole-v1", run_dir=tmp_path, use_tensorboard=True, seed=0)
    assert isinstance(agent, BaseAgent)
    first = agent.train(1)
    assert first.updates == 1
    assert "event=progress" in capsys.readouterr().err
    stats = agent.train(1e6, callbacks=[lambda stats: (stats.mean_return or 0) < 200])
    assert first.trained_steps < stats.trained_steps < 1e6
    assert agent.act([0, 0, 0.15, 1.0]) == (1, None)  # it pushes under a falling pole
    assert agent.act(np.array([[0, 0, 0.15, 1], [0, 0, -0.15, -1]]))[0].tolist() == [1, 0]
    assert Checkpoint.read(tmp_path).about["trained_steps"] == stats.trained_steps
    assert len(list(tmp_path.glob("events.out.*"))) == 2


def test_load_takes_everything_and_load_policy_only_what_acts(tmp_path):
    census = Census()
    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh())
    agent = PPOAgent(Model(encoder=net, hidden=(5,)), Counter(census), algorithm=QUICK)
    assert agent.train(128, progress=False).steps == census.steps
    assert (census.built, census.closed) == (1, 0)  # the env itself was used, and is still open
    agent.save(str(tmp_path / "agent"))
    original = Checkpoint.read(tmp_path / "agent", Model(encoder=net)).tensors

    whole = PPOAgent(net).load(saved(agent))
    np.testing.assert_equal(Checkpoint.read(saved(whole), Model(encoder=net)).tensors, original)
    with pytest.raises(UsageError, match="no env"):
        whole.train(1)
    with pytest.raises(SettingsError, match="is for observations"):
        whole.set_env("CartPole-v1")

    net[0].requires_grad_(False)  # which leaves the saved optimiser with too many weights
    frozen = PPOAgent(net, Counter()).load(saved(agent))
    assert frozen.train(1, progress=False).updates == 3

    part = PPOAgent(net, Counter(), env_num=3, algorithm=QUICK).load_policy(tmp_path / "agent")
    weights = asyncrl.load(saved(part), model=net).weights
    np.testing.assert_equal(weights, asyncrl.load(tmp_path / "agent", model=net).weights)
    stats = part.train(1, progress=False)
    assert (stats.updates, stats.actors) == (1, 3)


def test_recurrent_state_is_kept_until_an_episode_starts():
    agent = PPOAgent(Model(memory="lstm"), Recall)  # acts untrained, on its initial weights
    both = {"cue": np.array([0, 1]), "time": np.zeros((2, 1))}
    masks = {"button": np.eye(6)[[2, 4]]}
    actions, first = agent.act(both, action_mask=masks)
    assert actions["button"].tolist() == [3, 5]
    _, second = agent.act(both, action_mask=masks, episode_start=[False, True])
    assert not np.allclose(second[0], first[0])
    np.testing.assert_array_equal(second[1], first[1])
    one, mask = {"cue": 0, "time": [0]}, [1] * 6
    with pytest.raises(ObservationError, match="episode_start=True"):
        agent.act(one, action_mask=mask)
    agent.set_env(Recall)
    np.testing.assert_allclose(agent.act(one, action_mask=mask)[1], first[0], atol=1e-6)


def test_a_vector_env_is_used_as_it_is():
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    assert PPOAgent(env=env, env_num=4, algorithm=QUICK).train(1, progress=False).updates == 1
    assert not env.closed


def test_ctrl_c_keeps_what_was_learned(tmp_path):
    source = """
        import signal

        import asyncrl

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        agent = asyncrl.PPOAgent(env="CartPole-v1")
        try:
            agent.train(10**9, [lambda stats: print(stats.updates > 0)], progress=False)
        except KeyboardInterrupt:
            agent.save("kept")
    """
    with start_script(tmp_path, source, start_new_session=True) as process:
        while process.stdout.readline() != "True\n":
            assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert Checkpoint.read(tmp_path / "kept").about["updates"] > 0


def test_agents_and_trainers_work_across_the_cells_of_a_jupyter_kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    cells = [
        "import asyncrl, gymnasium\n"
        "class Mine(gymnasium.Wrapper):\n"
        "    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))",
        "agent = asyncrl.PPOAgent(env=Mine)\nagent.train(3000).updates",
        "trainer = await asyncrl.Trainer(Mine).__aenter__()",
        "stats = await trainer.run(steps=1)\nawait trainer.__aexit__(None, None, None)",
        "print(stats.updates, agent.act([0, 0, 0, 0])[0] in (0, 1))",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, kernel_name="python3", timeout=100).execute(cwd=tmp_path)
    *progress, result = notebook.cells[1].outputs
    assert ("event=progress" in progress[0].text, result.data["text/plain"]) == (True, "2")
    assert notebook.cells[-1].outputs[0].text == "1 True\n"
