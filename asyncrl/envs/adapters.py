"""Single envs, synchronous or async, behind the one interface that actors step."""

import inspect
from collections.abc import Awaitable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

from asyncrl.arrays import Array
from asyncrl.envs.board import Board
from asyncrl.errors import ObservationError, SettingsError

Options = Mapping[str, Any]  # for every reset, as they stand then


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


class AsyncEnv:
    def __init__(self, env: Any, board: Board, row: int, options: Options) -> None:
        self._env = env
        self._board = board
        self._row = row
        self._options = options
        self.step = env.step
        self.finish = partial(board.step, row)

    async def reset(self, seed: int | None, rows: int | None = None) -> None:
        first = opening(await resolved(reset(self._env, self._options, seed)))
        self._board.start(self._row, self._board.conform(self._row, *first))

    async def restart(self) -> None:
        await self.reset(None)


class SyncEnvs:
    """Plain envs, stepped one after another."""

    def __init__(self, envs: Sequence[Any], board: Board, first_row: int, options: Options) -> None:
        self._envs = list(enumerate(envs, first_row))
        self._board = board
        self._options = options
        self._ended: dict[int, Any] = {}

    async def reset(self, seed: int, rows: int | None = None) -> None:
        self._ended = dict(self._envs)
        for offset, (row, env) in enumerate(self._envs[:rows]):
            self._start(row, env, seed + offset)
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
            self._start(row, env, None)
        self._ended.clear()

    def _start(self, row: int, env: Any, seed: int | None) -> None:
        first = opening(reset(env, self._options, seed))
        self._board.start(row, self._board.conform(row, *first))


async def resolved(result: Any) -> Any:
    """The result of a call that may or may not have been async."""
    return await result if inspect.isawaitable(result) else result


def reset(env: Any, options: Options, seed: int | None) -> Any:
    """Call the env's `reset`, with a copy of the options that it is free to change."""
    return env.reset(seed=seed, options=deepcopy(options)) if options else env.reset(seed=seed)


def opening(result: Any) -> tuple[Any, dict[Any, Any]]:
    """The observation and the info that a `reset` returned."""
    if inspect.iscoroutine(result):
        result.close()
        raise SettingsError(
            "its reset is async but its step is not; make both `async def`, and pass the env "
            "as a factory with no Gymnasium wrappers around it"
        )
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ObservationError(
            "reset must return (observation, info), as in Gymnasium and unlike the old gym, "
            f"not {result!r:.80}"
        )
    return result
