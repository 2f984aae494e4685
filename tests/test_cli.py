import contextlib
import json
import os
import pty
import re
import shlex
import signal
import sys
from dataclasses import fields, replace

import gymnasium
import imageio.v3
import onnxruntime
import pytest

import asyncrl
from asyncrl.algorithms.catalog import ALGORITHMS
from asyncrl.cli import config
from asyncrl.envs import ids
from asyncrl.files import write_atomically
from tests.toys import start_python


def start(folder, *arguments, **options):
    return start_python(folder, "-m", "asyncrl", *arguments, **options)


def run(folder, *arguments):
    with start(folder, *arguments) as process:
        output, errors = process.communicate()
    return process.returncode, output, errors


def test_train_stops_at_the_threshold_and_eval_scores_the_result(tmp_path):
    status, output, errors = run(tmp_path, "train", "CartPole-v1", "--seed", "0")
    assert status == 0
    assert output.startswith("Reached 475 after")
    assert "event=progress trained_steps=" in errors
    assert "\x1b" not in errors
    (folder,) = (tmp_path / "runs").iterdir()
    assert f"The policy is in {folder}/latest.safetensors" in output

    status, output, _ = run(tmp_path, "eval", folder, "--episodes", "20")
    assert status == 0
    assert float(re.search(r"mean return ([\d.]+) over 20 episodes", output)[1]) > 400


def test_sac_trains_and_resumes_with_its_buffer(tmp_path):
    first = "Pendulum-v1 --algo sac --hidden 8 --warmup-steps 64 --prioritized --steps 96"
    for arguments in (first, "--resume --n-step 2 --steps 128"):
        assert run(tmp_path, "train", *arguments.split(), "--run-dir", "run")[0] == 0
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["updates"], last["train/replay_steps"]) == (64, 128)


