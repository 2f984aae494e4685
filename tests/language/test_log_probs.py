"""Batched generation, the learner and a plain forward pass agree."""

import asyncio
import random
import threading

import numpy as np
import pytest
import torch

from asyncrl import GRPO, LanguageModel, PolicyError, PolicyState, SettingsError
from asyncrl.language import network as networks
from asyncrl.language.loading import learned_tensors
from asyncrl.language.network import LanguageNetwork
from asyncrl.language.speaker import Speaker
from asyncrl.language.writer import Request, Writer
from tests.batches import batch_of
from tests.language import tiny
from tests.toys import until

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def random_prompt(rng):
    return tuple(rng.choices(range(2, 7), k=rng.randint(1, 30)))


def padded(requests):
    tokens = np.full((len(requests), 96), -1)
    log_probs = np.full(tokens.shape, np.nan, np.float32)
    for row, own in enumerate(requests):
        end = len(own.prompt) + len(own.tokens)
        tokens[row, :end], log_probs[row, len(own.prompt) : end] = (
            [*own.prompt, *own.tokens],
            own.log_probs,
        )
    return tokens, log_probs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", tiny.CONFIGS)
async def test_they_agree_whatever_the_padding_and_micro_batch(kind, device, tmp_path, monkeypatch):
    rng, model = random.Random(0), tiny.model(kind).to(device)
    writer, shapes = Writer(model, {tiny.END}, seed=0), []
    writer._rows = 12  # so that requests join a batch that is under way
    model.register_forward_pre_hook(
        lambda _, __, keywords: shapes.append(keywords["input_ids"].shape), with_kwargs=True
    )
    prompts = [random_prompt(rng) for _ in range(8)]
    requests = [Request(p, rng.randint(1, 25), 0.7) for p in prompts for _ in range(5)]
    await asyncio.gather(*map(writer.write, requests))
    model._forward_pre_hooks.clear()
    assert shapes[0] == (3, max(map(len, prompts[:3])))  # twelve requests, with three prompts
    decoded = sum(rows for rows, columns in shapes if columns == 1)
    assert len(shapes) < decoded / 3 < sum(len(own.tokens) - 1 for own in requests) / 3

    tokens, sampled = padded(requests)
    is_own = ~np.isnan(sampled)
    for own in requests:
        assert tiny.END not in own.tokens[:-1]
        assert own.tokens[-1] == tiny.END or len(own.tokens) == own.most_tokens
        plain = tiny.plain_log_probs(model, [*own.prompt, *own.tokens], 0.7)
        np.testing.assert_allclose(own.log_probs, plain[len(own.prompt) - 1 :], atol=1e-4)

    network = LanguageNetwork(LanguageModel(tiny.saved(tmp_path, kind)), torch.device(device))
    tolerance = 1e-4 if device == "cpu" else 0.3  # a GPU's passes are 16-bit
    for size, nodes in ((None, 1024), (1, 1024), (7, 1024), (None, 40)):
        monkeypatch.setattr(networks, "CPU_NODES", nodes)
        parts = list(network.micro_batches(tokens, is_own, size))
        assert sorted(row for rows in parts for row in rows) == list(range(40))
        assert max(map(len, parts)) <= (size or 40)
        for rows in parts:
            scored = network.log_probs(tokens[rows], is_own[rows], 0.7).detach().cpu()
            np.testing.assert_allclose(scored, sampled[rows][is_own[rows]], atol=tolerance)
        reference = network.reference_log_probs(tokens, is_own, size, 0.7).cpu()
        np.testing.assert_allclose(reference, np.nan_to_num(sampled), atol=tolerance)


async def test_an_actors_model_agrees_too_past_its_caches_spare_room(tmp_path):
    model = tiny.model("qwen")
    for name, bias in model.named_parameters():
        bias.data += name.endswith("bias") * torch.randn_like(bias)
    model.save_pretrained(tiny.saved(tmp_path, "qwen"))
    writer = Speaker.load(LanguageModel(tmp_path), "cpu", 0).writer
    writer._decoder._stops, requests = (), [Request((3, n), 80, 1.0) for n in range(4)]
    await asyncio.gather(*map(writer.write, requests))
    for own in requests:
        plain = tiny.plain_log_probs(model, [*own.prompt, *own.tokens])
        np.testing.assert_allclose(own.log_probs, plain[1:], atol=1e-4)


async def test_tokens_are_drawn_as_often_as_their_probabilities_say():
    model = tiny.model()
    requests = [Request((3, 4), 1, 1.0) for _ in range(4000)]
    await asyncio.gather(
        *map(Writer(model, (), 0).write, [*requests, greedy := Request((3, 4), 1, 0)])
    )
    chances = model(torch.tensor([[3, 4]])).logits[0, -1].softmax(0).detach()
    counts = np.bincount([own.tokens[0] for own in requests], minlength=len(chances))
    np.testing.assert_allclose(counts / 4000, chances, atol=0.025)
    assert greedy.tokens == [chances.argmax()]


