"""The table that envs write their results into."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncrl.arrays import Array, every, grown
from asyncrl.envs.actions import MASK
from asyncrl.envs.layout import STATE, Layout
from asyncrl.errors import ObservationError

# What a row's last step came to, until `take` has read it.
NOTHING, CONTINUED, TERMINATED, TRUNCATED = range(4)

Info = Mapping[str, Any]


class Steps(NamedTuple):
    """The results of one step of several envs."""

    reward: Array
    reached: Array  # the row that followed, from before any reset
    terminated: Array
    truncated: Array
    ended: Array  # either of those

    def require_usable(self, layout: Layout) -> None:
        if not every(np.isfinite(self.reward)):
            reward = self.reward[~np.isfinite(self.reward)][0]
            raise ObservationError(f"a reward is {reward}, which is not finite")
        layout.require_usable(self.reached, self.ended)

    def usable(self, layout: Layout) -> Array:
        rows: Array = layout.usable(self.reached) & np.isfinite(self.reward)
        return rows


class Board:
    """One row per env. Writing a row copies the observation, and readers take many rows at once."""

    def __init__(
        self,
        layout: Layout,
        rows: int = 0,
        info_keys: Sequence[str] = (),
        on_info: Callable[[str, float], None] = lambda key, value: None,
    ) -> None:
        self.layout = layout
        self._info_keys, self._on_info = info_keys, on_info
        # An observation of this shape and dtype is a row as it stands.
        self._shape, self._dtype = None if layout.packed else layout.shape, layout.dtype
        self._scratch = layout.blank(1)[0, ...]
        self._scratch_fields = layout.split(self._scratch)
        self.observation = layout.blank(0)  # to act on next
        self.final = layout.blank(0)  # ended the last episode
        self.reward: Array = np.zeros(0)
        self.outcome: Array = np.zeros(0, np.uint8)
        self.grow(rows)

    def grow(self, rows: int) -> None:
        new = self.layout.blank(rows - len(self.observation))
        self.observation = np.concatenate([self.observation, new])
        self.final = grown(self.final, rows)
        self.reward = grown(self.reward, rows)
        self.outcome = grown(self.outcome, rows)
        self._state = self.layout.split(self.observation).get(STATE)
        # Writing one element through a memoryview takes half of numpy's time.
        self._rewards: Any = self.reward.data
        self._outcomes = self.outcome.data

    def remember(self, rows: Array, state: Array) -> None:
        """Keep the recurrent state that a decision led to, for the observation that follows it."""
        assert self._state is not None
        self._state[rows] = state

    def start(self, rows: int | Array, first: Array) -> None:
        """Begin episodes with these results of `conform`."""
        self.layout.require_usable(first)
        self.observation[rows] = first
        if self._state is not None:
            self._state[rows] = self.layout.initial_state

    def step(self, row: int, result: Any) -> bool:
        """Write what one env's `step` returned, and say whether it ended the episode."""
        try:
            observation, reward, terminated, truncated, info = result
            self._rewards[row] = reward
            ended = bool(terminated or truncated)
        except (TypeError, ValueError):
            return self.step(row, _plain(result))
        if (
            type(observation) is not np.ndarray
            or observation.shape != self._shape
            or observation.dtype is not self._dtype
        ):
            observation = self.conform(row, observation, info)
        if info:
            self.note(info)
        if ended:
            _, _, terminated, *_ = _plain(result)
            self.final[row] = observation
            self._outcomes[row] = TERMINATED if terminated else TRUNCATED
            return True
        self.observation[row] = observation
        self._outcomes[row] = CONTINUED
        return False

    def end_unobserved(self, row: int, reward: Any, terminated: bool) -> None:
        """End an episode whose last step brought no observation. The one before stands in."""
        self.reward[row] = one_number("reward", reward)
        self.final[row] = self.observation[row]
        self.outcome[row] = TERMINATED if terminated else TRUNCATED

    def step_many(
        self, rows: Array, reached: Array, rewards: Array, terminated: Array, truncated: Array
    ) -> None:
        """`step` for a vector env, whose observations have been through `conform`."""
        ended = terminated | truncated
        self.reward[rows] = rewards
        self.observation[rows] = reached
        self.final[rows[ended]] = reached[ended]
        self.outcome[rows] = np.where(terminated, TERMINATED, CONTINUED + 2 * truncated)

    def note(self, info: Info, rows: Array | None = None) -> None:
        """Pass on the wanted values of a step's info; of a vector env's, those of `rows`."""
        if not isinstance(info, dict):
            raise ObservationError(f"step returned {info!r:.80} as info; it must be a dict")
        if MASK in info and not self.layout.spaces.masked and self.layout.actions.logits:
            raise ObservationError(f"step's info has an {MASK}, so reset's must have one too")
        for key in self._info_keys:
            if key in info:
                self._pass_on(key, info, key, rows)

    def _pass_on(self, name: str, info: Info, key: str, rows: Array | None) -> None:
        value = info[key]
        if isinstance(value, Mapping):
            for inner in value:
                if not str(inner).startswith("_"):
                    self._pass_on(f"{name}/{inner}", value, inner, rows)
            return
        values = [value] if rows is None else np.asarray(value)[rows & info.get(f"_{key}", True)]
        for each in values:
            if each is not None and math.isfinite(number := one_number(f"info[{name!r}]", each)):
                self._on_info(name, number)

    def take(self, rows: Array) -> Steps:
        """Read these rows' steps, and mark them as read."""
        outcome, reached = self.outcome[rows], self.observation.take(rows, 0)
        self.outcome[rows] = NOTHING
        ended = outcome > CONTINUED
        if not np.count_nonzero(ended):
            return Steps(self.reward[rows], reached, ended, ended, ended)
        reached[ended] = self.final.take(rows[ended], 0)
        return Steps(self.reward[rows], reached, outcome == TERMINATED, outcome == TRUNCATED, ended)

    def conform(self, rows: int | Array, observation: Any, info: Info) -> Array:
        """What would follow in these rows. A single row's is valid until the next call."""
        layout = self.layout
        if isinstance(rows, np.ndarray):
            packed = self.observation.take(rows, 0)
            layout.write(layout.split(packed), observation, info, rows.shape)
            return packed
        if not layout.packed:
            return layout.leaves[0].read(observation)
        if self._state is not None:
            self._scratch_fields[STATE][...] = self._state[rows]
        layout.write(self._scratch_fields, observation, info)
        return self._scratch


def _plain(result: Any) -> tuple[Any, float, bool, bool, Any]:
    """A step's result with Python scalars in it, or an error that says what is wrong with it."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise ObservationError(
            "step must return (observation, reward, terminated, truncated, info), as in Gymnasium "
            f"and unlike the old gym, not {result!r:.80}"
        )
    names = ("reward", "terminated", "truncated")
    reward, terminated, truncated = map(one_number, names, result[1:4])
    return result[0], reward, bool(terminated), bool(truncated), result[4]


def one_number(name: str, value: Any) -> float:
    """`value` as a float, whether it is a scalar, an array or a tensor of one, or a Decimal."""
    try:
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biufO":
            return float(array.item())
    except (TypeError, ValueError):
        pass
    raise ObservationError(f"step returned {value!r:.80} as {name}; it must be one value")
