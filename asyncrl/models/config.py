"""The user's description of a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from asyncrl.errors import SettingsError, require_int

CLIP = 10.0  # normalised observations stay within this many standard deviations


@dataclass(frozen=True, kw_only=True)
class Model:
    """Separate actor and critic MLPs, each with these hidden layers."""

    hidden: Sequence[int] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, tuple | list) or not self.hidden:
            raise SettingsError(f"hidden must list one or more layer sizes, not {self.hidden!r}")
        for size in self.hidden:
            require_int("each size in hidden", size)
        object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))
        if self.activation not in ("tanh", "relu"):
            raise SettingsError(f"activation must be 'tanh' or 'relu', not {self.activation!r}")