async def test_a_snapshot_is_kept_to_and_a_failure_or_a_cancellation_disturbs_no_later_request():
    def state(seed):
        tensors = learned_tensors(tiny.model(seed=seed))
        return PolicyState({name: tensor.numpy() for name, tensor in tensors.items()}, seed)

    writer, threads = Writer(tiny.model(), (), 0), threading.active_count()
    writer.newest, snapshot = state(2), state(1)
    bystander = asyncio.create_task(writer.write(long := Request((3,), 90, 1)))
    await until(lambda: long.tokens)
    with pytest.raises(PolicyError, match="IndexError"):
        await writer.write(Request((999,), 5, 1))
    await bystander
    abandoned = asyncio.create_task(writer.write(Request((3,), 90, 1)))
    requests = [Request((3, 4), 9, 1, snapshot=snapshot if n % 3 else None) for n in range(6)]
    await asyncio.sleep(0.001)
    abandoned.cancel()
    await asyncio.gather(*map(writer.write, requests))
    for own in requests:
        assert own.version == (1 if own.snapshot else 2)
        plain = tiny.plain_log_probs(tiny.model(seed=own.version), [3, 4, *own.tokens])
        np.testing.assert_allclose(own.log_probs, plain[1:], atol=1e-4)
    writer.close()
    assert threading.active_count() <= threads


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_reference_scores_take_any_padding_and_leave_the_live_model_alone(lora_rank, tmp_path):
    network = LanguageNetwork(LanguageModel(tiny.saved(tmp_path), lora_rank=lora_rank), CPU)
    for tensor in learned_tensors(network.policy).values():
        tensor.add_(torch.randn_like(tensor), alpha=0.1)
    row = [5, 9, 4, 7]
    expected, live = ([0, *tiny.plain_log_probs(m, row)] for m in (tiny.model(), network.policy))
    assert not np.allclose(expected, live, atol=0.01)
    ids = [[*row, 0, 0], [0, 0, *row], [3, 0, 0, 0, 0, 0]]
    mask = np.array(ids) > 0
    scores = network.score_reference({"input_ids": ids, "attention_mask": mask}, 2)
    np.testing.assert_allclose(scores, [[*expected, 0, 0], [0, 0, *expected], [0] * 6], atol=1e-4)
    scores = network.score_reference({"input_ids": ids[:1], "input_lengths": [4]}, None)
    np.testing.assert_allclose(scores, [[*expected, 0, 0]], atol=1e-4)
    for data, message in (
        ({"input_ids": row}, "batch, sequence"),
        ({"input_ids": [[1, 99]]}, "from 0"),
    ):
        with pytest.raises(SettingsError, match=message):
            network.score_reference(data, None)
    with pytest.raises(IndexError):
        network.reference_log_probs(np.array([[999, 3]]), np.array([[False, True]]), None)
    np.testing.assert_allclose([0, *tiny.plain_log_probs(network.policy, row)], live)


@pytest.mark.parametrize(("penalty", "micro_batch_size"), [(0, None), (0.3, None), (0.3, 2)])
def test_grpos_gradient_is_that_of_a_literal_version(penalty, micro_batch_size, tmp_path):
    rng, network = (
        np.random.default_rng(0),
        LanguageNetwork(LanguageModel(tiny.saved(tmp_path)), CPU),
    )
    literal, reference, groups = (
        tiny.model(seed=1),
        tiny.model(),
        [range(4), range(4, 7), range(7, 9)],
    )
    network.policy.load_state_dict(literal.state_dict())
    tokens, rewards = rng.integers(2, 5, (9, 12)), np.append(rng.normal(size=7), [0.1, 0.1])
    is_own = (rng.random((9, 12)) < 0.5) & (np.arange(12) > 2)
    sampled = np.where(is_own, -6 * rng.random((9, 12)), np.nan).astype(np.float32)
    loss = 0
    for group in groups:
        for row in group:
            advantage = (rewards[row] - rewards[group].mean()) / (rewards[group].std(ddof=1) or 1)
            logits = literal(torch.tensor(tokens[row : row + 1])).logits[0] / 0.8
            frozen = tiny.plain_log_probs(reference, tokens[row].tolist(), 0.8)
            for place in is_own[row].nonzero()[0]:
                log_prob = logits[place - 1].log_softmax(0)[tokens[row, place]]
                weight = min(np.exp(log_prob.item() - sampled[row, place]), 2)
                gap = float(frozen[place - 1]) - log_prob
                loss += weight * (penalty * (gap.exp() - gap - 1) - advantage * log_prob)
    (loss / is_own.sum()).backward()
    columns = {"reward": rewards, "terminated": np.ones(9, bool), "last": np.array([3, 6, 8])}
    batch = batch_of(observation=tokens, action=sampled, trained_steps=0, **columns)
    settings = {"kl_coefficient": penalty, "micro_batch_size": micro_batch_size}
    GRPO(temperature=0.8, max_grad_norm=1e9, **settings).update(network, batch)
    for own, expected in zip(network.policy.parameters(), literal.parameters(), strict=True):
        np.testing.assert_allclose(own.grad, expected.grad, rtol=1e-3, atol=1e-4)
        assert not torch.equal(own, expected)
