"""What a learner is started with."""

import math
from dataclasses import dataclass

from asyncrl.algorithms.base import Algorithm
from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Model


@dataclass(frozen=True)
class LearnerConfig:
    spaces: Spaces
    algorithm: Algorithm
    model: Model
    device: str
    seed: int
    cores: int  # that it may use
    address: str
    token: bytes  # only peers whose identity starts with this are heard
    reward_limit: float = math.inf
    lockstep: bool = False
    batch_wait: float = math.inf  # seconds for an application's episodes to fill a batch
