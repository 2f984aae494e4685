"""GRPO through a trainer."""

import asyncio
import shutil

import numpy as np
import pytest

import asyncrl
from asyncrl import GRPO, ChatAgent, LanguageModel, Supervision, TextTask, Trainer
from tests.language import tiny
from tests.toys import ROOT, balances, start_python, until


def digits(messages, row):
    reply = messages[-1]["content"]
    return sum(map(str.isdigit, reply)) / 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
async def test_it_learns_in_an_actor_process_and_a_chat_agent_shows_that(device, tmp_path):
    base, run = tiny.saved(tmp_path / "base"), tmp_path / "run"
    task, held_out = (
        TextTask([f"{word} {n}" for n in range(16)], digits) for word in ("say", "try")
    )
    algorithm = GRPO(learning_rate=3e-3, max_new_tokens=6)
    async with Trainer(task, algorithm, model=base, run_dir=run, device=device, seed=0) as trainer:
        before = await trainer.evaluate(16, env=held_out)
        await trainer.run(steps=1280)  # the first weights to pass its own rows may fail on others
        stats = await trainer.run(until_return=0.95, steps=10_000)
        after = await trainer.evaluate(16, env=held_out)
        reply = await trainer.chat("try 1", max_new_tokens=6)
        scores = await trainer.learner.get_reference_policy_logprobs(
            data={"input_ids": [[4, 5, 6]]}
        )
        with pytest.raises(asyncrl.UsageError, match="its model answers `chat`"):
            await trainer.start_episode()
    assert before.mean_return < 0.5 < 0.9 < after.mean_return
    assert (stats.solved, balances(stats), stats.dropped_steps) == (True, True, 0)
    assert stats.metrics["kl"] > 0.1
    plain = [0, *tiny.plain_log_probs(tiny.model(), [4, 5, 6])]
    np.testing.assert_allclose(
        scores["reference_logprobs"], [plain], atol=1e-4 if device == "cpu" else 0.3
    )
    assert ChatAgent.load(run).chat("try 1", [], max_new_tokens=6) == reply or device == "cuda"
    with pytest.raises(asyncrl.CheckpointError, match=r"ChatAgent\.load"):
        asyncrl.load(run)


async def test_adapters_learn_on_this_loop_while_failed_and_stale_groups_are_dropped(
    tmp_path, leftovers, monkeypatch
):
    monkeypatch.setattr(Supervision, "backoff", staticmethod(lambda failures: 0.01))
    base, run, calls = tiny.saved(tmp_path / "base", "gpt2"), tmp_path / "run", []
    left, released = leftovers(), asyncio.Event()

    async def reward(messages, row):
        calls.append(row["prompt"])
        if row["prompt"] == "bad" and calls.count("bad") <= 4:
            raise KeyError("the judge is out")
        if row["prompt"] == "slow":
            await released.wait()
        return digits(messages, row)

    task = TextTask(["bad", "slow", "x" * 200, *map(str, range(99))], reward)
    algorithm = GRPO(learning_rate=0.01, max_new_tokens=6, max_lag=3)
    model = LanguageModel(base, lora_rank=4)
    async with Trainer(task, algorithm, model=model, run_dir=run, device="cpu") as trainer:
        training = asyncio.create_task(trainer.run())
        await until(lambda: "slow" in calls)
        updates = trainer.stats().updates
        await until(lambda: trainer.stats().updates > updates + 8)
        released.set()
        await trainer.scale(7)
        await until(
            lambda: len(trainer.stats().drop_reasons) == 3 and trainer.stats().mean_return > 0.9
        )
        trainer.stop()
        stats = await training
        reply = await trainer.chat("7", max_new_tokens=6)
    assert not left()
    assert (balances(stats), stats.drop_reasons["failed_group"]) == (True, 8 * stats.restarts)
    assert {count % 8 for count in stats.drop_reasons.values()} == {0}
    assert (run / "latest.safetensors").stat().st_size < (base / "model.safetensors").stat().st_size

    base.rename(moved := tmp_path / "moved")
    assert ChatAgent.load(run, base=moved).chat("7", max_new_tokens=6) == reply
    with pytest.raises(asyncrl.CheckpointError, match="another base model"):
        ChatAgent.load(run, base=tiny.saved(tmp_path / "other", "gpt2", seed=1))

    shutil.move(moved, base)
    broken = TextTask(["a"], lambda messages, row: row["answer"])
    async with Trainer(broken, run_dir=run, resume=True, processes=0, device="cpu") as trainer:
        assert (trainer.settings.algorithm, trainer.stats().updates) == (algorithm, stats.updates)
        assert await trainer.chat("7", max_new_tokens=6) == reply
        with pytest.raises(asyncrl.EnvError, match="raised KeyError: 'answer'"):
            await trainer.run()


def test_the_example_runs_with_a_tiny_model(tmp_path):
    base = tiny.saved(tmp_path / "base")
    with start_python(tmp_path, ROOT / "docs/examples/last_word.py", base, 32) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "32 replies" in output
    assert "Exact after" in output


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (TextTask(["a"], digits), {}, "goes with a language model"),
        ("CartPole-v1", {"model": "some/model"}, "goes with a language model"),
        ("CartPole-v1", {"algorithm": GRPO()}, "only a TextTask"),
        (TextTask(["a"], digits), {"model": "a/b", "algorithm": asyncrl.PPO()}, "learned by GRPO"),
    ],
)
async def test_what_does_not_go_together_is_refused(env, options, message):
    with pytest.raises(asyncrl.SettingsError, match=message):
        await Trainer(env, **options).__aenter__()
