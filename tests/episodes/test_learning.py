"""A real learner, fed by an application."""

import asyncio
import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import asyncrl
from asyncrl import DQN, IMPALA, PPO, SAC, Limits, Model, SettingsError, Spaces, Trainer
from asyncrl.models.moments import Moments
from asyncrl.reporting.ledger import Ledger
from tests.batches import batch_of
from tests.desks import PAIR, with_traffic
from tests.toys import Counter, balances

SIDES = [[1, 0], [0, 1]]
QUICK = {"warmup_steps": 100, "batch_size": 32}


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        (PPO(), 6000),
        (IMPALA(learning_rate=0.01), 6000),
        (DQN(**QUICK), 2000),
        (SAC(**QUICK, learning_rate=0.003, replay_ratio=0.25, initial_temperature=0.1), 2000),
    ],
    ids=lambda given: type(given).__name__,
)
async def test_each_algorithm_learns_from_episodes_alone(algorithm, steps):
    """Only the second step pays, for the first one's action. It is greedy, so is no sample."""
    is_real = isinstance(algorithm, SAC)
    spaces = Spaces(PAIR.observation_space, Box(-1, 2, ()) if is_real else Discrete(2))

    async def visit(rng):
        async with trainer.episode() as episode:
            action = await episode.act(SIDES[side := rng.integers(2)])
            await episode.reward(0)
            await episode.act([-abs(action - side)] * 2, deterministic=True)
            await episode.reward(-abs(action - side))
            await episode.end()
        await asyncio.sleep(0.01)

    async with Trainer(spaces, algorithm, model=Model(hidden=(32, 32)), seed=0) as trainer:
        stats = await with_traffic(trainer.run(steps=steps), visit, 32)
        actions, _ = await trainer.policy.action(SIDES, deterministic=True)
        assert balances(stats)
        assert balances(trainer.stats())
    np.testing.assert_allclose(actions, [0, 1], atol=0.3)


@pytest.mark.parametrize("trap", ["leaving", "delay"])
async def test_the_right_action_is_learned_when_the_other_ones_good_news_comes_first(trap):
    """Action 0 pays 3 at once, one time in five; action 1 pays 1, and is the better."""
    loop, late = asyncio.get_running_loop(), set()

    async def pay(episode, reward):
        await asyncio.sleep(1.5)
        await episode.reward(reward)

    async def visit(rng):
        episode = await trainer.start_episode(default_reward=0, **terms)
        try:
            action = await episode.act([0, 0])
            reward = 1 if action == 1 else 3 * (action == 0 and rng.random() < 0.2)
            if reward == 3 or (reward and trap == "leaving"):
                await episode.reward(reward)
                await episode.end()
            elif trap == "delay":
                await episode.end()
                late.add(loop.create_task(pay(episode, reward)))
        except asyncrl.EpisodeError as error:
            if "expired after 1.5 s" not in str(error):  # as it should if this process is held up
                raise
        await asyncio.sleep(0.005)

    terms = {"reward_wait": 60} if trap == "delay" else {"ttl": 1.5}
    algorithm = PPO(batch_size=256, learning_rate=0.003)
    async with Trainer(PAIR, algorithm, seed=0) as trainer:
        stats = await with_traffic(trainer.run(steps=8000), visit, 16)
        await asyncio.gather(*late)
        logits = (await trainer.policy.forward([0, 0])).parameters
    assert np.exp(logits[1]) / np.exp(logits).sum() > 0.8
    assert stats.dropped_steps == 0


@pytest.mark.parametrize("algorithm", [PPO(), IMPALA()], ids=["PPO", "IMPALA"])
def test_unsampled_actions_and_their_rewards_leave_the_policy_alone(make_checkpoint, algorithm):
    network, _ = make_checkpoint(PAIR.observation_space, Box(-np.inf, np.inf, (1,)))
    rng, ones = np.random.default_rng(0), np.ones(64, bool)
    rows, sampled = rng.normal(size=(64, 2)).astype("f"), torch.arange(64) % 2 == 0
    columns = {"observation": rows, "next_observation": rows, "terminated": ones, "first": ones}
    batch = batch_of(**columns, last=np.arange(64), longest=1, trained_steps=0, sampled=sampled)
    action, reward = torch.tensor(rows[:, :1]), torch.tensor(rows[:, 1]).double()

    def learned(action, reward):
        own, _ = make_checkpoint(PAIR.observation_space, Box(-np.inf, np.inf, (1,)))
        given = replace(batch, action=action, reward=reward, log_prob=-1.0 * sampled)
        replace(algorithm, max_grad_norm=1e9).update(own, given)
        return own.policy.actor.layers[0], own.critic.moments.mean

    before = copy.deepcopy(network.policy.actor.layers[0])
    policy, mean = learned(action, reward)
    other, shifted = learned(action.where(sampled[:, None], 1e4), reward.where(sampled, 50))
    assert not torch.equal(policy, before)
    torch.testing.assert_close(other, policy)
    assert shifted > mean + 10  # the critic does learn from them


