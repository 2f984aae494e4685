"""The front door for async programs."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

import anyio

from asyncrl.acting.evaluation import Evaluation
from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.autoscaling import autoscale
from asyncrl.cluster.fleet import Fleet
from asyncrl.cluster.operator import Operator
from asyncrl.envs.source import EnvLike
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.text import Messages, TextTask, checked_chat
from asyncrl.episodes.handle import Episode, EpisodeHost
from asyncrl.episodes.local import LocalEpisode
from asyncrl.episodes.terms import Terms
from asyncrl.errors import UsageError, require_int, require_number
from asyncrl.files import PathLike
from asyncrl.learning.worker import PolicyWorker
from asyncrl.models.checkpoint import Place, require_own_folder
from asyncrl.models.config import LanguageModel, Model, as_model
from asyncrl.monitor import Monitor
from asyncrl.opening import open_parts, pool_of, source_of
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision
from asyncrl.reception import Reception
from asyncrl.reporting.metrics import Metrics
from asyncrl.reporting.stats import ActorStats, Stats
from asyncrl.resuming import Resume
from asyncrl.run import Run, Runs
from asyncrl.serving.async_policy import AsyncPolicy
from asyncrl.settings import Inference, Settings, Transport
from asyncrl.tasks import Supervisor, off_loop, race
from asyncrl.wire.addresses import ANY_LOCAL_PORT, checked
from asyncrl.wire.keys import ServerKeys
from asyncrl.wishes import Wishes, require_actors

if TYPE_CHECKING:
    from torch import nn


class Trainer(EpisodeHost):
    """Trains a policy on `env`: a Gymnasium id, a function that makes an env, or a `Pool`.

    With `Spaces` as its env, all that it learns from is the application's episodes.

    Use it with `async with`. It owns every task, socket and process that it starts.
    docs/embedding.md gives the defaults of the keywords.
    """

    def __init__(
        self,
        env: EnvLike | Spaces | TextTask,
        algorithm: Algorithm | None = None,
        *,
        actors: int | None = None,
        envs_per_actor: int | None = None,
        processes: int | None = None,
        learners: int | Rank | None = None,
        launcher: Ray | None = None,
        model: "Model | nn.Module | LanguageModel | PathLike | None" = None,
        device: str = "auto",
        seed: int | None = None,
        run_dir: PathLike | None = None,
        resume: Resume = False,
        reproducible: bool = False,
        transport: Transport = "ipc",
        inference: Inference = "local",
        limits: Limits | None = None,
        supervision: Supervision | None = None,
        logging: Logging | None = None,
    ) -> None:
        self._env = env
        self._resume = resume
        self.metrics = Metrics()
        self._wishes = Wishes(
            algorithm=algorithm,
            model=None if model is None else as_model(model),
            actors=actors,
            envs_per_actor=envs_per_actor,
            processes=processes,
            learners=(Rank.from_torchrun() or 1) if learners is None else learners,
            launcher=launcher,
            device=str(device),
            seed=seed,
            run_dir=None if run_dir is None else Path(run_dir).expanduser().absolute(),
            reproducible=reproducible,
            transport=transport,
            inference=inference,
            limits=Limits() if limits is None else limits,
            supervision=Supervision() if supervision is None else supervision,
            logging=Logging() if logging is None else logging,
        )
        self._supervisor: Supervisor | None = None
        self._opened: Monitor | None = None
        self._reception: Reception
        self._runs = Runs()
        self._closed = False

    async def __aenter__(self) -> Self:
        if self._supervisor is not None:
            raise UsageError("a trainer can be entered only once; make a new one")
        self._supervisor = Supervisor()
        parts = open_parts(self._env, self._wishes, self._resume, self.metrics)
        self._opened, self._reception = await self._supervisor.open(parts)
        self._reception.take_over()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._supervisor is not None
        was_open, self._closed = not self._closed, True
        self._runs.close()
        try:
            if (run := self._runs.current) is not None:  # it ends in order, with its checkpoint
                run.cancel()
                await self._supervisor.run(run.ended.wait, on_cancel=run.cancel)
        finally:
            try:
                if was_open:
                    await self._supervisor.run(self._reception.close, on_cancel=lambda: None)
            finally:
                await self._supervisor.close()

    @property
    def settings(self) -> Settings:
        """The settings in force, with those that were derived."""
        return self._fleet.settings

    @property
    def policy(self) -> AsyncPolicy:
        """A policy server on this loop that follows the learner's weights."""
        return self._env_fleet.local.policy

    @property
    def learner(self) -> PolicyWorker:
        """The learner's health, device, memory, profiling, collective and reference calls."""
        return self.learners[0]

    @property
    def learners(self) -> list[PolicyWorker]:
        """Each of this trainer's, by rank."""
        ranks, is_open = range(self.settings.learners), lambda: not self._closed
        return [cast(PolicyWorker, Operator(self._fleet, rank, is_open)) for rank in ranks]

    def stats(self) -> Stats:
        return self._fleet.ledger.stats()

    def actor_stats(self) -> list[ActorStats]:
        """The figures of each live actor, as fresh as `stats`."""
        return self._fleet.ledger.actor_stats()

    def run(
        self,
        *,
        steps: int | None = None,
        seconds: float | None = None,
        until_return: float | None = None,
    ) -> Coroutine[Any, Any, Stats]:
        """Train until the first limit, `stop` or cancellation. Between calls, the envs pause.

        `steps` counts trained steps from this call. `until_return` is met when one snapshot's
        mean over 100 greedy episodes reaches it; that snapshot is then the trainer's policy.
        """
        # Not `async def`: `stop` and `watch` must know of this run before its task first runs.
        return self._execute(self._runs.request(Run(steps, seconds, until_return)))

    def stop(self) -> None:
        """Make the current run return, if there is one."""
        self._runs.stop()

    async def scale(self, actors: int) -> None:
        """Change the number of actors, at any time. No completed step is lost."""
        require_actors(actors)
        if self._wishes.reproducible:
            raise UsageError("a reproducible trainer can't be scaled; set its actors at the start")
        await asyncio.shield(self._open_supervisor.start(partial(self._fleet.scale, int(actors))))

    async def autoscale(self, minimum: int, maximum: int, *, interval: float = 2.0) -> None:
        """Keep the actors as few as will feed the learner, until cancelled or the trainer closes.

        It judges each count by `interval` seconds of a run, or more if steps are slow.
        """
        require_int("minimum", minimum)
        require_int("maximum", maximum, minimum)
        require_actors(maximum)
        require_number("interval", interval, above=0)
        bounds = int(minimum), int(maximum)
        try:
            await self._open_supervisor.run(
                partial(autoscale, self.scale, self.stats, lambda: self.settings, bounds, interval)
            )
        except UsageError:
            if not self._closed:
                raise

    async def configure_envs(self, **options: Any) -> None:
        """Pass these to every env's resets from now on, with those of earlier calls."""
        await self._open_supervisor.run(partial(self._env_fleet.configure, deepcopy(options)))

    async def watch(self, interval: float = 0.5) -> AsyncIterator[Stats]:
        """Statistics every `interval` seconds of this run, or else of the next, and at its end."""
        require_number("interval", interval, above=0)
        if (run := await self._runs.to_watch()) is None:
            return
        while True:
            await race(run.ended.wait, partial(anyio.sleep, interval))
            if run.ended.is_set():
                yield run.final or self.stats()
                return
            yield self.stats()

    async def evaluate(
        self,
        episodes: int = 10,
        *,
        env: EnvLike | TextTask | None = None,
        seed: int | None = None,
        deterministic: bool = True,
    ) -> Evaluation:
        """Play exactly `episodes` episodes of the current policy, on envs of their own."""

        async def evaluate() -> Evaluation:
            snapshot = self._fleet.snapshot()
            other = None
            if env is not None and env is not self._env:
                other = await source_of(env, self.settings.model, self._fleet.source), pool_of(env)
            return await self._fleet.examiner.evaluate(
                snapshot, episodes, other, seed, deterministic
            )

        return await self._open_supervisor.run(evaluate)

    async def chat(
        self, messages: str | Messages, *, max_new_tokens: int = 256, temperature: float = 0
    ) -> str:
        """A language model's reply, by its newest weights. Concurrent calls are batched."""
        if self.settings.model.language is None:
            raise UsageError("only a trainer of a TextTask can chat; use trainer.policy")
        request = checked_chat(messages, max_new_tokens, temperature)
        return await self._open_supervisor.run(partial(self._fleet.examiner.chat, *request))

    async def find_episode(self, id: str) -> Episode:
        return LocalEpisode(self._fleet.desk, self._fleet.desk.find(id))

    async def abort_episodes(self, discard: bool = False) -> int:
        """Abort all of the application's active episodes, and say how many there were."""
        return self._fleet.desk.abort_all(discard)

    async def listen(self, address: str = ANY_LOCAL_PORT, *, keys: PathLike | None = None) -> str:
        """Answer `asyncrl.connect`'s clients until the trainer closes. Returns the bound address.

        Any address but ipc or loopback needs `keys`, the server's file from `asyncrl keygen`.
        """
        self._env_fleet.desk.require_open()
        return await self._reception.listen(address, keys)

    async def admit_actors(
        self, address: str = ANY_LOCAL_PORT, *, keys: PathLike | None = None
    ) -> str:
        """Train on the steps of `asyncrl actor` commands too. Returns the bound address.

        Any address but ipc or loopback needs `keys`, the server's file from `asyncrl keygen`.
        """
        known = None if keys is None else ServerKeys.read(keys, "actors")
        address = checked(address, keys is not None, listens=True)
        return await asyncio.shield(
            self._open_supervisor.start(partial(self._env_fleet.admit, address, known))
        )

    async def save(self, path: Place) -> None:
        """Write a checkpoint to a binary stream, or atomically to a file. Training goes on."""

        async def save() -> None:
            await off_loop((await self._fleet.archive.checkpoint()).write, path)

        await self._open_supervisor.run(save)

    async def save_replay(self, folder: PathLike) -> None:
        """Write the replay buffer, to go with a checkpoint that is saved in `folder` now."""
        if self._runs.current is not None:
            raise UsageError("a replay buffer can be saved only between runs")
        if not isinstance(algorithm := self.settings.algorithm, OffPolicy):
            raise UsageError(f"{type(algorithm).__name__} has no replay buffer; use `save`")
        path = Path(folder).expanduser().absolute()

        async def save() -> None:
            await off_loop(require_own_folder, path, self._fleet.archive.run_id)
            await self._fleet.archive.save_replay(path)

        await self._open_supervisor.run(save)

    async def _start(self, terms: Terms) -> Episode:
        desk = self._env_fleet.desk
        return LocalEpisode(desk, desk.start(terms))

    async def _execute(self, run: Run) -> Stats:
        with self._runs.running(run):
            return await self._open_supervisor.run(partial(run.execute, self._monitor), run.cancel)

    @property
    def _fleet(self) -> Fleet:
        return self._monitor.fleet

    @property
    def _env_fleet(self) -> Fleet:
        if self.settings.model.language is not None:
            raise UsageError("that is not for a trainer of a TextTask; its model answers `chat`")
        return self._fleet

    @property
    def _monitor(self) -> Monitor:
        if self._opened is None:
            raise UsageError("the trainer is not open; use `async with Trainer(...) as trainer`")
        return self._opened

    @property
    def _open_supervisor(self) -> Supervisor:
        if self._supervisor is None or self._opened is None or self._closed:
            raise UsageError("the trainer is not open; call this inside its `async with` block")
        return self._supervisor
