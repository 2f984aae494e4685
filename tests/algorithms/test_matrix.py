"""Each kind of space and model is learned by each algorithm, and plays as well once loaded."""

import statistics

import pytest

import asyncrl
from asyncrl import IMPALA, PPO, Logging, Model, Trainer
from tests.flashcards import CASES, Flashcards
from tests.toys import Recall, play

ALGORITHMS = pytest.mark.parametrize(
    "algorithm", [PPO(batch_size=256), IMPALA()], ids=["PPO", "IMPALA"]
)


@ALGORITHMS
@pytest.mark.parametrize("case", CASES)
async def test_each_space_is_learned(case, algorithm, tmp_path):
    *spaces, model = CASES[case]
    options = {"model": model, "seed": 0, "run_dir": tmp_path, "processes": 0}
    async with Trainer(lambda: Flashcards(*spaces), algorithm, **options) as trainer:
        assert (await trainer.evaluate(40, seed=0)).mean_return < 0.7
        assert (await trainer.run(until_return=0.9, steps=400_000)).solved
        trained = await trainer.evaluate(40, seed=0)
    policy, env = asyncrl.load(tmp_path, model=model), Flashcards(*spaces)
    returns = [play(policy, env, seed) for seed in range(40)]
    assert returns == pytest.approx(trained.returns, abs=1e-4)
    assert statistics.fmean(returns) > 0.85


@pytest.mark.parametrize(
    ("algorithm", "model", "processes"),
    [
        (PPO(batch_size=512), Model(memory="gru", memory_size=32), 1),
        (PPO(batch_size=512), Model(memory="lstm", critic="separate"), 0),
        (IMPALA(), Model(memory="lstm"), 0),
    ],
)
async def test_memory_with_masks_with_hybrid_actions(algorithm, model, processes, tmp_path):
    options = {"model": model, "seed": 0, "run_dir": tmp_path, "processes": processes}
    async with Trainer(Recall, algorithm, **options) as trainer:
        assert (await trainer.run(until_return=0.88, steps=1_000_000)).solved
        trained = await trainer.evaluate(40, seed=0)
    returns = [play(asyncrl.load(tmp_path), Recall(), seed) for seed in range(40)]
    assert returns == pytest.approx(trained.returns, abs=1e-4)
    assert statistics.fmean(returns) > 0.8


@pytest.mark.cuda
@ALGORITHMS
@pytest.mark.parametrize("case", [*CASES, "memory"])
async def test_each_space_is_learned_on_a_gpu(case, algorithm):
    *spaces, model = CASES.get(case, [Model(memory="lstm")])
    make = (lambda: Flashcards(*spaces)) if spaces else Recall
    async with Trainer(make, algorithm, model=model, device="cuda", seed=0) as trainer:
        assert (await trainer.run(until_return=0.88, steps=400_000)).solved


async def test_without_memory_the_same_task_stays_unsolved():
    async with Trainer(Recall, PPO(batch_size=512), seed=0, processes=0) as trainer:
        await trainer.run(steps=30_000)
        assert (await trainer.evaluate(200)).mean_return < 0.65


@ALGORITHMS
async def test_at_zero_lag_the_stored_actions_have_a_ratio_of_one(algorithm):
    model = Model(memory="lstm", normalize=False)  # normalisers would move before the update
    options = {"model": model, "reproducible": True, "processes": 0, "actors": 8}
    async with Trainer(Recall, algorithm, **options) as trainer:
        stats = await trainer.run(steps=1)
    assert stats.policy_lag == 0
    assert stats.metrics["staleness"] < 1e-5


async def test_a_multi_agent_task_improves_with_a_central_critic():
    def make():
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env(N=2, local_ratio=0.0, max_cycles=15)

    async with Trainer(
        make, PPO(gamma=0.8, batch_size=1024), model=Model(critic="central"), seed=0
    ) as trainer:
        at_random = await trainer.evaluate(60, seed=0, deterministic=False)
        assert (await trainer.run(until_return=0.8 * at_random.mean_return, steps=1e6)).solved


async def test_a_minigrid_task_improves():
    # The first episodes to end are the lucky ones, so their mean says nothing.
    logging = Logging(callbacks=[lambda stats: stats.episodes < 500 or stats.mean_return < 0.85])
    async with Trainer("MiniGrid-Empty-Random-6x6-v0", seed=0, logging=logging) as trainer:
        assert (await trainer.evaluate(30, seed=0, deterministic=False)).mean_return < 0.5
        await trainer.run(steps=500_000)
        assert (await trainer.evaluate(30, seed=0, deterministic=False)).mean_return > 0.75
