"""Gymnasium's vector envs, behind the interface that actors step."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from asyncrl.arrays import Array
from asyncrl.envs.adapters import Options, opening, reset, resolved
from asyncrl.envs.board import Board


class VectorEnvs:
    """A `VectorEnv`, in any autoreset mode. It restarts its rows within `step`."""

    def __init__(self, env: Any, board: Board, first_row: int, options: Options) -> None:
        self._env = env
        self._board = board
        self._options = options
        self._rows = np.arange(first_row, first_row + env.num_envs)
        self._resetting = np.zeros(env.num_envs, bool)  # rows whose next "step" is a reset
        base = getattr(env, "unwrapped", env)
        self._mode = _autoreset_mode(base)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            # It keeps `final_obs` uncopied over the reset, which may write to the same buffer.
            base.envs = [TransformObservation(e, deepcopy, e.observation_space) for e in base.envs]

    async def reset(self, seed: int, rows: int | None = None) -> None:
        self._resetting[:] = False
        self._board.start(self._rows, await self._reset(self._options, seed))

    async def step(self, actions: Array) -> None:
        board, rows = self._board, self._rows
        result = await resolved(self._env.step(board.layout.actions.batched(actions)))
        observations, rewards, *ends, info = result
        observations = board.conform(rows, observations, info)
        terminated, truncated = (np.asarray(flags, bool) for flags in ends)
        ended = terminated | truncated

        # `starting` rows hold the first observation of a new episode, not the result of a step.
        reached, starting, stepped = observations, self._resetting, ~self._resetting
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            reached, starting = observations.copy(), ended
            for i in ended.nonzero()[0].tolist():
                reached[i] = board.conform(int(rows[i]), info["final_obs"][i], {})
            board.note(info.get("final_info", {}), ended)
        board.note(info, ~starting)
        board.step_many(
            rows[stepped],
            reached[stepped],
            np.asarray(rewards)[stepped],
            terminated[stepped],
            truncated[stepped],
        )
        if (self._mode is AutoresetMode.DISABLED or self._options) and ended.any():
            board.start(rows[starting & ~ended], observations[starting & ~ended])
            # Options can't reach an automatic reset, so with them it is done, or redone, here.
            observations = await self._reset({**self._options, "reset_mask": ended}, None)
            starting, self._resetting = ended, np.zeros_like(ended)
        if starting.any():
            board.start(rows[starting], observations[starting])

    def finish(self, result: None) -> bool:
        return False

    async def restart(self) -> None:
        pass

    async def _reset(self, options: Options, seed: int | None) -> Array:
        first = opening(await resolved(reset(self._env, options, seed)))
        return self._board.conform(self._rows, *first)


def resets_on_request(env: Any) -> bool:
    """Whether it can reset some of its rows and leave the others alone."""
    base = getattr(env, "unwrapped", env)
    is_general = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
    return is_general or _autoreset_mode(base) is AutoresetMode.DISABLED


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: vector envs may share one `metadata` dict with other instances.
    declared = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env, "autoreset_mode", declared))
