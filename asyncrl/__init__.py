"""An asyncio-native actor/learner runtime for reinforcement learning."""

from asyncrl.acting.evaluation import Evaluation
from asyncrl.algorithms.ppo import PPO
from asyncrl.envs.threads import threaded
from asyncrl.errors import (
    AsyncRLError,
    CheckpointError,
    EnvError,
    LearnerError,
    ObservationError,
    PolicyError,
    ProcessError,
    SettingsError,
    UsageError,
)
from asyncrl.models.checkpoint import load
from asyncrl.models.config import Model
from asyncrl.reporting.stats import Stats
from asyncrl.serving.async_policy import AsyncPolicy
from asyncrl.settings import Limits
from asyncrl.trainer import Trainer
from asyncrl.wire.weights import PolicyState

__all__ = [
    "PPO",
    "AsyncPolicy",
    "AsyncRLError",
    "CheckpointError",
    "EnvError",
    "Evaluation",
    "LearnerError",
    "Limits",
    "Model",
    "ObservationError",
    "PolicyError",
    "PolicyState",
    "ProcessError",
    "SettingsError",
    "Stats",
    "Trainer",
    "UsageError",
    "load",
    "threaded",
]
