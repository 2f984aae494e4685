"""Every kind of env, through real actors and sockets, to the segments that a learner receives."""

import asyncio
import random
from collections import defaultdict
from contextlib import asynccontextmanager, closing

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from asyncrl import EnvError, threaded
from asyncrl.acting.config import CrewConfig
from asyncrl.acting.env_crew import EnvCrew
from asyncrl.envs.probe import probe
from asyncrl.tasks import task_group
from asyncrl.wire.connection import Route
from asyncrl.wire.hub import Hub
from asyncrl.wire.segments import Segments
from asyncrl.wire.socket import Socket
from asyncrl.wire.weights import PolicyState
from tests.toys import Census, Counter, Faulty, Slow, until

LENGTH = 5  # of a Counter's episodes


class Sink:
    """The learner's end of the wire, which keeps what it gets and grants what it is told to."""

    def __init__(self, socket):
        self.socket, self.parts = socket, []
        self.hub = Hub(socket.send, self.parts.append)
        self.allowance, self.rollout_length = 10**9, 4

    @property
    def steps(self):
        return sum(map(len, self.parts))

    def exchange(self):
        self.socket.drain(self.hub.receive)
        self.hub.answer(min(self.allowance - self.steps, 200), self.rollout_length)


@pytest.fixture
def crew_on(make_checkpoint):
    @asynccontextmanager
    async def open_crew(factory, width=1, grace=5):
        source = await probe(factory)
        _, checkpoint = make_checkpoint(Counter.observation_space, Counter.action_space)
        width = source.size or width
        config = CrewConfig(source, checkpoint.model, width, 100, index=0, crews=1, grace=grace)
        with closing(Socket.bind("tcp://127.0.0.1:*")) as socket:
            sink = Sink(socket)
            sink.hub.publish(PolicyState(checkpoint.policy.weights, 0))
            async with task_group() as group, EnvCrew.open(config) as crew:
                group.start_soon(socket.read, sink.exchange)
                await crew.connect(Route(socket.address), b"crew")
                await crew.resume()
                yield crew, sink
                group.cancel_scope.cancel()

    return open_crew


def check_streams(sink):
    """Hold each segment against what a Counter must have done. Returns the steps per stream."""
    segments, seen = Segments.join(sink.parts), defaultdict(int)
    for i, end in enumerate(segments.length.cumsum()):
        rows, stream = slice(end - segments.length[i], end), segments.stream[i]
        assert segments.start[i] == seen[stream]
        index = seen[stream] + np.arange(segments.length[i])
        seen[stream] += segments.length[i]
        expected = np.stack([np.full(len(index), 100 + stream), index, index % LENGTH], axis=1)
        np.testing.assert_array_equal(segments.observation[rows], expected)
        np.testing.assert_array_equal(segments.reward[rows], index + 1)
        phase = (index + 1) % (2 * LENGTH)
        np.testing.assert_array_equal(segments.terminated[rows], phase == LENGTH)
        assert not (phase[:-1] == 0).any(), "a truncation must end its segment"
        assert segments.truncated[i] or phase[-1] != 0
        np.testing.assert_array_equal(segments.next_observation[i], expected[-1] + [0, 1, 1])
    return seen


def vector(mode):
    return lambda census: SyncVectorEnv([lambda: Counter(census)] * 3, False, autoreset_mode=mode)


def jittery(census):
    return Slow(Counter(census), lambda: asyncio.sleep(random.choice([0, 0.001, 0.003])))


KINDS = {
    "sync": (Counter, 1),
    "three per actor": (Counter, 3),
    "async": (jittery, 1),
    **{mode.value: (vector(mode), 3) for mode in AutoresetMode},
}


@pytest.mark.parametrize("in_threads", [False, True], ids=["direct", "threaded"])
@pytest.mark.parametrize("kind", KINDS)
async def test_every_step_arrives_once_and_intact(crew_on, kind, in_threads):
    make, width = KINDS[kind]
    censuses, rng = [], random.Random(0)

    def factory():
        censuses.append(Census())
        return make(censuses[-1])

    if in_threads and kind != "async":
        factory, width = threaded(factory), 1
    async with crew_on(factory, width) as (crew, sink):
        for actors in (2, 7, 1, 0, 4):
            await crew.scale(actors)
            sink.rollout_length = rng.choice([1, 3, 4, 16])
            goal = sink.steps + 60 * actors
            await until(lambda goal=goal: sink.steps >= goal)
        await crew.scale(0)
        report = await crew.pause(deliver=True)
    steps = sum(census.steps for census in censuses)
    assert sum(check_streams(sink).values()) == report.steps == steps
    assert report.pending_steps == 0
    assert all(census.built == census.closed for census in censuses)
    seeds = [seed for census in censuses for seed in census.seeds]
    assert len(seeds) == len(set(seeds))


async def test_a_stuck_step_is_cancelled_uncounted_and_its_episode_truncated(crew_on):
    census = Census()

    def make():
        return Slow(Counter(census), lambda: asyncio.sleep(0 if census.steps < 3 else 1000))

    async with crew_on(make, grace=0.05) as (crew, sink):
        await crew.scale(1)
        await until(lambda: census.steps == 3)
        await crew.scale(0)
        assert (await crew.pause(deliver=True)).steps == 3
    assert check_streams(sink) == {0: 3}
    assert sink.parts[0].truncated.tolist() == [True]
    assert census.closed == census.built


async def test_a_slow_env_holds_up_no_other(crew_on):
    waits = iter([0, 1000, 0, 0])

    def make():
        wait = next(waits)
        return Slow(Counter(), lambda: asyncio.sleep(wait))

    async with crew_on(make) as (crew, sink):
        await crew.scale(3)
        await until(lambda: sink.steps > 500)
    assert set(check_streams(sink)) == {1, 2}


async def test_without_credit_actors_wait(crew_on):
    census = Census()
    async with crew_on(lambda: Counter(census), width=2) as (crew, sink):
        sink.allowance = 100
        await crew.scale(2)
        await until(lambda: sink.steps >= 100)
        await asyncio.sleep(0.3)  # in which thousands of steps would fit
        assert census.steps <= 100 + 2 * 4 * sink.rollout_length
        sink.allowance = 1000
        await until(lambda: sink.steps >= 1000)
        assert (await crew.report()).blocked_seconds > 0.2


@pytest.mark.parametrize(
    ("fault", "dropped"),
    [(lambda *_: 1 / 0, 0), (lambda observation, _, *rest: (observation, np.nan, *rest), 1)],
    ids=["raises", "nan"],
)
async def test_a_fault_keeps_the_steps_before_it_as_a_truncation(crew_on, fault, dropped):
    async with crew_on(lambda: Faulty(fault, at=4)) as (crew, sink):
        with pytest.raises(EnvError):  # noqa: PT012 - whichever of the two hears of it first
            await crew.scale(1)
            await crew.wait_for_fault()
        report = await crew.pause(deliver=True)
    assert check_streams(sink) == {0: 3}
    assert sink.parts[0].truncated.tolist() == [True]
    assert (report.steps, report.drop_reasons["unusable"]) == (3 + dropped, dropped)
