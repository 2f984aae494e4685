"""A one-step task, for every kind of space and model."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from asyncrl import Model
from asyncrl.envs.spaces import leaves
from tests.toys import has_own_form


class Flashcards(gymnasium.Env):
    """One step: answer the observation shown with the action that belongs to it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(1)
        action_space.seed(1)
        self.cards = [(observation_space.sample(), action_space.sample()) for _ in range(4)]
        self.leaves = list(leaves(action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.front, self.back = self.cards[self.np_random.integers(4)]
        return backwards(self.front), {}

    def step(self, action):
        return self.front, self.mark(action, self.back), True, False, {}

    def mark(self, action, back):
        assert has_own_form(self.action_space, action)
        marks = []
        for path, space in self.leaves:
            given, wanted = action, back
            for key in path:
                given, wanted = given[key], wanted[key]
            if isinstance(space, Box):
                marks.append(1 - 2 * np.mean(abs(given - wanted) / (space.high - space.low)))
            else:
                marks.append(np.mean(given == wanted))
        return np.mean(marks)


def backwards(observation):
    if isinstance(observation, dict):
        return {key: backwards(observation[key]) for key in reversed(observation)}
    return observation


class Own(torch.nn.Module):
    """With a frozen layer, an unused one, and layers that act differently in training mode."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = torch.nn.Linear(3, 16).requires_grad_(False)
        self.unused = torch.nn.Linear(2, 2)
        self.embedding = torch.nn.Embedding(50, 16)
        self.rest = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Dropout(0.9))

    def forward(self, observation):
        return self.rest(self.frozen(observation["x"]) + self.embedding(observation["word"]))


CASES = {
    "integer Box, MultiDiscrete": (
        Box(-500, 500, (2, 3), np.int16),
        MultiDiscrete([3, 3, 5], start=[-1, 0, 7]),
        Model(),
    ),
    "MultiDiscrete, MultiBinary": (
        MultiDiscrete([[9, 4], [3, 7]], start=[[1, 1], [-3, 0]]),
        MultiBinary((2, 2)),
        Model(critic="shared"),
    ),
    "MultiBinary, integer Box": (MultiBinary(12), Box(-20, 20, (2, 1), np.int32), Model()),
    "Discrete, scalar Box": (Discrete(1000, start=-5), Box(10, 11, (), np.float64), Model()),
    "nested, nested": (
        Dict(z=Tuple([Discrete(9), Dict(y=Box(0, 1, (2,)))]), a=Box(0, 255, (6, 6, 1), np.uint8)),
        Tuple([Dict(turn=Box(-1, 1, (1,)), gear=Discrete(3, start=1)), MultiBinary(2)]),
        Model(),
    ),
    "channels first": (Box(0, 1, (2, 7, 10)), Discrete(4, start=-2), Model(critic="separate")),
    "channels last": (Box(0, 255, (37, 40, 3), np.uint8), Discrete(4), Model()),
    "Sequence": (Sequence(Dict(at=Box(0, 9, (2,)), kind=Discrete(3))), Discrete(5), Model()),
    "own module": (Dict(x=Box(0, 1, (3,)), word=Discrete(50, start=3)), Discrete(4), Own()),
}
