"""What an application's calls come to, as the learner receives it."""

import asyncio
import math
import random
from collections import Counter

import msgpack
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from asyncrl import EpisodeError, Model, ObservationError, OverloadedError, SettingsError
from asyncrl.envs.actions import Actions
from asyncrl.episodes.order import FEW, HEAVIEST, PER_STRAGGLER, Order
from asyncrl.episodes.store import pack_episodes, unpack_episodes
from asyncrl.models.samplers import Dice, Sampler
from tests.desks import PAIR, bench_for
from tests.toys import Recall, has_own_form, until


@pytest.fixture
def policy(make_checkpoint):
    return make_checkpoint(PAIR.observation_space, PAIR.action_space)[1].policy


@pytest.mark.parametrize("alarm_rings", [False, True])
@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_the_wait_for_an_action_is_not_time_without_a_call(policy, alarm_rings, is_cancelled):
    async with bench_for(policy) as bench:
        episode = await bench.start_episode(ttl=5)
        acting = asyncio.create_task(episode.act([0, 0]))
        await asyncio.sleep(0)
        assert not acting.done()
        bench.books.epoch -= 12
        assert episode.active
        if alarm_rings:
            bench.wait(0)
        if is_cancelled:
            acting.cancel()
            await asyncio.wait([acting])
        else:
            await acting
        bench.wait(4)
        assert episode.active
        bench.wait(2)
        with pytest.raises(EpisodeError, match="expired after 5 s"):
            await episode.act([0, 0])


async def test_late_rewards_reach_their_own_decisions(policy):
    async with bench_for(policy) as bench:
        episode = await bench.start_episode(id="a", reward_wait=30)
        actions = [await episode.act([0, 0])]
        await episode.reward(1)
        await episode.reward(np.float32(2), final=False)
        actions += [await episode.act([0, step]) for step in (1, 2, 3)]
        assert episode.context.step == 3
        await episode.end([0, 4], truncated=True)
        assert not episode.active
        found = await bench.find_episode("a")
        await found.reward(5)
        await found.reward(4, step=0)
        await found.reward(8, step=1)
        with pytest.raises(EpisodeError, match="decision 0 of episode 'a' takes no more"):
            await found.reward(1, step=0)
        bench.wait(31)
        with pytest.raises(EpisodeError, match="waited 30 s"):
            await found.reward(1, step=2)
        with pytest.raises(EpisodeError, match="is over"):
            await bench.find_episode("a")
        steps = await bench.all_steps()
    assert (steps.reward.tolist(), steps.action.tolist()) == ([7, 8, 0, 5], actions)
    assert (steps.truncated.tolist(), steps.next_observation.tolist()) == ([True], [[0, 4]])
    assert list(bench.books.recent_returns) == [20]


@pytest.mark.parametrize("how", ["expiry", "leaving"])
@pytest.mark.parametrize("default", [None, -1])
async def test_an_episode_without_an_end_keeps_its_steps(policy, how, default, monkeypatch):
    async with bench_for(policy) as bench:
        monkeypatch.setattr(type(bench.books), "now", bench.books.now)  # so the calls take no time
        async with bench.episode(ttl=0.3, default_reward=default) as episode:
            for step in range(3):
                await episode.act([0, step])
                if step < 2:
                    await episode.reward(1)
            monkeypatch.undo()
            if how == "expiry":
                await until(lambda: bench.received)  # by its own timer
                with pytest.raises(EpisodeError, match=r"expired after 0\.3 s"):
                    await episode.act([0, 0])
        assert not episode.active
        steps = await bench.all_steps()
        await until(lambda: default is None or bench.closed)
    if default is None:
        assert (steps.reward.tolist(), steps.truncated.tolist()) == ([1, 1], [True])
        assert (steps.next_observation.tolist(), bench.books.drops) == ([[0, 2]], {"unresolved": 1})
    else:
        assert (steps.reward.tolist(), steps.terminated.tolist()) == ([1, 1, -1], [0, 0, 1])
        assert bench.closed == steps.stream.tolist()  # for windows that run on past a termination
    assert (bench.books.open, bench.books.holding, bench.books.held) == ({}, set(), 0)


