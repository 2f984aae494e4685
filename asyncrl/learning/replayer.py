"""A trainee that keeps its steps in a replay buffer, and learns from samples of them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.schedule import Schedule
from asyncrl.arrays import Array, every
from asyncrl.envs.actions import MASK
from asyncrl.learning.config import LearnerConfig
from asyncrl.learning.memory import free_bytes
from asyncrl.learning.mirror import Mirror
from asyncrl.learning.replay import Replay
from asyncrl.learning.trainee import Metrics, Trainee
from asyncrl.learning.transitions import n_step_transitions
from asyncrl.models.batch import ReplayBatch
from asyncrl.models.checkpoint import TARGET
from asyncrl.models.inputs import Tensors, split
from asyncrl.wire.segments import Segments

# Batches are drawn together, because a small one costs about as much to draw as a large one.
BYTES_PER_DRAW = 1 << 21
PRIORITIZED_BATCHES_PER_DRAW = 8  # priorities are renewed only between draws
DEVICE_SHARE = 3  # frames get one part in this many of a GPU's free memory; growing needs as much


class Replayer(Trainee):
    _algorithm: OffPolicy
    replay: Replay

    def __init__(self, config: LearnerConfig) -> None:
        super().__init__(config)
        algorithm = self._algorithm
        exponent = algorithm.priority_exponent if algorithm.prioritized else None
        self.replay = Replay(
            self._layout, algorithm.buffer_size, exponent, free_bytes(), config.seed
        )
        # On a CPU the buffer is on the device already.
        room = self.gauge.free_bytes() // DEVICE_SHARE if self.device.type == "cuda" else 0
        self._mirror = Mirror(self.replay, self._layout, self.device, room)
        self._per_draw = max(BYTES_PER_DRAW // (algorithm.batch_size * self._layout.bytes), 1)
        if algorithm.prioritized:
            self._per_draw = min(self._per_draw, PRIORITIZED_BATCHES_PER_DRAW)
        algorithm.explore(self._network, 0)
        self.tensors = self._snapshot()

    def update(self, segments: Segments, new: int) -> None:
        """Hold the steps, and make exactly the updates that those after the warm-up earn."""
        algorithm = self._algorithm
        with self._dropping(new):
            segments = self._prepared(segments)
        self.trained_steps += new
        self.replay.add(segments)
        warmup_steps = min(algorithm.warmup_steps, self.replay.capacity)
        earning = min(max(self.replay.added - warmup_steps, 0), new)
        due = math.floor(algorithm.replay_ratio * self.trained_steps)
        due -= math.floor(algorithm.replay_ratio * (self.trained_steps - earning))

        def learn() -> Metrics:
            metrics: Metrics = self.metrics
            self._network.policy.inputs.observe(self._fields(self._tensor(segments.observation)))
            self._mirror.catch_up()
            for done in range(0, due, self._per_draw):
                for batch in self._draw(min(due - done, self._per_draw), self.updates + done):
                    metrics = algorithm.update(self._network, batch)
            algorithm.explore(self._network, self.trained_steps)
            return {**metrics, "replay_steps": len(self.replay)}

        self._attempt(learn)
        self.updates += due

    def load(self, tensors: Mapping[str, Array]) -> None:
        """Where the tensors lack a target's weights, it starts from those that it follows."""
        copies = {TARGET + name: t for name, t in tensors.items() if TARGET + name in self._live}
        super().load({**copies, **tensors})

    def finish(self) -> None:
        vars(self).pop("_mirror", None)
        super().finish()

    def _draw(self, batches: int, updates: int) -> Iterator[ReplayBatch]:
        """Batches, whose errors become priorities when all have been learned from."""
        algorithm, priorities = self._algorithm, self.replay.priorities
        places = self.replay.sample(batches, algorithm.batch_size)
        windows = self.replay.windows(places.ravel(), algorithm.n_step, self._mirror.observations)
        transitions = n_step_transitions(windows, algorithm.gamma)
        fields, next_fields = map(
            self._fields, (transitions.observation, transitions.next_observation)
        )
        inputs, next_inputs = map(self._network.policy.inputs.forward, (fields, next_fields))
        columns = {
            "action": self._tensor(transitions.action),
            "reward": self._tensor(transitions.reward).float(),
            "discount": self._tensor(transitions.discount).float(),
        }
        if (mask := next_fields.get(MASK)) is not None:
            # A truncated episode's last observation may come with no mask, and still has a value.
            columns["next_mask"] = mask | ~mask.any(1, keepdim=True)
        if priorities is not None:
            chances = priorities.of_places[places]
            exponent = Schedule.value(algorithm.importance_exponent, self.trained_steps)
            weights = (chances.min(1, keepdims=True) / chances) ** exponent
            columns["weight"] = self._tensor(weights.ravel()).float()
            columns["error"] = torch.zeros_like(columns["weight"])

        def parted(tensors: Tensors) -> Iterator[Tensors]:
            parts = zip(*(x.chunk(batches) for x in tensors.values()), strict=True)
            return (dict(zip(tensors, part, strict=True)) for part in parts)

        each = zip(parted(inputs), parted(next_inputs), parted(columns), strict=True)
        for index, (observation, next_observation, own) in enumerate(each):
            yield ReplayBatch(
                observation=observation,
                next_observation=next_observation,
                trained_steps=self.trained_steps,
                updates=updates + index,
                **own,
            )
        if priorities is not None and every(np.isfinite(errors := columns["error"].cpu().numpy())):
            priorities.set_errors(places.ravel(), errors)

    def _fields(self, rows: Any) -> Tensors:
        return split(self._layout, rows)
