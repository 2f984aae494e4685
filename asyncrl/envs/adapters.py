"""Single and vector envs, synchronous or async, behind the one interface that actors step."""

import inspect
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformObservation

from asyncrl.arrays import Array
from asyncrl.envs.board import Board
from asyncrl.errors import ObservationError, SettingsError


class Envs(Protocol):
    """Envs that write to consecutive rows of a board."""

    async def reset(self, seed: int, rows: int | None = None) -> None:
        """Start an episode in all rows, or at least the first `rows`; the i-th with `seed + i`."""

    def step(self, actions: Array) -> Awaitable[Any]:
        """Step the rows that are in an episode. Pass the result to `finish` without an await.

        The two halves let an actor await an async env's own coroutine, with none in between.
        """

    def finish(self, result: Any) -> bool:
        """Complete a step. True if some rows now wait for `restart`."""

    async def restart(self) -> None:
        """Start an episode in the rows that wait for one."""


async def resolved(result: Any) -> Any:
    """The result of a call that may or may not have been async."""
    return await result if inspect.isawaitable(result) else result


class AsyncEnv:
    def __init__(self, env: Any, board: Board, row: int) -> None:
        self._env = env
        self._board = board
        self._row = row
        self.step = env.step
        self.finish = partial(board.step, row)

    async def reset(self, seed: int, rows: int | None = None) -> None:
        self._board.start(self._row, _first_observation(await resolved(self._env.reset(seed=seed))))

    async def restart(self) -> None:
        self._board.start(self._row, _first_observation(await resolved(self._env.reset())))


class SyncEnvs:
    """Plain envs, stepped one after another."""

    def __init__(self, envs: Sequence[Any], board: Board, first_row: int) -> None:
        self._envs = list(enumerate(envs, first_row))
        self._board = board
        self._ended: dict[int, Any] = {}

    async def reset(self, seed: int, rows: int | None = None) -> None:
        self._ended = dict(self._envs)
        for offset, (row, env) in enumerate(self._envs[:rows]):
            self._board.start(row, _first_observation(env.reset(seed=seed + offset)))
            del self._ended[row]

    async def step(self, actions: Array) -> None:
        write, ended = self._board.step, self._ended
        for (row, env), action in zip(self._envs, actions, strict=True):
            if row not in ended and write(row, env.step(action)):
                ended[row] = env

    def finish(self, result: None) -> bool:
        return bool(self._ended)

    async def restart(self) -> None:
        for row, env in self._ended.items():
            self._board.start(row, _first_observation(env.reset()))
        self._ended.clear()


class VectorEnvs:
    """A Gymnasium `VectorEnv`, in any autoreset mode. It restarts its rows within `step`."""

    def __init__(self, env: Any, board: Board, first_row: int) -> None:
        self._env = env
        self._board = board
        self._rows = np.arange(first_row, first_row + env.num_envs)
        self._resetting = np.zeros(env.num_envs, bool)  # rows whose next "step" is a reset
        base = getattr(env, "unwrapped", env)
        self._mode = _autoreset_mode(base)
        if self._mode is AutoresetMode.SAME_STEP and isinstance(base, SyncVectorEnv):
            # It keeps `final_obs` uncopied over the reset, which may write to the same buffer.
            base.envs = [TransformObservation(e, np.copy, e.observation_space) for e in base.envs]

    async def reset(self, seed: int, rows: int | None = None) -> None:
        self._resetting[:] = False
        reset = await resolved(self._env.reset(seed=seed))
        self._board.start(self._rows, _first_observation(reset))

    async def step(self, actions: Array) -> None:
        board, rows = self._board, self._rows
        observations, rewards, *ends, info = await resolved(self._env.step(actions))
        observations = board.conform(observations, rows.shape)
        terminated, truncated = (np.asarray(flags, bool) for flags in ends)
        ended = terminated | truncated

        # `starting` rows hold the first observation of a new episode, not the result of a step.
        reached, starting = observations, self._resetting
        stepped: Array | slice = slice(None)
        if self._mode is AutoresetMode.NEXT_STEP:
            stepped, self._resetting = ~starting, ended
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            reached, starting = observations.copy(), ended
            reached[ended] = [board.conform(info["final_obs"][i]) for i in ended.nonzero()[0]]
        board.step_many(
            rows[stepped],
            reached[stepped],
            np.asarray(rewards)[stepped],
            terminated[stepped],
            truncated[stepped],
        )
        if self._mode is AutoresetMode.DISABLED and ended.any():
            reset = await resolved(self._env.reset(options={"reset_mask": ended.copy()}))
            observations, starting = board.conform(_first_observation(reset), rows.shape), ended
        if starting.any():
            board.start(rows[starting], observations[starting])

    def finish(self, result: None) -> bool:
        return False

    async def restart(self) -> None:
        pass


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first: vector envs may share one `metadata` dict with other instances.
    declared = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env, "autoreset_mode", declared))


def _first_observation(reset: Any) -> Any:
    if inspect.iscoroutine(reset):
        reset.close()
        raise SettingsError(
            "its reset is async but its step is not; make both `async def`, and pass the env "
            "as a factory with no Gymnasium wrappers around it"
        )
    if not (isinstance(reset, tuple) and len(reset) == 2 and isinstance(reset[1], dict)):
        raise ObservationError(f"reset must return (observation, info), not {reset!r:.80}")
    return reset[0]
