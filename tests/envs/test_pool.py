import asyncio
import time

import pytest

from asyncrl import PPO, Logging, Pool, SettingsError, Trainer, threaded
from tests.toys import Counter, Slow, balances

QUICK = PPO(batch_size=64, rollout_length=4, epochs=1)


class Licensed(Counter):
    """Holds a file, which no other process can then create, until it has slowly closed."""

    def __init__(self, licence):
        super().__init__()
        licence.touch(exist_ok=False)
        self.licence = licence

    def close(self):
        time.sleep(0.005)
        self.licence.unlink()


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda pool: pool, {"processes": 2}),
        (lambda pool: pool, {"processes": 0, "envs_per_actor": 2}),
        (threaded, {}),
    ],
    ids=["processes", "two per actor", "threaded"],
)
async def test_no_resource_ever_has_two_envs(wrap, options, tmp_path):
    pool = Pool(Licensed, [tmp_path / str(number) for number in range(6)])
    most = 6 // options.get("envs_per_actor", 1)
    logging = Logging(evaluate_every=64)
    async with Trainer(wrap(pool), QUICK, logging=logging, **options) as trainer:
        assert trainer.stats().actors == most
        training = asyncio.create_task(trainer.run())
        for actors in (1, 100, 0, 2, 6):
            await asyncio.gather(trainer.scale(3), trainer.evaluate(9), trainer.scale(actors))
            assert trainer.settings.actors == min(actors, most)
            for patience in (0.001, 0.01, 0.02):
                evaluation = asyncio.create_task(trainer.evaluate(10**5))
                await asyncio.sleep(patience)
                evaluation.cancel()
                await asyncio.wait([evaluation])
        trainer.stop()
        assert balances(await training)
        assert (await trainer.run(steps=200)).actors == most
        assert len(list(tmp_path.iterdir())) == 6
    assert (pool.free, list(tmp_path.iterdir())) == (6, [])


async def test_one_resource_serves_probing_training_and_evaluation_in_turn(tmp_path):
    pool = Pool(lambda licence: Slow(Licensed(licence)), [tmp_path / "only"])
    async with Trainer(pool, QUICK) as trainer:
        assert (await trainer.run(until_return=10)).solved
        assert (await trainer.run(steps=64)).actors == 1


@pytest.mark.parametrize("resources", [[], "tcp://one", 3])
def test_resources_must_be_a_list_of_some(resources):
    with pytest.raises(SettingsError, match="resource"):
        Pool(Licensed, resources)
