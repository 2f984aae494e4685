from typing import ClassVar

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_adversary_v3, simple_v3
from pettingzoo import ParallelEnv

from asyncrl import PPO, EnvError, Model, Trainer, threaded
from tests.toys import Census, balances


class Shifts(ParallelEnv):
    """Agents join and leave in every way. Each is paid for naming its number, which it sees."""

    possible_agents: ClassVar = ["stays", "quits", "vanishes", "returns"]
    shifts: ClassVar = [range(8), range(3), range(2, 5), (1, 2, 5, 6)]  # when each acts
    state_space = Box(0, 9, (1,))

    def __init__(self, census):
        self.census = census

    def observation_space(self, agent):
        return Discrete(4, start=1)

    def action_space(self, agent):
        return Discrete(5)

    def state(self):
        return np.float32([self.time])

    def advance(self, time):
        self.time = time
        on_duty = zip(self.possible_agents, self.shifts, strict=True)
        self.agents = [agent for agent, shift in on_duty if time in shift]

    def observe(self, agents):
        observations = {agent: 1 + self.possible_agents.index(agent) for agent in agents}
        return observations, {agent: {"action_mask": [0, 1, 1, 1, 1]} for agent in agents}

    def reset(self, seed=None, options=None):
        self.advance(0)
        return self.observe(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert all(actions.values())
        self.census.steps += len(actions)
        rewards = {a: float(actions[a] == 1 + self.possible_agents.index(a)) for a in actions}
        self.advance(self.time + 1)
        left = set(actions) - set(self.agents) - {"vanishes"}
        observations, infos = self.observe([*self.agents, *left])
        terminated = {agent: agent in left - {"stays"} for agent in observations}
        truncated = {agent: agent == "stays" and agent in left for agent in observations}
        return observations, rewards, terminated, truncated, infos


@pytest.mark.parametrize(
    ("wrap", "model"),
    [(lambda make: make, Model(memory="gru", memory_size=8)), (threaded, Model(critic="central"))],
    ids=["with memory", "threaded, with a central critic"],
)
async def test_agents_that_join_and_leave_are_counted_and_learn(wrap, model):
    censuses = []

    def make():
        censuses.append(Census())
        return Shifts(censuses[-1])

    options = {"model": model, "actors": 4, "processes": 0, "seed": 0}
    async with Trainer(wrap(make), PPO(batch_size=256, rollout_length=8), **options) as trainer:
        stats = await trainer.run(steps=8000)
        assert stats.steps == sum(census.steps for census in censuses)
        assert balances(stats)
        result = await trainer.evaluate(3)
    assert result.lengths == [8] * 3
    assert result.returns == [(8 + 3 + 3 + 2 + 2) / 5] * 3


def with_mask_method():
    env = simple_v3.parallel_env()
    env.action_masks = lambda: [1, 0, 0, 0, 0]
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (with_mask_method, "whose masks"),
        (simple_v3.env, "use its parallel_env"),
        (simple_adversary_v3.parallel_env, "pad them"),
    ],
)
async def test_an_env_that_one_policy_cannot_play_is_explained(make, message):
    with pytest.raises(EnvError, match=message):
        async with Trainer(make):
            pass