def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    arguments = ("train", "Pendulum-v1", "--steps", "5000", "--hidden", "8", "--run-dir", "run")
    with start(tmp_path, *arguments, stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while data := terminal.read(4096):
                screen += data
        assert process.stdout.read().startswith("Stopped after 6,144 steps")
    assert b"6,144 steps" in screen
    assert b"event=progress" not in screen
    assert asyncrl.load(tmp_path / "run").model.hidden == (8,)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_saves_and_exits(tmp_path, number):
    arguments = ("train", "Pendulum-v1", "--seconds", "1000", "--run-dir", "run")
    with start(tmp_path, *arguments, start_new_session=True) as process:
        while "event=progress" not in process.stderr.readline():
            assert process.poll() is None
        os.killpg(process.pid, number)  # the whole group, as a terminal does
        output, errors = process.communicate()
    assert process.returncode == 128 + number
    assert "The policy is in" in output
    assert "Traceback" not in errors
    assert asyncrl.load(tmp_path / "run").weights["inputs.moments.0.count"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train CartPol-v1", "Did you mean: `CartPole`"),
        ("train CartPole-v1 --gamma 2", "gamma must be from 0 to 1"),
        ("train CartPole-v1 --steps 0", "steps must be"),
        ("train CartPole-v1 --actors 0", "actors must be"),
        ("train CartPole-v1 --algo impala --epochs 2", "impala has no epochs"),
        ("train CartPole-v1 --resume", "needs the --run-dir"),
        ("train --run-dir typo --resume", "there is no run in typo"),
        ("train tests.toys:Countr", "has no function or class Countr"),
        ("train toys.py:Counter", "with no .py"),
        ("plot nowhere", "nowhere is not a run folder"),
        ("eval nowhere", "can't read the checkpoint nowhere"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(tmp_path, arguments, message):
    status, output, errors = run(tmp_path, *arguments.split())
    assert (status, output, len(errors.splitlines())) == (1, "", 1)
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_an_env_from_the_current_folder_trains_and_the_printed_command_scores_it(tmp_path):
    source = "import gymnasium; gymnasium.register('Mine-v0', 'tests.toys:Counter')"
    (tmp_path / "mine.py").write_text(source)
    status, output, _ = run(tmp_path, "train", "mine:Mine-v0", "--steps", "1")
    assert status == 0
    status, output, _ = run(tmp_path, *shlex.split(output.partition("To score it: asyncrl")[2]))
    assert (status, "mean return 15.00" in output) == (0, True)


def test_eval_imports_nothing_that_a_checkpoint_names(tmp_path, make_checkpoint):
    env = gymnasium.make("CartPole-v1")
    _, checkpoint = make_checkpoint(env.observation_space, env.action_space)
    write_atomically(tmp_path / "c", replace(checkpoint, about={"env_id": "trap:X-v0"}).to_bytes())
    (tmp_path / "trap.py").write_text("print('imported')")
    status, output, errors = run(tmp_path, "eval", "c")
    assert (status, output) == (1, "")
    assert "--env" in errors


def test_a_configured_run_resumes_to_a_total_and_is_plotted_filmed_and_exported(tmp_path):
    (tmp_path / "run.toml").write_text(
        """
        env = "CartPole-v1"
        algo = "impala"
        steps = 1e3
        run_dir = "run"
        processes = 0
        algorithm = { gamma = 0.5, batch_size = 500, learning_rate = { 0 = 1e-3, 1_000_000 = 0 } }
        [model]
        hidden = [8]
        """,
        encoding="utf-8-sig",
    )
    _, output, _ = run(tmp_path, "train", "--config", "run.toml", "--gamma", "0.9")
    assert output.startswith("Stopped after 1,000 steps")
    resume = ("train", "--run-dir", "run", "--resume")
    assert "1,000 trained steps already" in run(tmp_path, *resume)[1]
    assert "already" in run(tmp_path, *resume, "--seconds", "9")[1]
    _, output, _ = run(tmp_path, *resume, "--steps", "1500", "--no-tensorboard")
    assert output.startswith("Stopped after 1,500 steps")
    settings = json.loads((tmp_path / "run/settings.json").read_text())
    assert (settings["algo"], settings["model"]["hidden"]) == ("impala", [8])
    assert settings["algorithm"]["gamma"] == 0.9
    assert settings["algorithm"]["learning_rate"] == {"0": 0.001, "1000000": 0}

    assert run(tmp_path, "plot", "run", "-o", "curve.svg")[0] == 0
    assert "IMPALA (1 run)" in (tmp_path / "curve.svg").read_text()
    assert "did you mean train/entropy?" in run(tmp_path, "plot", "run", "--metric=train/entrpy")[2]

    _, output, _ = run(tmp_path, "eval", "run", "--episodes", "1", "--video", "play.gif")
    frames = imageio.v3.imread(tmp_path / "play.gif")
    assert f"return {len(frames) - 1:.2f} in play.gif" in output
    assert (frames[0] != frames[-1]).any()

    assert run(tmp_path, "export", "run", "p.onnx")[::2] == (0, "")
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    assert [port.name for port in session.get_outputs()] == ["action", "parameters"]


def test_a_run_on_a_factory_is_not_resumed_on_the_id_inside_it(tmp_path):
    agent = asyncrl.PPOAgent(env=gymnasium.make("CartPole-v1"), run_dir=tmp_path)
    agent.train(1, progress=False)
    status, _, errors = run(tmp_path, "train", "--run-dir", tmp_path, "--resume", "--steps", "9999")
    assert (status, "CartPole-v1 (from a factory); name that env" in errors) == (1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sede = 1", "'sede' is not a setting; did you mean seed"),
        ("[algorithm]\nlearning-rate = 1", "did you mean learning_rate"),
        ("gamma = 0.9", r"did you mean gamma in \[algorithm\]"),
        ("[model]\nsteps = 1", "did you mean steps at the top"),
        ("[modle]\nhidden = [1]", r"did you mean \[model\]"),
        ("[ppo]\ngamma = 1", "the tables are algorithm, model"),
        ('algorithm = "ppo"', "named by algo"),
        ("seed = ", "not TOML.*column 8|not TOML.*end of document"),
    ],
)
def test_a_mistaken_key_gets_a_suggestion(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(asyncrl.SettingsError, match=message):
        config.from_file(tmp_path / "c.toml")


def test_every_setting_has_a_key_and_a_flag():
    def names(*kinds):
        return {field.name for kind in kinds for field in fields(kind)}

    assert {table: names(kind) for table, kind in config.TABLES.items()} == {
        "algorithm": names(*set(ALGORITHMS.values()) - {asyncrl.GRPO}) - {"transform"},
        "model": names(asyncrl.Model) - {"head", "language"},
        "limits": names(asyncrl.Limits),
        "supervision": names(asyncrl.Supervision),
        "logging": names(asyncrl.Logging) - {"callbacks"},
    }


@pytest.mark.parametrize(
    ("env", "shape"), [("ALE/Pong-v5", (4, 84, 84)), ("HalfCheetah-v5", (17,))]
)
def test_atari_and_mujoco_need_only_their_ids(tmp_path, env, shape):
    sizes = (
        "--steps=1",
        "--batch-size=32",
        "--rollout-length=8",
        "--actors=2",
        "--processes=1",
        "--evaluate-every=0",
    )
    status, _, errors = run(tmp_path, "train", env, "--run-dir", "run", *sizes)
    assert (status, "Overriding" in errors) == (0, False)
    assert asyncrl.load(tmp_path / "run").observation_space.shape == shape


@pytest.mark.parametrize(
    ("env", "module", "extra"), [("ALE/Pong-v5", "ale_py", "atari"), ("Ant-v5", "mujoco", "mujoco")]
)
def test_a_missing_extra_is_named_with_its_command(monkeypatch, env, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(asyncrl.SettingsError, match=rf'pip install "asyncrl\[{extra}\]"'):
        ids.make(env)
