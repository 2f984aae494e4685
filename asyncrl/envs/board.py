"""The table that envs write their results into."""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.arrays import Array, every, grown
from asyncrl.envs.spaces import Space, require_usable, shape_of, to_array, usable
from asyncrl.errors import ObservationError

# What a row's last step came to, until `take` has read it.
NOTHING, CONTINUED, TERMINATED, TRUNCATED = range(4)


class Steps(NamedTuple):
    """The results of one step of several envs."""

    reward: Array
    reached: Array  # the observation that followed, from before any reset
    terminated: Array
    truncated: Array
    ended: Array  # either of those

    def require_usable(self, space: Space) -> None:
        if not every(np.isfinite(self.reward)):
            reward = self.reward[~np.isfinite(self.reward)][0]
            raise ObservationError(f"a reward is {reward}, which is not finite")
        require_usable(space, self.reached)

    def usable(self, space: Space) -> Array:
        elements = usable(space, self.reached).reshape(len(self.reward), -1)
        rows: Array = elements.all(1) & np.isfinite(self.reward)
        return rows


class Board:
    """One row per env. Writing a row copies the observation, and readers take many rows at once."""

    def __init__(self, space: Space, rows: int = 0) -> None:
        self.space = space
        self._shape = shape_of(space)
        self._dtype = np.dtype(str(space.dtype))  # numpy's own instance, which a pickled one isn't
        self.observation: Array = np.zeros((0, *self._shape), self._dtype)  # to act on next
        self.final: Array = np.zeros_like(self.observation)  # ended the last episode
        self.reward: Array = np.zeros(0)
        self.outcome: Array = np.zeros(0, np.uint8)
        self.grow(rows)

    def grow(self, rows: int) -> None:
        self.observation = grown(self.observation, rows)
        self.final = grown(self.final, rows)
        self.reward = grown(self.reward, rows)
        self.outcome = grown(self.outcome, rows)
        # Writing one element through a memoryview takes half of numpy's time.
        self._rewards: Any = self.reward.data
        self._outcomes = self.outcome.data

    def start(self, rows: int | Array, observations: Any) -> None:
        """Write the first observations of new episodes."""
        array = self.conform(observations, getattr(rows, "shape", ()))
        require_usable(self.space, array)
        self.observation[rows] = array

    def step(self, row: int, result: Any) -> bool:
        """Write what one env's `step` returned, and say whether it ended the episode."""
        try:
            observation, reward, terminated, truncated, _ = result
            self._rewards[row] = reward
            ended = bool(terminated or truncated)
        except (TypeError, ValueError):
            return self.step(row, _plain(result))
        if (
            type(observation) is not np.ndarray
            or observation.shape != self._shape
            or observation.dtype is not self._dtype
        ):
            observation = self.conform(observation)
        if ended:
            _, _, terminated, *_ = _plain(result)
            self.final[row] = observation
            self._outcomes[row] = TERMINATED if terminated else TRUNCATED
            return True
        self.observation[row] = observation
        self._outcomes[row] = CONTINUED
        return False

    def step_many(
        self, rows: Array, observations: Array, rewards: Array, terminated: Array, truncated: Array
    ) -> None:
        """`step` for a vector env, whose observations have been through `conform`."""
        ended = terminated | truncated
        self.reward[rows] = rewards
        self.observation[rows] = observations
        self.final[rows[ended]] = observations[ended]
        self.outcome[rows] = np.where(terminated, TERMINATED, CONTINUED + 2 * truncated)

    def take(self, rows: Array) -> Steps:
        """Read these rows' steps, and mark them as read."""
        outcome, reached = self.outcome[rows], self.observation.take(rows, 0)
        self.outcome[rows] = NOTHING
        ended = outcome > CONTINUED
        if len(finished := rows[ended]):
            reached[ended] = self.final.take(finished, 0)
        return Steps(self.reward[rows], reached, outcome == TERMINATED, outcome == TRUNCATED, ended)

    def conform(self, observations: Any, batch: tuple[int, ...] = ()) -> Array:
        array = to_array(self.space, observations)
        if array.shape != batch + self._shape:
            raise ObservationError(
                f"an observation has shape {array.shape}, but its space says {batch + self._shape}"
            )
        return array


def _plain(result: Any) -> tuple[Any, float, bool, bool, Any]:
    """A step's result with Python scalars in it, or an error that says what is wrong with it."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise ObservationError(
            "step must return (observation, reward, terminated, truncated, info), "
            f"not {result!r:.80}"
        )
    numbers = []
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        array = np.asarray(value)
        if array.size != 1 or array.dtype.kind not in "biuf":
            raise ObservationError(f"step returned {value!r:.80} as {name}; it must be one value")
        numbers.append(array.item())
    return result[0], float(numbers[0]), bool(numbers[1]), bool(numbers[2]), result[4]
