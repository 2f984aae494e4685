"""A trainer's settings as the user gave them: checked, and then completed."""

import math
import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.catalog import algorithm_from, head_for
from asyncrl.algorithms.grpo import GRPO
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.ppo import PPO
from asyncrl.envs.actions import Actions
from asyncrl.envs.pool import Pool
from asyncrl.envs.source import EnvSource
from asyncrl.errors import (
    SettingsError,
    require_instance,
    require_int,
    require_number,
    require_one_of,
)
from asyncrl.models.checkpoint import Checkpoint
from asyncrl.models.config import Model
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision
from asyncrl.settings import Inference, Settings, Transport

DEFAULT_ENVS = 64
CONTROL_ENVS = 16  # with real actions, fewer and longer rollouts learn more from each step
REPLAY_ENVS = 8  # with replay the learner sets the pace, and fewer envs finish episodes sooner
MAX_DEFAULT_PROCESSES = 8
MAX_ACTORS = 1_000_000
MAX_LEARNERS = 256


@dataclass(frozen=True)
class Wishes:
    """The settings as given, before the env has been seen. None leaves one to be derived."""

    algorithm: Algorithm | None = None
    model: Model | None = None
    actors: int | None = None
    envs_per_actor: int | None = None
    processes: int | None = None
    learners: int | Rank = 1
    launcher: Ray | None = None
    device: str = "auto"
    seed: int | None = None
    run_dir: Path | None = None
    reproducible: bool = False
    transport: Transport = "ipc"
    inference: Inference = "local"
    limits: Limits = field(default_factory=Limits)
    supervision: Supervision = field(default_factory=Supervision)
    logging: Logging = field(default_factory=Logging)

    def __post_init__(self) -> None:
        if isinstance(self.algorithm, type) or not isinstance(self.algorithm, Algorithm | None):
            raise SettingsError(f"algorithm must be like asyncrl.PPO(), not {self.algorithm!r}")
        require_instance("limits", self.limits, Limits)
        require_instance("supervision", self.supervision, Supervision)
        require_instance("logging", self.logging, Logging)
        for name, minimum in (("envs_per_actor", 1), ("processes", 0), ("seed", 0)):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), minimum)
        if self.actors is not None:
            require_actors(self.actors)
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SettingsError(
                f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', not {self.device!r}"
            )
        require_one_of("transport", self.transport, ("ipc", "tcp"))
        require_one_of("inference", self.inference, ("local", "central"))
        if self.reproducible and self.inference == "central":
            raise SettingsError("a reproducible run can't have central inference")
        require_one_of("reproducible", self.reproducible, (True, False))
        if (self.logging.tensorboard or self.logging.wandb) and self.run_dir is None:
            raise SettingsError("TensorBoard and Weights & Biases need a run_dir to write to")
        if not isinstance(self.learners, Rank):
            require_int("learners", self.learners)
            require_number("learners", self.learners, 1, MAX_LEARNERS)
        if self.reproducible and self._has_several_learners:
            raise SettingsError("a reproducible run has one learner")
        if self.launcher is not None:
            require_instance("launcher", self.launcher, Ray)
            for is_set, what in (
                (self.inference == "central", "central inference"),
                (self.limits.serial_builds, "serial_builds"),
                (self.limits.pinned_cpus, "a list of cpus"),
                (self.rank, "a rank among trainers"),
            ):
                if is_set:
                    raise SettingsError(f"{what} is for processes on this machine, and not on Ray")

    @property
    def rank(self) -> Rank | None:
        own = self.learners
        return own if isinstance(own, Rank) and own.world_size > 1 else None

    @property
    def _has_several_learners(self) -> bool:
        return self.rank is not None or self._own_learners > 1

    @property
    def _own_learners(self) -> int:
        return 1 if isinstance(self.learners, Rank) else int(self.learners)

    def settle(
        self,
        source: EnvSource,
        pool: Pool | None,
        model: Model,
        start: Checkpoint | None,
        cluster_cpus: int | None = None,
    ) -> Settings:
        for need in ("actors", "processes", "reproducible"):
            if getattr(self, need):
                source.require_envs(need)
        if self.logging.evaluate_every:
            source.require_envs("evaluate_every")
        if self.reproducible and (source.is_async or pool is not None or (self.processes or 0) > 1):
            raise SettingsError(
                "reproducible=True needs synchronous envs, no Pool and at most one actor process, "
                "because otherwise timing decides the order of steps"
            )
        algorithm = self.algorithm
        if algorithm is None:
            usual = PPO() if model.language is None else GRPO()
            algorithm = algorithm_from(start.about) if start and "algo" in start.about else usual
        if isinstance(algorithm, GRPO) != (model.language is not None):
            raise SettingsError("a TextTask is learned by GRPO, and GRPO learns only a TextTask")
        if start is not None:
            start.require_head(head_for(algorithm))
        envs, cores = DEFAULT_ENVS, self.limits.cores  # the learner's too, since actors are niced
        if cluster_cpus is not None:
            cores = max(cluster_cpus - self._own_learners, 1)
        if isinstance(algorithm, OffPolicy):
            if self._has_several_learners:
                name = type(algorithm).__name__
                raise SettingsError(
                    f"{name} has one replay buffer, and so one learner; "
                    "PPO and IMPALA can have several"
                )
            algorithm.require_for(
                source.spaces, model, start.about.get("algorithm", {}) if start else {}
            )
            envs, cores = REPLAY_ENVS, max(cores // 2, 1)
        elif isinstance(algorithm, GRPO):
            return self._for_text(source, model, algorithm)
        elif Actions(source.spaces.action_space).reals and not source.is_team:
            envs = CONTROL_ENVS
        processes = self._processes(source, pool, cores)
        if self.inference == "central" and not processes:
            raise SettingsError("central inference serves actor processes; set processes too")
        actors, width = self._size(source, pool, max(processes, 1), envs)
        if pool is not None and source.builds(width) > len(pool):
            raise SettingsError(f"envs_per_actor is {width}, but the pool has only {len(pool)}")
        return self._with(source, model, algorithm, processes, actors, width)

    def _for_text(self, source: EnvSource, model: Model, algorithm: GRPO) -> Settings:
        """An actor plays a group at a time, and each process has a copy of the model."""
        size = algorithm.group_size
        if (
            self.reproducible
            or self.inference == "central"
            or self.envs_per_actor not in (None, size)
        ):
            raise SettingsError(
                "reproducible, inference and envs_per_actor don't apply to a TextTask"
            )
        processes = self._processes(source, None, 1)
        return self._with(
            source, model, algorithm, processes, algorithm.plan(1, model).batch_size // size, size
        )

    def _with(
        self,
        source: EnvSource,
        model: Model,
        algorithm: Algorithm,
        processes: int,
        actors: int,
        width: int,
    ) -> Settings:
        settings = Settings(
            env=source.id or source.name + " (from a factory)" * (source.factory is not None),
            reward_threshold=source.reward_threshold,
            algorithm=algorithm,
            model=replace(model, head=head_for(algorithm)),
            actors=0,
            envs_per_actor=int(width),
            processes=int(processes),
            learners=self._own_learners,
            rank=self.rank,
            launcher=self.launcher,
            device=self.device,
            seed=secrets.randbits(31) if self.seed is None else int(self.seed),
            run_dir=self.run_dir,
            reproducible=self.reproducible,
            transport=self.transport if self.launcher is None else "tcp",
            inference=self.inference,
            limits=self.limits,
            # When a rebuilt env comes back would depend on the clock.
            supervision=replace(self.supervision, retries=0)
            if self.reproducible
            else self.supervision,
            logging=self.logging,
        )
        return settings.with_actors(actors if self.actors is None else int(self.actors))

    def _size(self, source: EnvSource, pool: Pool | None, loops: int, envs: int) -> tuple[int, int]:
        """The default number of actors, and the rows of each."""
        width = self.envs_per_actor or 1
        if source.factory is None:
            return 0, 1
        if source.size or source.is_async:
            width = source.size or 1
            if self.envs_per_actor not in (None, width):
                kind = "a vector env" if source.size else "async"
                raise SettingsError(
                    f"env {source.name} is {'multi-agent' if source.is_team else kind}, so "
                    f"envs_per_actor is {width}, not {self.envs_per_actor}; raise actors instead"
                )
        if pool is not None:
            return len(pool) // source.builds(width), width
        if source.is_team:
            return loops * math.ceil(envs / width / loops), width
        if source.is_async and not source.size:
            return DEFAULT_ENVS, width
        if source.size or self.actors is not None or self.envs_per_actor is not None:
            return loops, width
        actors = loops * math.ceil(8 / loops)
        return actors, math.ceil(envs / actors)

    def _processes(self, source: EnvSource, pool: Pool | None, cores: int) -> int:
        if self.processes is not None:
            return self.processes
        if source.is_async and (self.launcher is None or source.factory is None):
            return 0
        if self.reproducible:
            return 1
        most = min(cores, MAX_DEFAULT_PROCESSES)
        if pool is not None:
            return min(most, len(pool))
        return min(most, self.actors or 1) if source.size and not source.is_team else most


def require_actors(actors: int) -> None:
    require_int("actors", actors, 0)
    if actors > MAX_ACTORS:
        raise SettingsError(f"actors can be at most {MAX_ACTORS:,}, not {actors:,}")
