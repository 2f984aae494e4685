"""A run's state, into the learner from a checkpoint and out of it into one."""

import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from asyncrl.algorithms.catalog import describe_algorithm
from asyncrl.cluster.process import Service
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ProcessError
from asyncrl.learning.learner import Learner
from asyncrl.models.checkpoint import ACTING, REPLAY, Checkpoint
from asyncrl.models.policy import Policy
from asyncrl.reporting.stats import History, Ledger
from asyncrl.settings import Settings
from asyncrl.tasks import off_loop


class Archive:
    def __init__(
        self,
        learner: Service[Learner],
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

    async def resume(self, start: Checkpoint) -> None:
        about, self._last = start.about, start
        self.run_id = str(about.get("run_id") or self.run_id)
        steps, updates = (about.get(name, 0) for name in ("trained_steps", "updates"))
        await self._learner.call(Learner.resume, start.tensors, start.version, steps, updates)
        if start.folder is not None and (stamp := about.get("replay")):
            await self._learner.call(Learner.load_replay, start.folder / REPLAY, str(stamp))
        self._ledger.resume(History(**about.get("history", {})), steps)

    async def checkpoint(self) -> Checkpoint:
        """The learner's state; or if it has died, its last checkpoint with its last policy."""
        try:
            data = await self._learner.call(Learner.checkpoint)
            checkpoint = await off_loop(Checkpoint.from_bytes, data, self._settings.model)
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
            "history": asdict(self._ledger.history()),
        }
        self._last = replace(checkpoint, about=about, name="the checkpoint")
        return self._last

    async def save_replay(self, folder: Path) -> None:
        """Write the replay buffer, if there is one. Call this between runs."""
        stamp = self._stamp(self._ledger.trained_steps)
        await self._learner.call(Learner.save_replay, folder / REPLAY, stamp)

    def _stamp(self, trained_steps: int) -> str:
        """What ties a replay buffer to the checkpoints of the same moment."""
        return f"{self.run_id}:{trained_steps}"
