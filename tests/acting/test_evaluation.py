import asyncio

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from asyncrl import EnvError, threaded
from asyncrl.acting import evaluation
from asyncrl.acting.evaluation import EvaluationJob
from asyncrl.envs.probe import probe
from tests.toys import Census, Counter, Slow


class Lottery(Counter):
    """An episode lasts 1 step or 30, by its seed, and pays 1 a step."""

    def reset(self, *, seed=None, options=None):
        self.length = 30 if seed is not None and seed % 3 == 0 else 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


@pytest.fixture
def evaluate(make_checkpoint):
    async def run(factory, episodes=11, envs=4):
        policy = make_checkpoint(Counter.observation_space, Counter.action_space)[1].policy
        return await EvaluationJob(await probe(factory), policy, 0, episodes, 5, True, envs).run()

    return run


EXPECTED = [30 if seed % 3 == 0 else 1 for seed in range(5, 16)]


@pytest.mark.parametrize("envs", [1, 4, 100])
@pytest.mark.parametrize("wrap", [lambda env: env, Slow], ids=["sync", "async"])
async def test_exactly_the_chosen_episodes_are_played(evaluate, wrap, envs):
    census = Census()
    result = await evaluate(lambda: wrap(Lottery(census)), envs=envs)
    assert result.returns == result.lengths == EXPECTED
    assert result.mean_return == pytest.approx(sum(EXPECTED) / 11)
    assert (census.steps, census.closed) == (sum(EXPECTED), census.built)


@pytest.mark.parametrize("mode", AutoresetMode)
async def test_vector_envs_play_the_same_episodes(evaluate, mode):
    def make():
        return SyncVectorEnv([Lottery] * 3, autoreset_mode=mode)

    assert (await evaluate(make)).returns == (await evaluate(threaded(make))).returns == EXPECTED


async def test_an_endless_episode_is_an_error(evaluate, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 50)
    with pytest.raises(EnvError, match=r"Counter.*time limit"):
        await evaluate(lambda: Counter(length=10**9))


async def test_an_env_with_other_spaces_is_refused(evaluate):
    with pytest.raises(EnvError, match=r"FrozenLake-v1 has observations Discrete\(16\)"):
        await evaluate(lambda: gymnasium.make("FrozenLake-v1"))


async def test_cancelling_closes_the_envs(evaluate):
    census = Census()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.2):
            await evaluate(lambda: Slow(Counter(census), lambda: asyncio.sleep(1000)))
    assert census.closed == census.built == 5
