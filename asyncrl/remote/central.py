"""Central inference: an actor process's forward passes, made by another process."""

import sys
import time

import numpy as np

from asyncrl.envs.actions import MASK
from asyncrl.envs.fields import Fields
from asyncrl.envs.layout import STATE, Layout
from asyncrl.models.policy import Policy
from asyncrl.models.samplers import Sampler
from asyncrl.remote.description import Description
from asyncrl.remote.line import Line, succeeded
from asyncrl.serving.runner import Forward, Runner
from asyncrl.wire.codec import MAX_FRAME_BYTES

BATCH_ROWS = 4096


def without_limits(layout: Layout) -> Description:
    """For the server of a trainer's own actors."""
    return Description(layout, sys.maxsize, MAX_FRAME_BYTES)


class CentralRunner(Runner):
    """Its policy has no weights. Sampling stays here, with the streams that may steer it."""

    def __init__(self, policy: Policy, seed: int, address: str, timeout: float) -> None:
        super().__init__(policy, Sampler(), seed)
        self.line = Line(address)
        self._timeout = timeout

    async def _forward(self, fields: Fields, rows: int) -> Forward:
        layout = self.policy.layout
        arrays = {leaf.name: fields[leaf.name] for leaf in layout.observation.leaves}
        if STATE in fields:
            arrays[STATE] = fields[STATE]
        if MASK in fields:  # the real one is applied here, and an absent agent's may be empty
            arrays[MASK] = np.ones_like(fields[MASK])
        deadline = time.monotonic() + self._timeout
        reply = succeeded(await self.line.call("forward", {}, arrays, deadline))
        given = reply.arrays
        return Forward(given["parameters"].copy(), given.get(STATE), reply["version"], given)
