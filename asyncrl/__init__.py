"""An asyncio-native actor/learner runtime for reinforcement learning."""

from typing import TYPE_CHECKING

from asyncrl.acting.evaluation import Evaluation
from asyncrl.agents import BaseAgent, DQNAgent, PPOAgent, SACAgent
from asyncrl.algorithms.base import Plan
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.returns import vtrace
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.schedule import Schedule
from asyncrl.algorithms.views import SlidingWindows, Trajectories, WholeEpisodes
from asyncrl.envs.pool import Pool
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.threads import threaded
from asyncrl.episodes.handle import Episode
from asyncrl.errors import (
    AsyncRLError,
    CheckpointError,
    EnvError,
    EpisodeError,
    LearnerError,
    ObservationError,
    OverloadedError,
    PolicyError,
    ProcessError,
    SettingsError,
    UnavailableError,
    UsageError,
)
from asyncrl.models.batch import Batch, ReplayBatch
from asyncrl.models.checkpoint import load
from asyncrl.models.config import Model
from asyncrl.models.samplers import Sampler
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision
from asyncrl.remote.client import Client, connect
from asyncrl.reporting.stats import ActorStats, Stats
from asyncrl.serving.async_policy import AsyncPolicy
from asyncrl.trainer import Trainer
from asyncrl.wire.weights import PolicyState

if TYPE_CHECKING:
    from asyncrl.models.actor_critic import ActorCritic

__all__ = [
    "DQN",
    "IMPALA",
    "PPO",
    "SAC",
    "ActorCritic",
    "ActorStats",
    "AsyncPolicy",
    "AsyncRLError",
    "BaseAgent",
    "Batch",
    "CheckpointError",
    "Client",
    "DQNAgent",
    "EnvError",
    "Episode",
    "EpisodeError",
    "Evaluation",
    "LearnerError",
    "Limits",
    "Logging",
    "Model",
    "ObservationError",
    "OverloadedError",
    "PPOAgent",
    "Plan",
    "PolicyError",
    "PolicyState",
    "Pool",
    "ProcessError",
    "Rank",
    "Ray",
    "ReplayBatch",
    "SACAgent",
    "Sampler",
    "Schedule",
    "SettingsError",
    "SlidingWindows",
    "Spaces",
    "Stats",
    "Supervision",
    "Trainer",
    "Trajectories",
    "UnavailableError",
    "UsageError",
    "WholeEpisodes",
    "connect",
    "load",
    "threaded",
    "vtrace",
]


def __getattr__(name: str) -> object:
    if name == "ActorCritic":  # on demand, because it imports torch
        from asyncrl.models.actor_critic import ActorCritic

        return ActorCritic
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
