"""Finding the fewest actors that keep the learner fed."""

import math
from collections.abc import Awaitable, Callable, Generator
from typing import NamedTuple, NoReturn

import anyio

from asyncrl.reporting.stats import Stats
from asyncrl.settings import Settings

FACTOR = 1.5  # of one change
WORTHWHILE = 1.15  # what that many more actors must multiply the rate by
DRIFT = 1.25  # a change in the rate that shows that the envs have changed
BLOCKED = 0.25  # a share of the time spent waiting for the learner, from which it has too many
STEADY_READINGS = 30  # after which it tries fewer anyway
LEAST_STEPS_PER_ENV = 3  # in a reading


class Reading(NamedTuple):
    rate: float  # steps per second
    blocked: float


def search(actors: int, minimum: int, maximum: int) -> Generator[int, Reading, NoReturn]:
    """Yields an actor count, and is sent what that gave."""
    actors = min(max(actors, minimum), maximum)
    now = yield actors
    while True:
        has_grown = False
        while actors < maximum and now.blocked < BLOCKED:
            more = min(math.ceil(actors * FACTOR), maximum)
            if not _pays(actors, now, more, then := (yield more)):
                break
            actors, now, has_grown = more, then, True
        while actors > minimum and not has_grown:
            fewer = max(int(actors / FACTOR), minimum)
            if _pays(fewer, then := (yield fewer), actors, now):
                break
            actors, now = fewer, then
        settled = now = yield actors
        for _ in range(STEADY_READINGS):
            now = yield actors
            has_drifted = not settled.rate / DRIFT <= now.rate <= settled.rate * DRIFT
            if has_drifted or now.blocked > settled.blocked + BLOCKED:
                break


def _pays(fewer: int, low: Reading, more: int, high: Reading) -> bool:
    """Actors that add no steps only make each step older when it is trained on."""
    return high.rate > low.rate * math.pow(WORTHWHILE, math.log(more / fewer, FACTOR))


async def autoscale(
    scale: Callable[[int], Awaitable[None]],
    stats: Callable[[], Stats],
    settings: Callable[[], Settings],
    bounds: tuple[int, int],
    interval: float,
) -> NoReturn:
    counts = search(settings().actors, *bounds)
    actors = next(counts)
    while True:
        if actors != settings().actors:
            await scale(actors)
            await _read(stats, interval / 2, 0)  # the credit in hand distorts the first moments
        least = LEAST_STEPS_PER_ENV * settings().envs_per_actor * settings().actors
        actors = counts.send(await _read(stats, interval, least))


async def _read(stats: Callable[[], Stats], seconds: float, steps: int) -> Reading:
    """Over at least this much of a run's time, and this many steps."""
    before = after = stats()
    while after.seconds < before.seconds + seconds or after.steps < before.steps + steps:
        await anyio.sleep(seconds / 10)
        after = stats()
    elapsed = after.seconds - before.seconds
    blocked = after.blocked_seconds - before.blocked_seconds
    return Reading((after.steps - before.steps) / elapsed, blocked / elapsed)
