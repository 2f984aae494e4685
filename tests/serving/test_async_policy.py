import asyncio
import threading
import time
from copy import copy

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from asyncrl import (
    AsyncPolicy,
    ObservationError,
    OverloadedError,
    PolicyError,
    PolicyState,
    SettingsError,
    UsageError,
)
from asyncrl.models.checkpoint import write_atomically
from asyncrl.serving import async_policy

NEVER = 1000  # seconds


class Mirror:
    """Its logits are the observation times a weight. It fails on 13, and notes every batch."""

    observation_space = Box(-100, 100, (2,))
    action_space = Discrete(2)
    initial_state = None

    def __init__(self, during=lambda: None):
        self.weights = {"gain": np.ones(1, np.float32)}
        self.batches, self.threads, self.during = [], [], during

    def forward(self, observations, state):
        self.batches.append(len(observations))
        self.threads.append(threading.current_thread())
        self.during()
        if (observations == 13).any():
            raise ArithmeticError("unlucky")
        return observations * self.weights["gain"], None if state is None else state + 1

    def with_weights(self, weights):
        policy = copy(self)
        policy.weights = weights
        return policy


async def test_concurrent_requests_share_batches_and_get_their_own_rows():
    mirror = Mirror()
    server = AsyncPolicy(mirror, autobatch_size=8)
    inputs = [np.full((rows, 2), -i) if rows else [-i, -i] for i, rows in enumerate([0, 3, 4] * 2)]
    inputs.append(np.full((20, 2), 7))
    results = await asyncio.gather(*map(server.forward, inputs))
    for given, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result.parameters, np.float32(given), strict=True)
    assert mirror.batches == [8, 8, 20]


async def test_one_batch_mixes_greedy_sampled_and_forward_requests():
    mirror = Mirror()
    server = AsyncPolicy(mirror, 1000, max_wait=NEVER, seed=0)
    server.increment_agents(3)
    rows = np.tile([0, 0.1], (200, 1))
    greedy, sampled, _ = await asyncio.gather(
        server.action(rows, deterministic=True), server.action(rows), server.forward(rows)
    )
    assert mirror.batches == [600]
    assert greedy.action.mean() == 1
    assert 0.4 < sampled.action.mean() < 0.65
    expected = 0.1 * sampled.action - np.logaddexp(0, 0.1)
    np.testing.assert_allclose(sampled.context.log_prob, expected, atol=1e-6)


async def test_a_batch_waits_for_registered_agents_until_one_leaves():
    server = AsyncPolicy(Mirror(), max_wait=NEVER)
    server.increment_agents(2)
    request = asyncio.ensure_future(server.action([0, 50]))
    assert not (await asyncio.wait([request], timeout=0.05))[0]
    server.decrement_agents(1)
    assert (await request).action == 1
    with pytest.raises(UsageError, match="1 are registered"):
        server.decrement_agents(2)


async def test_a_full_batch_does_not_wait():
    server = AsyncPolicy(Mirror(), autobatch_size=2, max_wait=NEVER)
    server.increment_agents(10)
    decisions = await asyncio.gather(server.action([50, 0]), server.action([0, 50]))
    assert [decision.action for decision in decisions] == [0, 1]


def test_a_dead_agent_stalls_nobody(run_loop):
    async def main():
        server = AsyncPolicy(Mirror())
        server.increment_agents(2)
        return [(await server.action([0, 50])).action for _ in range(3)]

    assert run_loop(main()) == [1, 1, 1]


async def test_errors_reach_only_their_callers():
    server = AsyncPolicy(Mirror())
    good, unlucky, malformed = await asyncio.gather(
        server.action([0, 50]), server.action([13, 0]), server.action([1]), return_exceptions=True
    )
    assert good.action == 1
    assert isinstance(unlucky, PolicyError)
    assert isinstance(unlucky.__cause__, ArithmeticError)
    assert isinstance(malformed, ObservationError)
    assert (await server.action([50, 0])).action == 0


@pytest.mark.parametrize("turns", range(4))
async def test_a_cancelled_caller_disturbs_no_one(turns, leftovers):
    left = leftovers()
    server = AsyncPolicy(Mirror(during=lambda: time.sleep(0.01)))
    requests = [asyncio.ensure_future(server.forward([i, i])) for i in range(3)]
    for _ in range(turns):
        await asyncio.sleep(0)
    requests[1].cancel()
    first, _, third = await asyncio.gather(*requests, return_exceptions=True)
    assert (first.parameters[0], third.parameters[0], requests[1].cancelled()) == (0, 2, True)
    assert not left()


