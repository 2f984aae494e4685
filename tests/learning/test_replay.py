"""The buffer against a literal one: a list of the newest steps, each with whole observations."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl import CheckpointError, Model, SettingsError
from asyncrl.envs.spaces import Spaces
from asyncrl.learning import frames, memory
from asyncrl.learning.priorities import Priorities
from asyncrl.learning.replay import Replay
from asyncrl.learning.replay_file import read_replay, write_replay
from asyncrl.learning.transitions import n_step_transitions
from asyncrl.wire.segments import SegmentQueue, Segments
from tests.batches import pack

PLENTY = 1 << 30
SPACES = {
    "Discrete": Discrete(1000),
    "vector": Box(0, 1, (3,), np.float64),
    "stack first": Box(0, 255, (4, 8, 8), np.uint8),
    "stack last": Box(0, 1, (5, 6, 2)),
    "colour stack": Box(0, 255, (9, 8, 8), np.uint8),
    "nested": Dict(
        a=MultiBinary(3),
        eye=Box(0, 255, (3, 9, 9), np.uint8),
        seen=Sequence(Discrete(5)),
        touch=Box(0, 1, (2, 20)),
    ),
}
SHIFTS = {
    (4, 8, 8): (0, 1),
    (5, 6, 2): (2, 1),
    (9, 8, 8): (0, 3),
    (3, 9, 9): (0, 1),
    (2, 20): (0, 1),
}


def layout_of(space):
    return Model(max_items=64).layout(Spaces(space, Discrete(2)))


def following(space, observation):
    """A new observation, whose stacks have moved on by a frame."""
    if isinstance(space, Dict):
        return {key: following(space[key], observation[key]) for key in space}
    if space.shape not in SHIFTS:
        return space.sample()
    axis, shift = SHIFTS[space.shape]
    both = np.concatenate([observation, space.sample()], axis)
    return both.take(range(shift, shift + space.shape[axis]), axis)


@dataclass(eq=False)
class Step:
    number: int  # which is also its action
    observation: np.ndarray
    reward: float
    terminated: bool
    reached: np.ndarray
    next: "Step | None" = None  # in its episode


class World:
    """Streams that take turns at random, end episodes both ways, and leave at any step."""

    def __init__(self, space, seed, streams=3, ends=0.1, glitches=0.1):
        self.space, self.layout, self.rng = space, layout_of(space), np.random.default_rng(seed)
        self.ends, self.glitches = ends, glitches
        space.seed(seed)
        self.steps, self.queue, self.hired = [], SegmentQueue(), 0
        self.streams = [self.hire() for _ in range(streams)]

    def hire(self):
        self.hired += 1
        return {"id": self.hired, "index": 0, "observation": self.space.sample(), "last": None}

    def take(self, count):
        while self.queue.steps < count:
            self.play()
        return self.queue.take(count)

    def play(self):
        rng, place = self.rng, self.rng.integers(len(self.streams))
        stream, run, truncated = self.streams[place], [], False
        for _ in range(rng.integers(1, 7)):
            seen = stream["observation"]
            after = (
                self.space.sample() if rng.random() < self.glitches else following(self.space, seen)
            )
            terminated = rng.random() < self.ends
            truncated = not terminated and rng.random() < self.ends
            rows = pack(self.layout, [seen, after])
            step = Step(len(self.steps), rows[0], float(rng.integers(-9, 9)), terminated, rows[1])
            if stream["last"] is not None:
                stream["last"].next = step
            self.steps.append(step)
            run.append(step)
            is_over = terminated or truncated
            stream["last"] = None if is_over else step
            stream["observation"] = self.space.sample() if is_over else after
            if truncated:
                break
        if rng.random() < self.ends:  # it leaves, with a mark or, at a segment's end, with none
            self.streams[place] = self.hire()
            truncated = truncated or (rng.random() < 0.5 and not terminated)
        self.queue.put(
            Segments(
                observation=np.array([step.observation for step in run]),
                action=np.array([step.number for step in run]),
                log_prob=np.zeros(len(run)),
                version=np.zeros(len(run)),
                reward=np.array([step.reward for step in run]),
                terminated=np.array([step.terminated for step in run]),
                stream=np.array([stream["id"]]),
                start=np.array([stream["index"]]),
                length=np.array([len(run)]),
                truncated=np.array([truncated]),
                next_observation=np.array([run[-1].reached]),
            )
        )
        stream["index"] += len(run)


def assert_holds(replay, held, n, gamma=0.9):
    """It has exactly these steps, and each gives the n-step transition that a loop would."""
    windows = replay.windows(np.arange(len(replay)), n)
    made = n_step_transitions(windows, gamma)
    by_number = {step.number: step for step in held}
    assert sorted(made.action) == sorted(by_number)
    for row, number in enumerate(made.action):
        run = [by_number[number]]
        while len(run) < n and run[-1].next is not None and run[-1].next.number in by_number:
            run.append(run[-1].next)
        assert windows.action[row, : len(run)].tolist() == [step.number for step in run]
        assert made.reward[row] == pytest.approx(
            sum(gamma**i * step.reward for i, step in enumerate(run))
        )
        assert np.array_equal(made.observation[row], run[0].observation)
        if run[-1].terminated:
            assert made.discount[row] == 0
        else:
            assert made.discount[row] == pytest.approx(gamma ** len(run))
            assert np.array_equal(made.next_observation[row], run[-1].reached)


@pytest.mark.parametrize("kind", SPACES)
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 1 << 30),
    capacity=st.integers(1, 30),
    n=st.integers(1, 6),
    sizes=st.lists(st.integers(1, 35), min_size=3, max_size=6),
)
def test_n_step_transitions_are_the_literal_ones(kind, seed, capacity, n, sizes):
    world = World(SPACES[kind], seed)
    replay, added = Replay(world.layout, capacity, None, PLENTY, 0), 0
    for size in sizes:
        replay.add(world.take(size))
        added += size
        assert_holds(replay, world.steps[:added][-capacity:], n)


@pytest.mark.parametrize("kind", ["vector", "stack first", "stack last", "colour stack"])
def test_each_frame_is_stored_once_however_long_it_runs(kind):
    world = World(SPACES[kind], 0, ends=0.002, glitches=0)
    replay = Replay(world.layout, 400, None, PLENTY, 0)
    for _ in range(40):
        replay.add(world.take(50))
    axis, shift = SHIFTS.get(world.space.shape, (0, 3))
    new_bytes = world.layout.bytes * shift / world.space.shape[axis]
    assert 400 * new_bytes <= sum(part.bytes for part in replay.frames) < 440 * new_bytes


def test_streams_that_leave_are_forgotten():
    world = World(SPACES["Discrete"], 0, ends=0.3)
    replay = Replay(world.layout, 20, None, PLENTY, 0)
    for _ in range(100):
        replay.add(world.take(20))
    assert world.hired > 200
    assert len(replay._tips) <= 20


def test_a_buffer_that_cannot_fit_is_refused_and_a_million_atari_steps_fit_in_8_gb():
    layout = layout_of(Box(0, 255, (4, 84, 84), np.uint8))
    Replay(layout, 1_000_000, 0.6, 8_000_000_000, 0)
    with pytest.raises(SettingsError, match=r"needs at least 14\.2 GB.*lower buffer_size"):
        Replay(layout, 2_000_000, None, 8_000_000_000, 0)
    with pytest.raises(SettingsError, match="lower buffer_size"):
        Replay(layout, 10**18, None, 8_000_000_000, 0)


def test_pictures_that_prove_not_to_be_stacks_are_refused_at_their_first_steps():
    world = World(SPACES["stack first"], 0, glitches=1)
    replay = Replay(world.layout, 10_000, None, 2_000_000, 0)
    with pytest.raises(SettingsError, match="lower buffer_size"):
        replay.add(world.take(20))
    assert_holds(replay, world.steps[:20], 2)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "held"),
    [
        ("0::/job/task", "job", "memory.max", "anon"),
        ("4:memory:/job/task", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_cgroups_limit_counts_as_the_memory(line, folder, limit, held, tmp_path, monkeypatch):
    (tmp_path / folder / "task").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    for group, most in ((tmp_path / folder, "5000"), (tmp_path / folder / "task", "max")):
        (group / limit).write_text(f"{most}\n")
        (group / "memory.stat").write_text(f"file 3000\n{held} 1000\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.free_bytes() == 4000


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 1 << 30), capacity=st.integers(1, 3000))
def test_the_tree_finds_what_a_running_sum_finds(seed, capacity):
    rng, tree, literal = np.random.default_rng(seed), Priorities(capacity, 1), np.zeros(capacity)
    for _ in range(4):
        places = rng.permutation(capacity)[: rng.integers(1, 200)]
        literal[places] = 10 ** rng.uniform(-3, 6, len(places))
        tree.set(places, literal[places])
        fractions = rng.random(100)
        sums = literal.cumsum()
        assert np.array_equal(
            tree.find(fractions), sums.searchsorted(fractions * sums[-1], "right")
        )
        assert literal[tree.find(np.array([0, 1 - 1e-16, 1]))].all()


@pytest.mark.parametrize("seed", range(3))
def test_steps_are_drawn_by_priority_and_new_ones_get_the_highest(seed):
    world, rng = World(SPACES["Discrete"], seed), np.random.default_rng(seed)
    replay, literal, highest = Replay(world.layout, 40, 0.5, PLENTY, seed), {}, 1
    for added in range(15, 120, 15):
        replay.add(world.take(15))
        literal = {n: literal.get(n, highest) for n in range(max(added - 40, 0), added)}
        places = replay.sample(500, 64).ravel()
        counts = Counter(replay.windows(places, 1).action[:, 0].tolist())
        assert counts.keys() <= literal.keys()
        for number, priority in literal.items():
            chance = priority / sum(literal.values())
            assert counts[number] / len(places) == pytest.approx(chance, abs=0.002)

        places = np.unique(places[:10])
        errors = rng.normal(0, 10, len(places))
        replay.priorities.set_errors(places, errors)
        for number, error in zip(replay.windows(places, 1).action[:, 0], errors, strict=True):
            literal[number] = (abs(error) + abs(errors).mean() / 100) ** 0.5
            highest = max(highest, literal[number])


@pytest.mark.parametrize("kind", ["Discrete", "nested"])
@pytest.mark.parametrize("capacity", [7, 50, 200])
def test_a_saved_buffer_goes_on_in_one_of_any_size(kind, capacity, tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "BLOCK_BYTES", 200)
    world = World(SPACES[kind], 1)
    replay = Replay(world.layout, 50, 0.6, PLENTY, 0)
    for _ in range(3):
        replay.add(world.take(40))
    places = np.arange(50)
    replay.priorities.set(places, replay.windows(places, 1).action[:, 0])
    replay.priorities.highest = 300
    write_replay(replay, tmp_path / "replay.npz", "now")

    loaded = Replay(world.layout, capacity, 0.6, PLENTY, 0)
    read_replay(loaded, tmp_path / "replay.npz", "later")
    assert len(loaded) == 0
    read_replay(loaded, tmp_path / "replay.npz", "now")
    held = world.steps[70:120][-capacity:]
    assert_holds(loaded, held, 4)
    expected = [step.number for step in held]
    assert loaded.priorities.of_places[: len(held)] == pytest.approx(expected)
    assert loaded.priorities.highest == 300

    world = World(SPACES[kind], 2)  # whose streams have the same ids
    world.steps = [None] * 1000
    loaded.add(world.take(30))
    assert_holds(loaded, (held + world.steps[1000:1030])[-capacity:], 4)


@pytest.mark.parametrize("harm", ["emptied", "cut", "flipped"])
def test_a_damaged_file_is_named(harm, tmp_path):
    world, path = World(SPACES["stack first"], 0), tmp_path / "replay.npz"
    replay = Replay(world.layout, 200, None, PLENTY, 0)
    replay.add(world.take(200))
    write_replay(replay, path, "now")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data[: {"emptied": 0, "cut": -100, "flipped": None}[harm]])
    with pytest.raises(CheckpointError, match=r"replay\.npz is damaged.*warm up again"):
        read_replay(Replay(world.layout, 200, None, PLENTY, 0), path, "now")