async def test_low_traffic_leads_to_updates_and_episodes_outlast_a_restart(tmp_path, leftovers):
    left, options = leftovers(), {"run_dir": tmp_path, "limits": Limits(batch_wait=0.1)}
    async with Trainer(PAIR, **options) as trainer:
        episode = await trainer.start_episode(id="long")
        for step in range(4):
            await episode.act([0, step])
            await episode.reward(1)
        assert (await trainer.run(steps=3)).updates == 1
        await episode.act([0, 4])
        await episode.act([0, 5])
        await trainer.start_episode(id="trial", record=False)
    assert not episode.active
    with pytest.raises(asyncrl.UsageError, match="the next one has its episodes"):
        await episode.reward(1)
    assert not left()

    async with Trainer(PAIR, resume=True, **options) as trainer:
        stats = trainer.stats()
        assert (stats.steps, stats.pending_steps, stats.lost_steps) == (5, 2, 0)
        episode = await trainer.find_episode("long")
        assert episode.context.step == 5
        await episode.reward(10, step=4)
        await episode.reward(100)
        await episode.end()
        assert await trainer.abort_episodes() == 1
        stats = await trainer.run(steps=3)
    assert (stats.steps, stats.trained_steps, stats.mean_return) == (6, 6, 114)
    assert not (tmp_path / "episodes.msgpack").exists()


async def test_episodes_and_actors_feed_one_learner():
    decisions = 0

    async def visit(rng):
        nonlocal decisions
        async with trainer.episode(default_reward=0, reward_wait=0.01) as episode:
            await episode.act([0, 0, 0])
            decisions += 1

    async with Trainer(Counter, PPO(batch_size=256), actors=2, processes=1) as trainer:
        stats = await with_traffic(trainer.run(steps=5000), visit, 4)
        assert balances(stats)
        stepped = sum(actor.steps for actor in trainer.actor_stats())
        assert trainer.stats().steps == stepped + decisions
        assert 0 < stepped < stats.trained_steps  # so both kinds were trained on

    async with Trainer(PAIR) as trainer:
        for call in (trainer.scale(1), trainer.evaluate(), trainer.run(until_return=1)):
            with pytest.raises(SettingsError, match="needs an env"):
                await call


def test_one_wild_observation_does_not_swamp_the_normaliser_but_a_new_scale_is_followed():
    moments, rows = Moments(1), torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    moments.update(rows)
    moments.update(torch.cat([rows, torch.tensor([[1e30]])]))
    assert 1 < moments.variance < 2
    for _ in range(20):
        moments.update(1e6 * rows)
    assert moments.variance > 0.5e12


async def test_a_cancelled_opening_or_listen_leaves_things_as_they_were(tmp_path, monkeypatch):
    async with Trainer(PAIR, run_dir=tmp_path) as trainer:
        await trainer.start_episode(id="a")
        for turns in range(12):
            listening = asyncio.create_task(trainer.listen(f"ipc://{tmp_path}/s{turns}"))
            for _ in range(turns):
                await asyncio.sleep(0)
            listening.cancel()
            await asyncio.wait([listening])
            assert (tmp_path / f"s{turns}").exists() != listening.cancelled()

    monkeypatch.setattr(Ledger, "recover", lambda *_: opening.cancel())  # its last step
    opening = asyncio.create_task(Trainer(PAIR, run_dir=tmp_path, resume=True).__aenter__())
    await asyncio.wait([opening])
    assert opening.cancelled()
    assert (tmp_path / "episodes.msgpack").exists()
