"""A policy of the user's own, made to look like ours."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from asyncrl.arrays import Array
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE, Layout
from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Head, Model


@runtime_checkable
class BatchPolicy(Protocol):
    """What `AsyncPolicy` serves, besides what `asyncrl.load` returns."""

    @property
    def observation_space(self) -> Any: ...

    @property
    def action_space(self) -> Any: ...

    @property
    def weights(self) -> Mapping[str, Array]: ...

    @property
    def initial_state(self) -> Array | None:
        """One caller's recurrent state at the start of an episode; None without memory."""

    def forward(self, observations: Any, state: Array | None) -> tuple[Array, Array | None]:
        """Each row's distribution parameters, and its next recurrent state."""

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        """A policy with these weights. This one must not change: a batch may be running on it."""


class Foreign:
    head: Head = "distribution"

    def __init__(self, own: BatchPolicy) -> None:
        self._own = own
        self.weights = own.weights
        spaces = Spaces(own.observation_space, own.action_space)
        self.layout = Layout(spaces, getattr(own, "max_items", Model.max_items), own.initial_state)

    def forward(self, fields: Fields) -> tuple[Array, Array | None]:
        observations = self.layout.observation.nest(fields)
        parameters, state = self._own.forward(observations, fields.get(STATE))
        # Copies, because it may reuse its buffers.
        floats = np.array(parameters, np.result_type(np.asarray(parameters), np.float32))
        return floats, None if state is None else np.array(state)

    def with_weights(self, weights: Mapping[str, Array]) -> "Foreign":
        return Foreign(self._own.with_weights(weights))
