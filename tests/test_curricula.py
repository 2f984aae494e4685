import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from asyncrl import PPO, Logging, Schedule, SettingsError, Trainer, UsageError
from tests.toys import Counter, Slow

QUICK = PPO(batch_size=64, rollout_length=4, epochs=1)


class Levelled(Counter):
    """Pays its level, which each reset must give again, at the end of an episode."""

    def reset(self, *, seed=None, options=None):
        options = options or {}
        self.level = options.get("level", 0) + options.get("bonus", 0)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        info = {"level": {"now": self.level}, "absent": None} if any(ends) else {}
        return observation, self.level * any(ends), *ends, info


@pytest.mark.parametrize(
    ("make", "processes"),
    [
        (Levelled, 2),
        (lambda: Slow(Levelled()), 0),
        (lambda: SyncVectorEnv([Levelled] * 2), 0),
        (lambda: SyncVectorEnv([Levelled] * 2, autoreset_mode=AutoresetMode.SAME_STEP), 0),
    ],
    ids=["processes", "async", "next step", "same step"],
)
async def test_options_reach_every_later_reset(make, processes):
    options = {
        "actors": 2,
        "processes": processes,
        "logging": Logging(info_keys=["level", "absent"]),
    }
    async with Trainer(make, QUICK, **options) as trainer:
        assert (await trainer.run(steps=200)).mean_return == 0
        await trainer.configure_envs(level=1, bonus=10)
        await trainer.configure_envs(level=2)
        await trainer.scale(4)
        await trainer.run(steps=1000)
        stats = await trainer.run(steps=1000)
        assert (stats.mean_return, stats.user_metrics) == (12, {"level/now": 12})
        assert (await trainer.evaluate(3)).returns == [12] * 3


async def test_a_vector_env_that_options_cannot_reach_says_so():
    async with Trainer(lambda: gymnasium.make_vec("CartPole-v1", 4), processes=0) as trainer:
        with pytest.raises(UsageError, match="options can't reach"):
            await trainer.configure_envs(low=0)


def test_a_schedule_is_linear_between_its_points_and_level_outside():
    schedule = Schedule({300: 0, 100: 4, 200: 2.0})
    assert [Schedule.value(schedule, s) for s in (0, 100, 150, 275, 10**12)] == [4, 4, 3, 0.5, 0]
    assert Schedule.value(0.1, 5) == 0.1


@pytest.mark.parametrize("points", [{}, {-1: 1}, {0: float("nan")}, {0: -1}, [1, 0]])
def test_an_impossible_schedule_is_refused(points):
    with pytest.raises(SettingsError):
        PPO(learning_rate=Schedule(points))
