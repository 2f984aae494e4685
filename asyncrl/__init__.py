"""An asyncio-native actor/learner runtime for reinforcement learning."""

from typing import TYPE_CHECKING

from asyncrl.acting.evaluation import Evaluation
from asyncrl.agents import BaseAgent, DQNAgent, PPOAgent, SACAgent
from asyncrl.algorithms.base import Plan
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.grpo import GRPO
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.returns import estimate_advantages, vtrace
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.schedule import Schedule
from asyncrl.algorithms.views import SlidingWindows, Trajectories, WholeEpisodes
from asyncrl.chat_agent import ChatAgent
from asyncrl.envs.pool import Pool
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.text import TextTask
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
from asyncrl.learning.broadcast import WeightReceiver
from asyncrl.learning.worker import PolicyWorker
from asyncrl.models.batch import Batch, ReplayBatch
from asyncrl.models.checkpoint import load
from asyncrl.models.config import LanguageModel, Model
from asyncrl.models.samplers import Sampler
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision
from asyncrl.remote.client import Client, connect
from asyncrl.reporting.stats import ActorStats, Stats
from asyncrl.serving.async_policy import AsyncPolicy
from asyncrl.trainer import Trainer
from asyncrl.wire.stream import pull_weights
from asyncrl.wire.weights import PolicyState

if TYPE_CHECKING:
    from asyncrl.models.actor_critic import ActorCritic

__all__ = [
    "DQN",
    "GRPO",
    "IMPALA",
    "PPO",
    "SAC",
    "ActorCritic",
    "ActorStats",
    "AsyncPolicy",
    "AsyncRLError",
    "BaseAgent",
    "Batch",
    "ChatAgent",
    "CheckpointError",
    "Client",
    "DQNAgent",
    "EnvError",
    "Episode",
    "EpisodeError",
    "Evaluation",
    "LanguageModel",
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
    "PolicyWorker",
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
    "TextTask",
    "Trainer",
    "Trajectories",
    "UnavailableError",
    "UsageError",
    "WeightReceiver",
    "WholeEpisodes",
    "connect",
    "estimate_advantages",
    "load",
    "pull_weights",
    "threaded",
    "vtrace",
]


def __getattr__(name: str) -> object:
    if name == "ActorCritic":  # on demand, because it imports torch
        from asyncrl.models.actor_critic import ActorCritic

        return ActorCritic
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
