"""The front door for scripts and notebooks: blocking calls on the same runtime."""

import io
import shutil
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import anyio
import numpy as np
from anyio.from_thread import start_blocking_portal

from asyncrl.algorithms.catalog import head_for
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.arrays import Array
from asyncrl.envs.instances import copied, is_instance, lent
from asyncrl.envs.probe import probe
from asyncrl.envs.source import EnvLike
from asyncrl.errors import (
    ObservationError,
    SettingsError,
    UsageError,
    require_instance,
    require_int,
)
from asyncrl.files import PathLike
from asyncrl.models.checkpoint import ACTING, TARGET, Checkpoint, Place
from asyncrl.models.config import Model, as_model
from asyncrl.models.policy import Policy
from asyncrl.options import Logging, Rank
from asyncrl.reporting.stats import Stats
from asyncrl.run import Goal
from asyncrl.trainer import Trainer

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


class BaseAgent(ABC):
    """What every agent can do."""

    @abstractmethod
    def save(self, path: Place) -> None:
        """Write the agent to a file or a binary stream."""

    @abstractmethod
    def load(self, path: Place) -> Self:
        """Become the agent that `save` wrote."""


class _TrainingAgent(BaseAgent):
    """Holds a checkpoint, and runs a `Trainer` from it for each `train`. See docs/agents.md."""

    _kind: ClassVar[type[PPO | DQN | SAC]]

    def __init__(
        self,
        net: "Model | nn.Module | None" = None,
        env: Any = None,
        run_dir: PathLike | None = None,
        env_num: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        use_wandb: bool = False,
        use_tensorboard: bool = False,
        *,
        algorithm: PPO | DQN | SAC | None = None,
        seed: int | None = None,
        device: str = "auto",
    ) -> None:
        if env_num is not None:
            require_int("env_num", env_num)
        if algorithm is not None:
            require_instance("algorithm", algorithm, self._kind)
        self._model = None if net is None else as_model(net)
        self._algorithm = algorithm
        self._env_num = env_num
        self._logging = Logging(wandb=use_wandb, tensorboard=use_tensorboard)
        self._keywords: dict[str, Any] = {"run_dir": run_dir, "seed": seed, "device": device}
        self._keywords["learners"] = (
            None if (rank, world_size) == (0, 1) else Rank(rank, world_size)
        )
        self._checkpoint: Checkpoint | None = None
        self._policy: Policy | None = None
        self._state: Array | None = None
        self._env: EnvLike | None = None
        self._placement: dict[str, Any] = {}
        self._scratch: Path | None = None  # for its replay buffer, when it has no run folder
        if env is not None:
            self.set_env(env)

    def train(
        self,
        total_time_steps: int,
        callbacks: Sequence[Callable[[Stats], object]] = (),
        progress: bool = True,
    ) -> Stats:
        """Train on this many more steps. An interrupt or an error keeps what was learned."""
        from asyncrl.reporting.progress import Display  # too slow for every child to import

        steps = Goal(total_time_steps).steps
        if steps is None:
            raise SettingsError("total_time_steps must be a number of steps, not None")
        logging = replace(self._logging, callbacks=callbacks)
        trainer = self._trainer(logging=logging, **self._keywords, **self._placement)

        async def train() -> Stats:
            async with trainer:
                total, display = trainer.stats().trained_steps + steps, Display()
                training = trainer.run(steps=steps)
                try:
                    if progress:
                        await display.follow(training, trainer.watch(display.interval), total)
                    else:
                        await training
                finally:
                    with anyio.CancelScope(shield=True):
                        await self._take_over(trainer)
                        await self._keep_replay(trainer)
                return trainer.stats()

        return _blocking(train)

    def act(
        self,
        observation: Any,
        deterministic: bool = True,
        *,
        action_mask: Any = None,
        episode_start: Any = False,
    ) -> tuple[Any, Array | None]:
        """The action for one observation or a batch, and the recurrent state, which is kept.

        `episode_start` clears that state first: all of it, or with a flag per row, those rows.
        """
        policy = self._policy = self._policy or self._current().policy
        state, starts = self._state, np.asarray(episode_start, bool)
        if state is not None and starts.all():
            state = None
        elif state is not None:
            batch = policy.layout.observation.batch_of(observation)
            if state.shape[:-1] != batch or starts.shape not in ((), batch):
                raise ObservationError(
                    f"the agent remembers episodes in a batch of shape {state.shape[:-1]}, so "
                    "observation and episode_start must have that; or pass episode_start=True"
                )
            state = np.where(starts[..., None], 0, state)
        action, self._state = policy.act(
            observation, deterministic, state=state, action_mask=action_mask
        )
        return action, None if self._state is None else self._state.copy()

    def save(self, path: Place) -> None:
        self._current().write(path)

    def load(self, path: Place) -> Self:
        """Take the weights, the optimiser and the counters, so that `train` goes on from them."""
        self._hold(*self._read(path))
        return self

    def load_policy(self, path: Place) -> Self:
        """Take only the weights that act, with their normalisers."""
        saved, _ = self._read(path)
        acting = {name: t for name, t in saved.tensors.items() if name.startswith(ACTING)}
        own = self._checkpoint or replace(saved, tensors={}, version=0, about={}, folder=None)
        saved.require_for(own.spaces, own.model)
        rest = {name: t for name, t in own.tensors.items() if not name.startswith(TARGET + ACTING)}
        self._hold(replace(own, spaces=saved.spaces, tensors=rest | acting))
        return self

    def set_env(self, env: Any) -> None:
        """Train on this id, factory or env from now on, and forget what is of the last one."""
        placement: dict[str, Any] = {"actors": self._env_num}
        if is_instance(env):
            if (self._env_num or 1) > 1 and not hasattr(env, "num_envs"):
                env = copied(env)
            else:
                env, placement = lent(env), {"processes": 0}
        if self._checkpoint is not None:
            self._checkpoint.require_for(_blocking(partial(probe, env)).spaces, None)
            if self._env is not None:
                self._hold(
                    replace(self._checkpoint, about={**self._checkpoint.about, "replay": None})
                )
        self._env, self._placement, self._state = env, placement, None

    def _trainer(self, **keywords: Any) -> Trainer:
        if self._env is None:
            raise UsageError("this agent has no env; call set_env, or load a saved agent to act")
        saved = self._checkpoint.about.get("algo") if self._checkpoint else None
        is_own_kind = saved == self._kind.__name__.lower()
        algorithm = self._algorithm or (None if is_own_kind else self._kind())
        start = self._checkpoint or False
        return Trainer(self._env, algorithm, model=self._model, resume=start, **keywords)

    def _current(self) -> Checkpoint:
        """The checkpoint, which before any training has the initial weights."""

        async def initialise() -> None:
            seed = self._keywords["seed"]
            async with self._trainer(actors=0, processes=0, learners=1, seed=seed) as trainer:
                await self._take_over(trainer)

        if self._checkpoint is None:
            _blocking(initialise)
        assert self._checkpoint is not None
        return self._checkpoint

    async def _take_over(self, trainer: Trainer) -> None:
        await trainer.save(stream := io.BytesIO())
        self._hold(Checkpoint.from_bytes(stream.getvalue(), self._model, "this agent"))

    async def _keep_replay(self, trainer: Trainer) -> None:
        """Leave the buffer where the next `train` finds it."""
        if not issubclass(self._kind, OffPolicy):
            return
        if (folder := trainer.settings.run_dir) is None:
            if self._scratch is None:
                self._scratch = Path(tempfile.mkdtemp(prefix="asyncrl-"))
                weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
            await trainer.save_replay(folder := self._scratch)
        self._hold(replace(self._current(), folder=folder))

    def _read(self, path: Place) -> tuple[Checkpoint, Policy]:
        saved = Checkpoint.read(path, self._model)
        saved.require_head(head_for(self._kind()))
        saved.require_for(saved.spaces, self._model)
        return saved, saved.tried_policy()

    def _hold(self, checkpoint: Checkpoint, policy: Policy | None = None) -> None:
        self._checkpoint, self._policy, self._state = checkpoint, policy, None


class PPOAgent(_TrainingAgent):
    """An agent that learns by PPO, in any action space."""

    _kind = PPO


class DQNAgent(_TrainingAgent):
    """An agent that learns a Discrete choice by DQN. It keeps its replay buffer between calls."""

    _kind = DQN


class SACAgent(_TrainingAgent):
    """An agent that learns real actions by SAC. It keeps its replay buffer between calls."""

    _kind = SAC


def _blocking(call: Callable[[], Awaitable[T]]) -> T:
    """Make the call on a loop in another thread: a notebook's own thread already runs one."""
    with start_blocking_portal(backend_options={"use_uvloop": True}) as portal:
        return portal.call(call)
