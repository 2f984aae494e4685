"""What a crew is started with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from asyncrl.algorithms.grpo import GRPO
from asyncrl.envs.source import EnvSource
from asyncrl.models.config import Model
from asyncrl.options import Supervision


@dataclass(frozen=True)
class CrewConfig:
    source: EnvSource
    model: Model
    width: int  # envs per actor
    seed: int  # its envs' seeds count up from this, in turns with those of the other crews
    index: int  # among the trainer's crews; 0 is the one on the application's loop
    crews: int
    grace: float
    info_keys: Sequence[str] = ()
    lockstep: bool = False
    central: str | None = None  # the address of the server that makes its forward passes
    unresponsive: float = math.inf  # seconds that it may take
    supervision: Supervision = Supervision(retries=0)  # noqa: RUF009 - it is frozen
    life: int = 0  # how many processes had its place before
    algorithm: GRPO | None = None  # for a text task
    device: str = "cpu"  # of its language model, if that is here
    folder: str | None = None  # in which it can serve weights to its neighbours
