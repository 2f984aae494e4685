"""One forward pass and its sampling, on the loop when that is quick and in a thread when not."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE
from asyncrl.errors import PolicyError
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import DICE, Sampler
from asyncrl.serving.foreign import Foreign
from asyncrl.tasks import off_loop

INLINE_SECONDS = 0.002

Served = Policy | Foreign


class Rows(NamedTuple):
    """All that a batch yields, one row per observation."""

    parameters: Array
    samples: Array
    log_probs: Array
    actions: Array
    state: Array | None
    version: int


class Forward(NamedTuple):
    parameters: Array
    state: Array | None
    version: int
    steering: Mapping[str, Array]  # has what the dice need of the weights


class Runner:
    def __init__(self, policy: Served, sampler: Sampler, seed: int | None) -> None:
        self.policy = policy
        self.version = 0
        self.inline_seconds = INLINE_SECONDS
        self._dice = DICE[policy.head](policy.layout.actions, sampler, seed)
        # Recent durations, by the batch size's power of two. The least of a few is the estimate,
        # because the scheduler can stretch any one of them.
        self._durations: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque([np.inf], maxlen=3)
        )

    async def run(
        self, fields: Fields, rows: int, explore: Array | None = None, streams: Array | None = None
    ) -> Rows:
        """Decide for each row. Those where `explore` ([rows, 1]) is 0 get the likeliest action."""
        parameters, state, version, steering = await self._forward(fields, rows)
        if parameters.shape != (expected := (rows, self.policy.layout.actions.parameters)):
            raise PolicyError(f"the policy returned shape {parameters.shape}, not {expected}")
        if STATE in fields and (state is None or state.shape != fields[STATE].shape):
            raise PolicyError(f"the policy must return a state of shape {fields[STATE].shape}")
        self._dice.steer(steering, streams)
        samples, log_probs, actions = self._dice.decide(parameters, fields.get(MASK), explore)
        return Rows(parameters, samples, log_probs, actions, state, version)

    async def _forward(self, fields: Fields, rows: int) -> Forward:
        policy, version = self.policy, self.version
        durations = self._durations[rows.bit_length()]
        if min(durations) <= self.inline_seconds:
            parameters, state = _timed(policy, fields, durations)
        else:
            parameters, state = await off_loop(_timed, policy, fields, durations)
        return Forward(parameters, state, version, policy.weights)


def _timed(policy: Served, fields: Fields, durations: deque[float]) -> tuple[Array, Array | None]:
    started = time.perf_counter()
    try:
        return policy.forward(fields)
    except Exception as error:
        raise PolicyError(f"the policy raised {type(error).__name__}: {error}") from error
    finally:
        durations.append(time.perf_counter() - started)