async def test_misuse_changes_nothing(policy):
    async with bench_for(policy, open_episodes=2) as bench:
        episode, other = await bench.start_episode(id="a"), await bench.start_episode(record=False)
        await episode.act([0, 0])
        for error, message, call in [
            (ObservationError, "shape", lambda: episode.act([0, 0, 0])),
            (ObservationError, "not a batch", lambda: episode.act([[0, 0]])),
            (ObservationError, "not finite", lambda: episode.act([0, np.nan])),
            (ObservationError, "not finite", lambda: episode.end([0, np.inf])),
            (ObservationError, "masked=True", lambda: episode.act([0, 0], action_mask=[1, 1, 0])),
            (ObservationError, "finite number", lambda: episode.reward(np.nan)),
            (ObservationError, "finite number", lambda: episode.reward("1")),
            (ObservationError, "finite number", lambda: episode.reward(10**400)),
            (ObservationError, "outside Discrete", lambda: episode.override(3)),
            (EpisodeError, "has made 1 decisions", lambda: episode.reward(1, step=1)),
            (EpisodeError, "no decision", lambda: other.override(0)),
            (EpisodeError, "active already", lambda: bench.start_episode(id="a")),
            (SettingsError, "final observation", lambda: episode.end(truncated=True)),
            (SettingsError, "printable", lambda: bench.start_episode(id="a\n")),
            (SettingsError, "ttl", lambda: bench.start_episode(ttl=0)),
            (OverloadedError, "open_episodes", lambda: bench.start_episode()),
        ]:
            with pytest.raises(error, match=message):
                await call()
        both = await asyncio.gather(*map(other.act, [[0, 0]] * 2), return_exceptions=True)
        assert [isinstance(each, EpisodeError) for each in both] == [False, True]
        cancelled = asyncio.create_task(episode.act([9, 9]))
        await asyncio.sleep(0)
        cancelled.cancel()
        await episode.reward(1)
        await asyncio.wait([cancelled])
        await episode.end()
        with pytest.raises(EpisodeError, match="has ended"):
            await episode.act([0, 0])
        steps = await bench.all_steps()
    assert (steps.observation.tolist(), steps.reward.tolist()) == ([[0, 0]], [1])


async def test_greedy_and_overridden_decisions_have_no_log_probability(policy):
    async with bench_for(policy) as bench, bench.episode() as episode:
        for step in range(3):
            action = await episode.act([0, step], deterministic=step == 1)
            await episode.reward(0)
        await episode.override((action + 1) % 3)
        await episode.end()
        steps = await bench.all_steps()
    assert np.isnan(steps.log_prob).tolist() == [False, True, True]
    assert steps.action[2] == (action + 1) % 3


@pytest.mark.parametrize(
    "space",
    [
        Discrete(4, start=-2),
        MultiDiscrete([3, 3]),
        MultiDiscrete([2, 5], start=[1, 7]),
        Box(np.float32([-2, 5]), np.float32([6, 5])),
        Box(-np.inf, np.inf, ()),
        Tuple([Box(0, 9, (2,), np.int32), MultiBinary(2)]),
        Dict(b=Discrete(2), a=Box(0, 1, (1, 2))),
    ],
    ids=str,
)
def test_an_action_turns_back_into_a_sample_like_those_that_are_drawn(space):
    actions = Actions(space)
    drawn, _ = Dice(actions, Sampler(), 0).roll(np.zeros((20, actions.parameters), "f"), None)
    for row, action in enumerate(actions.from_samples(drawn)):
        sample = actions.to_sample(flat := actions.flatten(action))
        assert (sample.dtype, sample.shape) == (drawn.dtype, drawn.shape[1:])
        for name, again in actions.fields_of(sample[None]).items():
            np.testing.assert_allclose(again, flat[name], atol=1e-6)
        assert has_own_form(space, actions.nest(actions.fields_of(drawn[row:]), single=True))


