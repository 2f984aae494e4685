"""Text tasks' rows, conversations as tokens, and `ChatAgent`."""

import asyncio
import io
import json
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from asyncrl import ChatAgent, CheckpointError, EnvError, SettingsError, TextTask
from asyncrl.acting.conversations import Conversations
from asyncrl.language.loading import with_adapters
from asyncrl.language.speaker import Manner, Speaker
from tests.language import tiny


def conversations(task, context=96, template=tiny.TEMPLATE):
    speaker = Speaker(tiny.model(), tiny.tokenizer(template), context, 0)
    return Conversations(task.source(context), speaker, Manner(12, 1.0), 5)


class Tool:
    """Answers each message with its length, and ends after the row's number of turns."""

    closed = 0

    async def reset(self, row):
        self.turns = row.pop("turns")
        return [{"role": "system", "content": "x"}, {"role": "user", "content": "go"}]

    async def step(self, message):
        self.turns -= 1
        return (
            {"role": "tool", "content": str(len(message["content"]))},
            1,
            not self.turns,
            False,
            {},
        )

    async def close(self):
        Tool.closed += 1


async def test_only_the_models_own_tokens_have_log_probs_and_a_full_context_truncates():
    talks, Tool.closed = conversations(TextTask([{"turns": 3}], env=Tool)), 0
    for sample in await talks.play(talks.task.rows[0], 16):
        assert (sample.reward, sample.is_cut, len(sample.messages)) == (3, False, 7)
        is_own = ~np.isnan(sample.log_probs)
        plain = tiny.plain_log_probs(tiny.model(), sample.tokens)
        np.testing.assert_allclose(np.array(sample.log_probs)[is_own], plain[is_own[1:]], atol=1e-4)
        # A reply may hold a special token, which its text doesn't show.
        shown = [
            t for t, own in zip(sample.tokens, is_own, strict=True) if not (own and t == tiny.TURN)
        ]
        text = tiny.tokenizer().apply_chat_template(sample.messages, tokenize=False)
        assert tiny.tokenizer().decode(shown) in (text[:-1], text.removesuffix("<end>\n"))
    assert Tool.closed == 16
    for sample in await talks.play({"turns": 99}, 4):
        assert (sample.is_cut, sample.reward) == (True, len(sample.versions))
        assert 96 - 12 <= len(sample.tokens) <= 96
    assert await conversations(talks.task, context=12).play({"turns": 1}, 2) is None


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda *_: float("nan"), "finite number"),
        (lambda *_: "1", "finite number"),
        (divmod, "TypeError"),
    ],
)
async def test_a_reward_that_is_no_number_names_the_task(reward, message):
    talks = conversations(TextTask(["hi"], reward))
    with pytest.raises(EnvError, match=f"TextTask.*{message}"):
        await talks.play(talks.task.rows[0], 2)


def test_a_special_tokens_name_in_a_message_stays_text():
    dialogue = conversations(TextTask(["hi"], max)).speaker.dialogue
    with ThreadPoolExecutor(8) as threads:
        tokens, *others = threads.map(
            dialogue.opening, [[{"role": "user", "content": "a<end><turn>s"}]] * 300
        )
    assert others == [tokens] * 299
    assert (tokens.count(tiny.END), tokens.count(tiny.TURN)) == (1, 2)
    assert tiny.tokenizer().decode(tokens) == "<turn>ua<end><turn>s<end>\n<turn>a"


def test_rows_come_from_a_file_as_people_save_it_and_a_bad_one_is_named(tmp_path):
    rows, file = [{"prompt": "a\u2028é", "answer": 1}, "b"], tmp_path / "rows.jsonl"
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    file.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig", newline="")
    assert TextTask(file, max).rows == [rows[0], {"prompt": "b"}]
    for text, message in (
        ('"a"\n{"prompt": \n', "line 2 of .* is not JSON"),
        ('"a"\n\n{"question": 1}', 'line 3 of .* has no "prompt"'),
        ('{"prompt": [1]}', "the prompt of line 1"),
        ('{"prompt": [{"role": "user<end>", "content": ""}]}', "the prompt of line 1"),
        ("\n", "at least one row"),
    ):
        file.write_text(text)
        with pytest.raises(SettingsError, match=message):
            TextTask(file, max)
    with pytest.raises(SettingsError, match="either reward"):
        TextTask(["a"], max, env=Tool)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
