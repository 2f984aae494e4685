"""One forward pass and its sampling, on the loop when that is quick and in a thread when not."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from asyncrl.arrays import Array
from asyncrl.errors import PolicyError
from asyncrl.models.samplers import sampler_for

INLINE_SECONDS = 0.002


@runtime_checkable
class BatchPolicy(Protocol):
    """What `AsyncPolicy` serves. `asyncrl.load` returns one."""

    @property
    def observation_space(self) -> Any: ...

    @property
    def action_space(self) -> Any: ...

    @property
    def weights(self) -> Mapping[str, Array]: ...

    @property
    def initial_state(self) -> Array | None:
        """One caller's recurrent state at the start of an episode; None without memory."""

    def forward(self, observations: Array, state: Array | None) -> tuple[Array, Array | None]:
        """Each row's distribution parameters, and its next recurrent state."""

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        """A policy with these weights. This one must not change: a batch may be running on it."""


class Rows(NamedTuple):
    """All that a batch yields, one row per observation."""

    parameters: Array
    samples: Array
    log_probs: Array
    actions: Array
    state: Array | None
    version: int


class Runner:
    def __init__(self, policy: BatchPolicy, seed: int | None) -> None:
        self.policy = policy
        self.version = 0
        self.inline_seconds = INLINE_SECONDS
        self._sampler = sampler_for(policy.action_space)
        self._rng = np.random.default_rng(seed)
        # Recent durations, by the batch size's power of two. The least of a few is the estimate,
        # because the scheduler can stretch any one of them.
        self._durations: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3))

    async def run(self, observations: Array, explore: Array | float, state: Array | None) -> Rows:
        policy, version = self.policy, self.version
        durations = self._durations[len(observations).bit_length()]

        def forward() -> tuple[Array, Array | None]:
            started = time.perf_counter()
            try:
                return policy.forward(observations, state)
            except Exception as error:
                raise PolicyError(f"the policy raised {type(error).__name__}: {error}") from error
            finally:
                durations.append(time.perf_counter() - started)

        if min(durations, default=np.inf) <= self.inline_seconds:
            parameters, next_state = forward()
        else:
            parameters, next_state = await asyncio.to_thread(forward)
        expected = (len(observations), self._sampler.size)
        if np.shape(parameters) != expected:
            raise PolicyError(f"the policy returned shape {np.shape(parameters)}, not {expected}")
        samples, log_probs = self._sampler.sample(parameters, explore, self._rng)
        if not (np.isfinite(log_probs).all() and np.isfinite(samples).all()):
            raise PolicyError("the policy returned parameters that are not finite")
        actions = self._sampler.to_actions(samples)
        return Rows(parameters, samples, log_probs, actions, next_state, version)