async def test_an_episode_keeps_its_memory_and_masks_across_a_restart(make_checkpoint):
    env, model = Recall(), Model(memory="gru", memory_size=4)
    policy = make_checkpoint(env.observation_space, env.action_space, model, masked=True)[1].policy
    (observation, info), states = env.reset(seed=0), [policy.layout.initial_state]

    async def step(bench):
        nonlocal observation, info
        episode, mask = await bench.find_episode("a"), info["action_mask"]
        action = await episode.act(observation, action_mask=mask)
        states.append(policy.act(observation, state=states[-1], action_mask=mask)[1])
        observation, reward, *_, info = env.step(action)
        await episode.reward(reward)
        return episode

    async with bench_for(policy) as bench:
        await bench.start_episode(id="a")
        for _ in range(2):
            await step(bench)
        saved = msgpack.packb(pack_episodes(bench.desk))
    async with bench_for(policy) as bench:
        unpack_episodes(bench.desk, msgpack.unpackb(saved))
        await (await step(bench)).end(observation, truncated=True)
        steps = await bench.all_steps()
    fields = policy.layout.split(np.concatenate([steps.observation, steps.next_observation]))
    np.testing.assert_allclose(fields["state"], states, atol=1e-6)
    assert fields["action_mask"].sum(1).tolist() == [4, 4, 4, 0]


async def test_what_cannot_be_held_is_dropped_and_the_episode_goes_on(policy):
    async with bench_for(policy, held_steps=6) as bench, bench.episode() as episode:
        await bench.courier.pause(deliver=True)
        for step in range(20):
            if step == 15:
                bench.courier.resume()
                await bench.all_steps()
            await episode.act([0, step])
            await episode.reward(1)
            assert bench.books.held <= 6
        await episode.end()
        steps = await bench.all_steps()
    assert steps.observation[:, 1].tolist() == [*range(6), *range(15, 20)]
    assert steps.next_observation[steps.truncated, 1].tolist() == [6]
    assert (bench.books.drops, list(bench.books.recent_returns)) == ({"backlog": 9}, [20])


async def test_quick_outcomes_wait_for_slow_ones_but_not_for_one_idle_episode(policy):
    async def visit(buys):
        episode = await bench.start_episode(default_reward=0)
        await episode.act([0, 0])
        if buys:
            await episode.reward(1)
            await episode.end()

    async with bench_for(policy) as bench:
        for number in range(50):
            await visit(buys=number > 0)
        await until(lambda: bench.received == 49)
        for number in range(200):
            await visit(buys=number % 2)
        await until(lambda: bench.received > 49)
        await asyncio.sleep(0.1)
        assert bench.received == 49 + FEW - 1
        bench.wait(61)
        assert (await bench.all_steps()).reward.sum() == 49 + 100


@pytest.mark.parametrize("seed", range(5))
def test_the_order_passes_the_longest_run_with_few_enough_stragglers(seed):
    def are_rare(weights, first, end):
        run = list(zip(weights[first:end], is_open[first:end], strict=True))
        return sum(w for w, flag in run if flag) * PER_STRAGGLER <= sum(w for w, _ in run)

    rng, order, is_open, weights = random.Random(seed), Order(), [], []
    for _ in range(1000):
        if rng.random() < 0.52 or not any(is_open):
            weights.append(min(math.exp(surprise := rng.expovariate(0.5)), HEAVIEST))
            assert order.join(len(is_open), -surprise) == len(is_open)
            is_open.append(True)
            continue
        waiting = [serial for serial, flag in enumerate(is_open) if flag]
        is_open[serial := rng.choice(waiting)] = False
        order.settle(serial)
        first = order.passed
        ends, ones = range(first, len(is_open) + 1), [1] * len(is_open)
        end = max(
            e
            for e in ends
            if (are_rare(ones, first, e) and are_rare(weights, first, e)) or sum(is_open[:e]) <= FEW
        )
        assert order.advance() == list(range(first, end))


@pytest.mark.parametrize("whose", ["anyone's", "a rare action's"])
def test_idle_decisions_are_overtaken_unless_they_are_a_rare_actions_failures(whose):
    rng, order, passed = random.Random(0), Order(), 0
    for _ in range(10_000):
        is_rare = rng.random() < 0.03
        serial = order.join(None, math.log(0.03 if is_rare else 0.97))
        if rng.random() >= (0.024 if whose == "anyone's" else 0.8 * is_rare):
            order.settle(serial)
        passed += len(order.advance())
    assert passed > 9000 if whose == "anyone's" else passed < 2 * FEW / 0.024