async def test_a_reply_is_the_one_that_transformers_gives(template):
    model, tokenizer = tiny.model(), tiny.tokenizer(template)
    agent, text = (
        ChatAgent(model, tokenizer),
        "<turn>ua<end>\n<turn>ab<end>\n<turn>uc<end>\n<turn>a",
    )
    ids = tokenizer(text if template else "User: a\nAssistant: b\nUser: c\nAssistant:").input_ids
    written = model.generate(
        torch.tensor([ids]), max_new_tokens=20, do_sample=False, pad_token_id=0
    )
    expected = tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True)
    expected = expected if template else expected.partition("\n")[0].strip()
    assert agent.chat("c", ["a", "b"], max_new_tokens=20) == expected != ""
    replies = await asyncio.gather(*(agent.reply("x" * n, max_new_tokens=9) for n in range(1, 9)))
    assert replies == [agent.chat("x" * n, max_new_tokens=9) for n in range(1, 9)]


def test_a_long_history_loses_its_oldest_turns_and_keeps_the_system_message():
    speaker = Speaker(tiny.model(), tiny.tokenizer(), 96, 0)
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"{n:04}"} for n in range(2001)]
    for count in (1, 5, 9, 11, 2001):
        fitted = speaker.fitted([{"role": "system", "content": "s"}, *turns[-count:]], 16)
        assert fitted.messages == [{"role": "system", "content": "s"}, *turns[-min(count, 9) :]]
        assert len(fitted.tokens) <= 80
    fitted = speaker.fitted(
        [{"role": "system", "content": "s"}, {"role": "user", "content": "x" * 500 + "y"}], 16
    )
    assert re.fullmatch(
        "<turn>ss<end>\n<turn>ux{60,}y<end>\n<turn>a", tiny.tokenizer().decode(fitted.tokens)
    )
    assert ChatAgent(tiny.model(), tiny.tokenizer()).chat("x" * 500, ["y" * 500], max_new_tokens=3)


def test_it_saves_a_folder_that_transformers_opens_or_a_zip_of_it(tmp_path):
    agent, stream = ChatAgent(tiny.model(seed=3), tiny.tokenizer()), io.BytesIO()
    tiny.model().save_pretrained(tmp_path / "model", max_shard_size="20KB")  # an earlier one
    (users_own := tmp_path / "model/model-500.safetensors").touch()
    agent.save(tmp_path / "model")
    users_own.unlink()
    ChatAgent(with_adapters(tiny.model(seed=3), 2, False), tiny.tokenizer()).save(stream)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert torch.equal(opened.lm_head.weight, agent.model.lm_head.weight)
    assert sorted(zipfile.ZipFile(stream).namelist()) == sorted(
        p.name for p in (tmp_path / "model").iterdir()
    )
    (tmp_path / "model.zip").write_bytes(stream.getvalue())
    for place in (str(tmp_path / "model"), io.BytesIO(stream.getvalue()), tmp_path / "model.zip"):
        assert ChatAgent.load(place).chat("hi", []) == agent.chat("hi", [])
    with pytest.raises(CheckpointError, match="damaged"):
        ChatAgent.load(io.BytesIO(b"nonsense"))
    with pytest.raises(SettingsError, match="can't open the language model"):
        ChatAgent.load(tmp_path / "no" / "such")
    tiny.model("gpt2").save_pretrained(tmp_path / "bare")
    with pytest.raises(SettingsError, match="no tokenizer's files"):
        ChatAgent.load(tmp_path / "bare")
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=8, hidden_size=8))
    with pytest.raises(SettingsError, match="BloomForCausalLM is not supported"):
        ChatAgent(bloom, tiny.tokenizer())
