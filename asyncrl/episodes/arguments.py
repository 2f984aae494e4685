"""What an application passes to an episode's calls, checked."""

import math
from contextlib import suppress
from typing import Any

from asyncrl.envs.board import one_number
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import Layout
from asyncrl.episodes.terms import LARGEST_REWARD
from asyncrl.errors import ObservationError, require_int


def one_observation(layout: Layout, observation: Any, mask: Any = None) -> Fields:
    fields, single = layout.flatten(observation, mask, None)
    if not single:
        raise ObservationError("an episode takes one observation at a time, not a batch")
    return fields


def checked_reward(reward: object, step: Any) -> tuple[float, int | None]:
    number = math.nan
    if type(reward) is float:
        number = reward
    else:
        with suppress(ObservationError, OverflowError):
            number = one_number("reward", reward)
    if not abs(number) <= LARGEST_REWARD:
        raise ObservationError(
            f"a reward must be one finite number, within {LARGEST_REWARD:g}, not {reward!r:.80}"
        )
    if step is not None:
        require_int("step", step, 0)
    return number, None if step is None else int(step)