@pytest.mark.parametrize("seed", range(8))
async def test_any_calls_and_restarts_deliver_each_kept_step_once_with_its_reward(policy, seed):
    """An observation is [episode, step]. `paid` has what the desk accepted for each."""
    rng, paid, made, saved = random.Random(seed), Counter(), Counter(), None
    parts, closed, drops, unresolved = [], [], Counter(), set()

    async def call(bench, number):
        if number not in made:
            await bench.start_episode(id=str(number), ttl=5, reward_wait=rng.choice([2, 9]))
            made[number] = 0
        episode, kind = await bench.find_episode(str(number)), rng.random()
        if kind < 0.5:
            await episode.act([number, made[number]])
            unresolved.discard((number, made[number] - 1))
            unresolved.add((number, made[number]))
            made[number] += 1
        elif kind < 0.93:
            step = max(made[number] - rng.choice([1, 1, 1, 2, 4]), 0)
            await episode.reward(reward := rng.randint(1, 9), step, final=rng.random() < 0.8)
            paid[number, step] += reward
        elif kind < 0.98:
            await episode.end([number, made[number]], truncated=rng.random() < 0.5)
            unresolved.discard((number, made[number] - 1))
        else:
            await episode.abort()

    for life in range(3):
        async with bench_for(policy, batch_wait=3) as bench:
            if saved:
                unpack_episodes(bench.desk, msgpack.unpackb(saved))
            for turn in range(400):
                try:
                    await call(bench, (400 * life + turn) // 40 + rng.randrange(5))
                except EpisodeError:
                    bench.wait(rng.random() / 3)
                if turn % 100 == 0:
                    await asyncio.sleep(0.02)
            if life == 2:
                bench.wait(20)
                await bench.all_steps()
                await until(lambda: not bench.books.ripe)
                assert (bench.books.open, bench.books.named, bench.books.holding) == ({}, {}, set())
            await bench.courier.pause(deliver=True)
            saved = msgpack.packb(pack_episodes(bench.desk))
        parts, closed, drops = parts + bench.parts, closed + bench.closed, drops + bench.books.drops

    seen = []
    for piece in (piece for part in parts for piece in part.pieces(at_terminations=False)):
        places = [tuple(row) for row in piece.observation.astype(int).tolist()]
        assert places[0][1] == piece.start[0]
        assert piece.reward.tolist() == [paid[place] for place in places]
        assert (piece.reached == piece.observation + np.array([0, 1])).all()
        seen += places
    every = {(number, step) for number, count in made.items() for step in range(count)}
    assert sorted(seen) == sorted(every - unresolved)
    assert drops == {"unresolved": len(unresolved)}


async def test_a_discarded_episode_keeps_only_what_had_gone(policy):
    async with bench_for(policy) as bench:
        episode = await bench.start_episode()
        for step in range(7):
            await episode.act([0, step])
            await episode.reward(1)
        await until(lambda: bench.received == 4)
        assert bench.desk.abort_all(discard=True) == 1
        await until(lambda: bench.closed)
        steps = await bench.all_steps()
    assert (len(steps), bench.closed) == (4, steps.stream.tolist())
    assert bench.books.drops == {"unresolved": 1, "discarded": 2}


@pytest.mark.parametrize("record", [True, False])
async def test_nothing_is_left_of_episodes_that_had_nothing_to_send(policy, record):
    async with bench_for(policy) as bench:
        await bench.courier.pause(deliver=True)
        for _ in range(50):
            async with bench.episode(record=record) as episode:
                await episode.act([0, 0])
        books = bench.books
        await until(lambda: books.order.passed == 50 * record)
        assert not any([books.open, books.ripe, books.holding, books.under_way])


async def test_an_unrecorded_episode_takes_late_rewards_like_any_other(policy):
    async with bench_for(policy) as bench, bench.episode(id="a", record=False) as episode:
        for _ in range(2):
            await episode.act([0, 0])
        assert not bench.books.under_way
        await episode.reward(1)
        await episode.end()
        await (await bench.find_episode("a")).reward(1, step=0)
        bench.wait(61)
        with pytest.raises(EpisodeError, match="no more rewards"):
            await episode.reward(1, step=0)
        assert not bench.books.open
