"""A trainee whose updates are made with other learners, and leave all with the same network."""

import json
import zlib
from typing import Any

from torch import Tensor

from asyncrl.algorithms.catalog import describe_algorithm
from asyncrl.errors import LearnerError, SettingsError
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.dealing import deal
from asyncrl.learning.group import Group
from asyncrl.learning.trainee import Trainee
from asyncrl.models.joint import JOINT
from asyncrl.wire.segments import Segments

SUM, DONE, FAILED = "sum", "done", "failed"


class _Update:
    """Each says what it will do next, so that none waits for one that has gone another way."""

    def __init__(self, group: Group, sizes: list[int]) -> None:
        self.rank, self.sizes = group.rank, sizes
        self._group = group
        self._parting: list[Any] = []  # what all said, when that first differed

    def sum(self, tensor: Tensor) -> Tensor:
        if not self._parting:
            intents = self._group.share([SUM, tensor.numel()])
            if intents.count(intents[0]) == len(intents):
                return self._group.sum(tensor)
            self._parting = intents
        raise LearnerError("the learners have parted")

    def conclude(self, outcome: str, detail: object) -> list[Any]:
        """Everyone's detail, if all are done."""
        outcomes = self._parting or self._group.share([outcome, detail])
        for kind, message in outcomes:
            if kind == FAILED:
                raise LearnerError(message)
        if self._parting or any(kind != DONE for kind, _ in outcomes):
            raise LearnerError(
                "an algorithm took different paths on different learners, and was undone; with "
                "several learners, its number of steps can't depend on what is in its batch"
            )
        return [detail for _, detail in outcomes]


class JointTrainee(Trainee):
    def __init__(self, config: LearnerConfig, group: Group) -> None:
        super().__init__(config, group.local_rank)
        self._group = group
        group.use(self.device)
        own = {
            "spaces": [self._layout.shape, str(self._layout.dtype)],
            "model": [config.model.describe(), [t.shape for t in self.tensors.values()]],
            "algorithm": describe_algorithm(config.algorithm),
        }
        for name, facts in own.items():
            text = json.dumps(facts, default=lambda value: type(value).__name__)
            if len(set(group.share(zlib.crc32(text.encode())))) > 1:
                raise SettingsError(f"the ranks differ in their {name}; give all the same")

    def update_jointly(self, own: Segments | None, new: int) -> None:
        """Learn from these steps and the others'. If that fails anywhere, it is undone in all."""
        before = self.tensors
        with self._dropping(new):
            try:
                everyones = sum(self._group.share(new))
                self._learn_share(*deal(self._group, own))
            except Exception:
                self.load(before)
                raise
        self.trained_steps += everyones
        self.updates += 1

    def follow(self, source: int) -> None:
        """Take that rank's network."""
        for tensor in self._live.values():
            self._group.broadcast(tensor, source)
        self.tensors = self._snapshot()

    def _learn_share(self, share: Segments | None, sizes: list[int]) -> None:
        update, is_joint = _Update(self._group, sizes), all(sizes)
        token = JOINT.set(update if is_joint else None)
        try:
            with self._dropping(0):
                if share is not None:
                    self._learn(share, sum(sizes))
        except LearnerError as error:
            try:
                update.conclude(FAILED, str(error))
            except LearnerError as verdict:
                raise verdict from error.__cause__
        finally:
            JOINT.reset(token)
        sums = update.conclude(DONE, [zlib.crc32(array.data) for array in self.tensors.values()])
        if not is_joint:
            self.follow(0)
        elif sums.count(sums[0]) < len(sums):
            self._reconcile([len(set(own)) > 1 for own in zip(*sums, strict=True)], sizes)

    def _reconcile(self, differ: list[bool], sizes: list[int]) -> None:
        """Average what a user's module or optimiser has changed alone, such as a BatchNorm's."""
        for tensor, differs in zip(self._guarded.values(), differ, strict=True):
            if differs and tensor.is_floating_point():
                self._group.sum(tensor.mul_(sizes[self._group.rank] / sum(sizes)))
            elif differs:
                self._group.broadcast(tensor, 0)
        self.tensors = self._snapshot()