async def test_observations_are_copied_on_receipt():
    server, observation = AsyncPolicy(Mirror()), np.float32([1, 2])
    request = asyncio.ensure_future(server.forward(observation))
    await asyncio.sleep(0)
    observation[:] = 0
    assert (await request).parameters.tolist() == [1, 2]


async def test_slow_forward_passes_leave_the_loop_and_quick_ones_do_not():
    slow, quick = Mirror(during=lambda: time.sleep(0.005)), Mirror()
    for mirror in (slow, quick):
        server = AsyncPolicy(mirror)
        for _ in range(10):
            await server.action([0, 0])
    assert threading.current_thread() not in slow.threads
    assert quick.threads[-1] is threading.current_thread()


async def test_weights_never_change_during_a_batch():
    started, release = threading.Event(), threading.Event()
    server = AsyncPolicy(Mirror(during=lambda: (started.set(), release.wait())))
    request = asyncio.ensure_future(server.forward([1, 1]))
    await asyncio.to_thread(started.wait)
    await server.update(PolicyState({"gain": np.float32([5])}, version=9))
    release.set()
    old, new = await request, await server.forward([1, 1])
    assert (old.parameters[0], old.version, new.parameters[0], new.version) == (1, 0, 5, 9)


async def test_snapshots_are_copies_and_bad_weights_change_nothing():
    server = AsyncPolicy(Mirror())
    (await server.state()).weights["gain"][:] = 0
    for weights in ({}, {"gain": np.ones(2)}, {"gain": np.array([np.nan])}):
        with pytest.raises(SettingsError, match="gain"):
            await server.update(PolicyState(weights, 1))
    assert (await server.forward([1, 1])).parameters[0] == 1


async def test_recurrent_state_goes_in_and_comes_back():
    mirror = Mirror()
    mirror.initial_state = np.zeros(3)
    server = AsyncPolicy(mirror)
    fresh, resumed, many = await asyncio.gather(
        server.action([0, 0]),
        server.action([0, 0], state=np.full(3, 5.0)),
        server.action(np.zeros((2, 2)), state=np.array([[10.0] * 3, [20.0] * 3])),
    )
    assert fresh.context.state.tolist() == [1, 1, 1]
    assert resumed.context.state.tolist() == [6, 6, 6]
    assert many.context.state[:, 0].tolist() == [11, 21]
    with pytest.raises(ObservationError, match="state has shape"):
        await server.action([0, 0], state=np.zeros(2))


async def test_load_record_takes_only_a_checkpoint_that_fits(make_checkpoint, tmp_path):
    box = Box(-1, 1, (3,))
    first, second = (make_checkpoint(box, Discrete(2), seed=seed)[1] for seed in (1, 2))
    write_atomically(tmp_path / "second", second.to_bytes())
    write_atomically(tmp_path / "other", make_checkpoint(box, Discrete(2, start=1))[1].to_bytes())
    server = AsyncPolicy(first.policy)
    await server.load_record(tmp_path / "second")
    with pytest.raises(SettingsError, match="start=1"):
        await server.load_record(tmp_path / "other")
    result = await server.forward(np.ones((1, 3)))
    assert result.version == 2
    expected, _ = second.policy.forward({"observation": np.ones((1, 3), np.float32)})
    np.testing.assert_allclose(result.parameters, expected)


def test_a_server_outlives_a_loop_that_ended_with_a_caller_waiting():
    server = AsyncPolicy(Mirror(), max_wait=0.1)
    server.increment_agents(2)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(server.action([0, 0]), 0.001))
    assert asyncio.run(server.action([0, 50])).action == 1


async def test_concurrent_updates_take_effect_in_order():
    server = AsyncPolicy(Mirror())
    await asyncio.gather(*(server.update(PolicyState({"gain": [v]}, v)) for v in range(20)))
    assert (await server.state()).version == 19


async def test_the_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(async_policy, "MAX_WAITING_REQUESTS", 5)
    server = AsyncPolicy(Mirror())
    requests = [server.action([0, 0]) for _ in range(7)]
    results = await asyncio.gather(*requests, return_exceptions=True)
    assert [isinstance(result, OverloadedError) for result in results] == [False] * 5 + [True] * 2
