"""A run's state, into the learner from a checkpoint and out of it into one."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from asyncrl.algorithms.catalog import describe_algorithm
from asyncrl.cluster.panel import Panel
from asyncrl.cluster.supervised import Supervised
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ProcessError
from asyncrl.learning.learner import Learner
from asyncrl.models.checkpoint import ACTING, REPLAY, Checkpoint
from asyncrl.models.policy import Policy
from asyncrl.reporting.ledger import History, Ledger
from asyncrl.settings import Settings
from asyncrl.tasks import off_loop
from asyncrl.wire.visits import is_name
from asyncrl.wire.weights import after_a_restart


class Archive:
    def __init__(
        self,
        learner: Supervised[Panel],
        ledger: Ledger,
        source: EnvSource,
        settings: Settings,
        snapshot: Callable[[], tuple[Policy, int]],
    ) -> None:
        """`snapshot` gives the newest policy that has left the learner, and its version."""
        self.run_id = secrets.token_hex(8)
        self._learner = learner
        self._ledger = ledger
        self._source = source
        self._settings = settings
        self._snapshot = snapshot
        self._last: Checkpoint | None = None
        self._marks: dict[bytes, int] = {}  # that go with it
        self._replay_folder: Path | None = None  # where a buffer may be that does
        self._incarnation = 0  # the learner's first version

    async def resume(self, start: Checkpoint) -> None:
        about, self._last = start.about, start
        self.run_id = str(about.get("run_id") or self.run_id)
        self._marks = {name.encode(): mark for name, mark in about.get("marks", {}).items()}
        await self._load(self._learner.process, start, start.version, self._marks)
        self._ledger.resume(History(**about.get("history", {})), about.get("trained_steps", 0))

    async def revive(self, learner: Panel) -> None:
        """Give a new learner the last checkpoint. Its versions begin above the old one's."""
        assert self._last is not None
        newest = max(self._ledger.version, self._snapshot()[1], self._incarnation)
        self._incarnation = after_a_restart(newest)
        last = replace(self._last, folder=self._replay_folder)
        await self._load(learner, last, self._incarnation, self._marks)

    async def keep_up(self) -> None:
        """Hold a checkpoint that has all that the ledger shows as trained."""
        last = self._last
        if last is None or (last.version, last.about.get("trained_steps")) != (
            self._ledger.version,
            self._ledger.trained_steps,
        ):
            await self.checkpoint()

    async def checkpoint(self) -> Checkpoint:
        """The learner's state; or if it has died, its last checkpoint with its last policy."""
        try:
            data, marks = await self._learner.call(Learner.checkpoint)
            checkpoint = await off_loop(Checkpoint.from_bytes, data, self._settings.model)
            self._marks = dict(marks)
        except ProcessError:
            (policy, version), stats = self._snapshot(), self._ledger.stats()
            tensors = dict(self._last.tensors) if self._last else {}
            tensors |= {ACTING + name: weight for name, weight in policy.weights.items()}
            counts = {"trained_steps": stats.trained_steps, "updates": stats.updates}
            checkpoint = Checkpoint(self._source.spaces, policy.model, tensors, version, counts)
        about = {
            "run_id": self.run_id,
            "env_id": self._source.id,
            **describe_algorithm(self._settings.algorithm),
            **checkpoint.about,
            "replay": self._stamp(checkpoint.about["trained_steps"]),
            "marks": {name.decode(): mark for name, mark in self._marks.items() if is_name(name)},
            "history": asdict(self._ledger.history()),
        }
        self._last = replace(checkpoint, about=about, name="the checkpoint")
        return self._last

    async def save_replay(self, folder: Path) -> None:
        """Write the replay buffer, if there is one. Call this between runs."""
        stamp = self._stamp(self._ledger.trained_steps)
        await self._learner.call(Learner.save_replay, folder / REPLAY, stamp)
        self._replay_folder = folder

    async def _load(
        self, learner: Panel, saved: Checkpoint, version: int, marks: dict[bytes, int]
    ) -> None:
        counts = saved.about.get("trained_steps", 0), saved.about.get("updates", 0)
        await learner.call_each(Learner.resume, saved.tensors, version, counts, marks)
        if saved.folder is not None and (stamp := saved.about.get("replay")):
            await learner.call(Learner.load_replay, saved.folder / REPLAY, str(stamp))
            self._replay_folder = saved.folder

    def _stamp(self, trained_steps: int) -> str:
        """What ties a replay buffer to the checkpoints of the same moment."""
        return f"{self.run_id}:{trained_steps}"
