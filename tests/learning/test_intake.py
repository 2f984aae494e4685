"""Whole episodes and windows, against cutting each stream by hand."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from asyncrl import PPO, Limits, SettingsError, SlidingWindows, Trainer, WholeEpisodes
from asyncrl.learning.intake import WindowedIntake
from asyncrl.wire.segments import Segments
from tests.toys import Counter, balances

STEPS = 60


def literal_windows(ends, view):
    """`ends` says of each step whether it terminated (1) or was truncated (2)."""
    stops = [i + 1 for i, end in enumerate(ends) if end > view.across_episodes or i == STEPS - 1]
    for begin, stop in zip([0, *stops], stops, strict=False):
        for first in range(begin, stop, view.interval):
            yield list(range(first, min(first + view.length, stop)))
            if first + view.length >= stop:
                break


def segments_of(stream, ends, rng):
    first = 0
    for last in range(STEPS):
        if ends[last] == 2 or last == STEPS - 1 or rng.random() < 0.2:
            index, one = np.arange(first, last + 1), np.ones(1, int)
            yield Segments(
                *(index, index, index, index, index, ends[index] == 1),
                *(stream * one, first * one, len(index) * one, ends[index[-1:]] == 2),
                next_observation=index[-1:] + 1,
            )
            first = last + 1


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "view", [WholeEpisodes(), WholeEpisodes(5), SlidingWindows(6, 2), SlidingWindows(7, 3, True)]
)
def test_windows_are_the_literal_ones_and_each_step_is_counted_once(view, seed):
    rng, intake = random.Random(seed), WindowedIntake(view)
    ends = [np.array(rng.choices([0, 1, 2], [20, 2, 1], k=STEPS)) for _ in range(3)]
    waiting = [list(segments_of(stream, own, rng)) for stream, own in enumerate(ends)]
    while any(waiting):
        intake.put(Segments.join([own.pop(0) for own in waiting if own]))
    intake.close(np.arange(3))
    windows, counted = [[], [], []], 0
    while intake.ready:
        taken, new = intake.take(min(intake.ready, 10))
        counted += new
        for piece in taken.pieces(at_terminations=False):
            index, own = piece.observation, ends[piece.stream[0]]
            windows[piece.stream[0]].append(index.tolist())
            assert (piece.start[0], piece.next_observation[0]) == (index[0], index[-1] + 1)
            assert piece.terminated.tolist() == (own[index] == 1).tolist()
    assert windows == [list(literal_windows(own, view)) for own in ends]
    assert (counted, intake.steps) == (3 * STEPS, 0)


def test_windows_that_would_skip_steps_are_refused():
    with pytest.raises(SettingsError, match="skip steps"):
        SlidingWindows(4, 5)


@dataclass(frozen=True, kw_only=True)
class Episodic(PPO):
    def plan(self, envs, model):
        return replace(super().plan(envs, model), view=WholeEpisodes())

    def update(self, network, batch):
        starts = batch.observation[batch.first, 2]
        assert not starts.any()
        return {"length": batch.reward.mean(), **super().update(network, batch)}


def episode_lengths(steps):
    return replace(steps, reward=steps.length.repeat(steps.length))


async def test_an_algorithm_gets_transformed_whole_episodes_and_leavers_lose_nothing():
    algorithm = Episodic(rollout_length=1, batch_size=40, transform=episode_lengths)
    options = {"actors": 4, "processes": 0, "limits": Limits(batch_wait=0.05)}
    async with Trainer(lambda: Counter(length=7), algorithm, **options) as trainer:
        stats = await trainer.run(steps=400)
        assert (stats.metrics["length"], balances(stats)) == (7, True)
        await trainer.scale(0)
        async with trainer.episode(default_reward=0, reward_wait=0.01) as episode:
            await episode.act([0, 0, 0])  # which makes the learner take short batches too
        while (stats := await trainer.run(seconds=0.3)).pending_steps > 1:
            assert stats.seconds < 10
        assert balances(stats)
