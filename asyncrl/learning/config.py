"""What a learner is started with."""

import math
from dataclasses import dataclass

from asyncrl.algorithms.base import Algorithm
from asyncrl.envs.spaces import Spaces
from asyncrl.models.config import Model
from asyncrl.wire.keys import ServerKeys


@dataclass(frozen=True)
class Seat:
    """A learner's place in a group of several."""

    rank: int
    size: int
    meeting: str  # file://PATH, or tcp://HOST:PORT on the machine of rank 0
    patience: float  # seconds for the others to come to a collective
    has_own_trainer: bool = False  # which knows nothing of the others' actors
    join_seconds: float = 300.0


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
    folder: str = ""  # a private one
    keys: ServerKeys | None = None
    seat: Seat | None = None
    reward_limit: float = math.inf
    lockstep: bool = False
    batch_wait: float = math.inf  # seconds for an application's episodes to fill a batch
