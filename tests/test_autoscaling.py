import asyncio
import random

import pytest

from asyncrl import PPO, Trainer
from asyncrl.autoscaling import FACTOR, STEADY_READINGS, Reading, search
from tests.toys import Counter, Slow, until

CAPACITY = 10_000  # steps per second


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("bound_by", ["the learner", "the actors' loop"])
def test_it_finds_the_count_that_just_fills_the_capacity_and_follows_the_latency(bound_by, seed):
    rng, counts = random.Random(seed), search(1, 1, 100_000)
    actors = next(counts)
    for latency in (0.01, 0.3, 0.02):
        tried = []
        for _ in range(3 * STEADY_READINGS):
            rate = min(actors / latency, CAPACITY)
            blocked = (1 - rate * latency / actors) * (bound_by == "the learner")
            tried.append(actors := counts.send(Reading(rate * rng.uniform(0.97, 1.03), blocked)))
        usual = max(tried, key=tried[-STEADY_READINGS:].count)
        assert 0.8 <= usual / (CAPACITY * latency) <= FACTOR
        assert tried[-STEADY_READINGS:].count(usual) > 0.8 * STEADY_READINGS


async def test_a_trainer_grows_to_its_maximum_while_the_learner_starves():
    def make():
        return Slow(Counter(), lambda: asyncio.sleep(0.05))

    async with Trainer(make, PPO(), actors=0) as trainer:
        scaling = asyncio.create_task(trainer.autoscale(4, 13, interval=0.4))
        training = asyncio.create_task(trainer.run())
        await until(lambda: trainer.stats().actors == 13)
    await training
    assert await scaling is None
