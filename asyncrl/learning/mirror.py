"""A copy of a replay buffer's frames on the learner's device, for as long as they fit there."""

import numpy as np
import torch
from torch import Tensor

from asyncrl.arrays import Array
from asyncrl.envs.layout import Layout
from asyncrl.learning.frames import BLOCK_BYTES
from asyncrl.learning.replay import Replay
from asyncrl.models.transfers import upload

GROWTH = 1.5


class Mirror:
    """Each frame crosses to the device once, and not each time that it is sampled."""

    def __init__(
        self, replay: Replay, layout: Layout, device: torch.device, most_bytes: int
    ) -> None:
        self._replay = replay
        self._layout = layout
        self._device = device
        self._most_bytes = most_bytes
        self._pools = [upload(frames.pool[:0], device) for frames in replay.frames]
        for frames in replay.frames:
            frames.written = [np.arange(frames.touched)]

    def catch_up(self) -> None:
        """Take the frames that have been stored. If they don't fit, leave all to the host."""
        parts = self._replay.frames
        if GROWTH * sum(frames.bytes for frames in parts) >= self._most_bytes:
            self._pools = []
            for frames in parts:
                frames.written = None
        for index, (frames, pool) in enumerate(zip(parts, self._pools, strict=False)):
            if frames.touched > len(pool):
                self._pools[index] = pool.new_empty(int(GROWTH * frames.touched), *pool.shape[1:])
                self._pools[index][: len(pool)] = pool
            numbers = np.unique(np.concatenate([np.zeros(0, np.int64), *(frames.written or ())]))
            frames.written, blocks = [], len(numbers) * frames.part.frame_bytes // BLOCK_BYTES + 1
            for block in np.array_split(numbers, blocks):
                stored = upload(frames.pool[block], self._device)
                self._pools[index].index_copy_(0, upload(block, self._device), stored)

    def observations(self, places: Array, after: bool) -> Tensor:
        if not self._pools:
            return upload(self._replay.observations(places, after), self._device)
        parts = []
        for frames, pool in zip(self._replay.frames, self._pools, strict=True):
            stacks = pool[upload(frames.numbers(places, after).astype(np.int64), self._device)]
            parts.append(stacks.transpose(1, 2).reshape(len(places), -1))
        rows = torch.cat(parts, 1).view(getattr(torch, self._layout.dtype.name))
        return rows.view(len(places), *self._layout.shape)
