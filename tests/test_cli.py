import contextlib
import os
import pty
import re
import shlex
import signal
from dataclasses import replace

import gymnasium
import pytest

import asyncrl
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
