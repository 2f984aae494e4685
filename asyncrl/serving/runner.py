"""One forward pass and its sampling, on the loop when that is quick and in a thread when not."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import numpy as np

from asyncrl.arrays import Array, every
from asyncrl.errors import PolicyError
from asyncrl.models.samplers import sampler_for
from asyncrl.tasks import off_loop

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
        self._sampler = sampler_for(policy.action_space, seed)
        # Recent durations, by the batch size's power of two. The least of a few is the estimate,
        # because the scheduler can stretch any one of them.
        self._durations: defaultdict[int, deque[float]] = defaultdict(
            lambda: deque([np.inf], maxlen=3)
        )

    async def run(self, observations: Array, explore: Array | float, state: Array | None) -> Rows:
        policy, version = self.policy, self.version
        durations = self._durations[len(observations).bit_length()]
        given = state
        if min(durations) <= self.inline_seconds:
            parameters, state = _forward(policy, observations, state, durations)
        else:
            parameters, state = await off_loop(_forward, policy, observations, state, durations)
        expected = (len(observations), self._sampler.size)
        if parameters.shape != expected:
            raise PolicyError(f"the policy returned shape {parameters.shape}, not {expected}")
        if given is not None and (state is None or state.shape != given.shape):
            raise PolicyError(f"the policy must return a state of shape {given.shape}")
        samples, log_probs = self._sampler.sample(parameters, explore)
        if not every(np.isfinite(log_probs)):
            raise PolicyError("the policy returned parameters that are not finite")
        actions = self._sampler.to_actions(samples)
        return Rows(parameters, samples, log_probs, actions, state, version)


def _forward(
    policy: BatchPolicy, observations: Array, state: Array | None, durations: deque[float]
) -> tuple[Array, Array | None]:
    started = time.perf_counter()
    try:
        parameters, state = policy.forward(observations, state)
        return np.array(parameters), None if state is None else np.array(state)  # buffers or not
    except Exception as error:
        raise PolicyError(f"the policy raised {type(error).__name__}: {error}") from error
    finally:
        durations.append(time.perf_counter() - started)
