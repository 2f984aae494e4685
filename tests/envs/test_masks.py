"""Masks from every place that an env can keep them, on every kind of env."""

import asyncio

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from asyncrl import AsyncPolicy, EnvError, ObservationError, threaded
from asyncrl.acting.evaluation import EvaluationJob
from asyncrl.envs.actions import Actions
from asyncrl.envs.probe import probe
from tests.toys import Slow


class Gate(gymnasium.Env):
    """One action of 5 is allowed, and pays. None is once the episode is over."""

    observation_space = Discrete(2)
    action_space = Discrete(5)

    def __init__(self):
        self.mask, self.time = np.zeros(5, np.int8), 0  # one reused buffer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = -1
        observation, *_, info = self.advance(0)
        return observation, info

    def step(self, action):
        return self.advance(self.mask[action])

    def advance(self, reward):
        self.time += 1
        self.mask[:] = (np.arange(5) == self.np_random.integers(5)) & (self.time < 6)
        observation, info = self.observe()
        return observation, float(reward), self.time == 6, False, info


class InInfo(Gate):
    def observe(self):
        return 0, {"action_mask": self.mask}


class InObservation(Gate):
    observation_space = Dict(observation=Discrete(2), action_mask=MultiBinary(5))

    def observe(self):
        return {"observation": 0, "action_mask": self.mask}, {}


class ByMethod(Gate):
    def observe(self):
        return 0, {}

    def action_masks(self):
        return self.mask.astype(bool).tolist()


class Remote(Slow):
    def __init__(self, env):
        super().__init__(env)
        if hasattr(env, "action_masks"):
            self.action_masks = self.ask

    async def ask(self):
        return self.env.action_masks()


KINDS = {
    "wrapped": lambda kind: lambda: TimeLimit(kind(), 99),
    "async": lambda kind: lambda: Remote(kind()),
    "threaded": lambda kind: threaded(lambda: TimeLimit(kind(), 99)),
    **{
        mode.value: lambda kind, mode=mode: lambda: SyncVectorEnv([kind] * 3, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@pytest.fixture
def play(make_checkpoint):
    async def run(factory):
        source = await probe(factory)
        policy = make_checkpoint(source.spaces.observation_space, Gate.action_space)[1].policy
        return await EvaluationJob(source, policy, 0, 7, 0, False, 3).run()

    return run


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("env", [InInfo, InObservation, ByMethod])
async def test_only_allowed_actions_are_taken(play, env, kind):
    assert (await play(KINDS[kind](env))).returns == [6] * 7


class Shut(InInfo):
    def observe(self):
        return 0, {"action_mask": self.mask * (self.time != 3)}


class Late(InInfo):
    def observe(self):
        return super().observe() if self.time else (0, {})


@pytest.mark.parametrize(
    ("env", "message"), [(Shut, "allows no action"), (Late, "so reset's must")]
)
async def test_a_mask_that_cannot_be_obeyed_is_an_error(play, env, message):
    with pytest.raises(EnvError, match=message):
        await play(env)


SPACE = Dict(b=Tuple([Discrete(2), Box(0, 1, (1,))]), a=MultiDiscrete([2, 3]))


@pytest.mark.parametrize(
    ("mask", "flags"),
    [
        ({"a": ([1, 0], [0, 1, 1]), "b": ([0, 1], None)}, "1001101"),
        ({"a": np.float32([1, 0, 0, 1, 1])}, "1001111"),
        ({"b": [False, True]}, "1111101"),
    ],
)
def test_a_mask_may_be_flat_or_nested(mask, flags):
    assert Actions(SPACE).read_mask(mask).tolist() == [flag == "1" for flag in flags]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"a": [1, 0]}, r"shape \(2,\), not \(5,\)"),
        ({"a": ([1, 0, 1], [1, 0])}, r"shape \(3,\), not \(2,\)"),
        ([1] * 7, "order of its keys would be a guess"),
        ({"c": [1]}, "the key 'c'"),
        ({"b": ([0, 1], [1])}, "must be None"),
        ({"b": [0, -np.inf]}, "1 where an action is allowed"),
    ],
)
def test_a_malformed_mask_is_explained(mask, message):
    with pytest.raises(ObservationError, match=message):
        Actions(SPACE).read_mask(mask)


@pytest.mark.parametrize(
    "mask",
    [
        (np.array([[1, 0], [1, 0]]), np.array([[0, 1], [0, 1]])),
        [([1, 0], [0, 1])] * 2,
        [[1, 0, 0, 1]] * 2,
        np.array([[[1, 0], [0, 1]]] * 2),
    ],
    ids=["by choice", "by row", "flat", "one array"],
)
def test_a_batchs_mask_is_never_transposed(mask):
    actions = Actions(MultiDiscrete([2, 2]))
    assert actions.read_mask(mask, (2,)).tolist() == [[1, 0, 0, 1]] * 2
    with pytest.raises(ObservationError, match="pass a tuple"):
        actions.read_mask([np.eye(2), np.eye(2)], (2,))


def test_a_vector_envs_nested_masks_may_hold_lists_and_lack_keys():
    vector, info = SyncVectorEnv([InInfo] * 2), {}
    vector._add_info(info, {"a": np.array([1, 0, 0, 1, 1]), "b": [0, 1]}, 0)
    vector._add_info(info, {"b": [1, 0]}, 1)
    assert Actions(SPACE).read_mask(info, (2,)).tolist() == [[1, 0, 0, 1, 1, 0, 1], [1] * 6 + [0]]


async def test_a_policy_trained_with_masks_insists_on_one(make_checkpoint):
    policy = make_checkpoint(Discrete(2), Discrete(5), masked=True)[1].policy
    with pytest.raises(ObservationError, match="needs action_mask="):
        policy.act(0)
    with pytest.raises(ObservationError, match="allows no action"):
        await AsyncPolicy(policy).action(0, action_mask=[0] * 5)


async def test_each_request_in_a_batch_has_its_own_mask(make_checkpoint):
    server = AsyncPolicy(make_checkpoint(Discrete(2), Discrete(5))[1].policy)
    masks = [*np.eye(5), None]
    *masked, free = await asyncio.gather(*(server.action(0, action_mask=m) for m in masks))
    assert [decision.action for decision in masked] == list(range(5))
    assert free.context.log_prob < 0
