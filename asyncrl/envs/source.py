"""From what the user passes as `env` to envs that can be built, in any process, and closed."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium

from asyncrl.envs.adapters import AsyncEnv, Envs, SyncEnvs, VectorEnvs, resolved
from asyncrl.envs.board import Board
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import AsyncRLError, EnvError, PolicyError, SettingsError
from asyncrl.tasks import CLEANUP_SECONDS, finish_undisturbed, natively, off_loop

EnvLike = str | Callable[[], Any]

_in_use: set[int] = set()  # the ids of this process's open envs


@dataclass(frozen=True)
class EnvSource:
    """A factory, and what building one env showed about the envs that it makes."""

    name: str
    id: str | None  # None unless the user gave a Gymnasium id
    factory: Callable[[], Any]
    spaces: Spaces
    is_async: bool
    vector_size: int | None  # None unless the factory makes vector envs
    reward_threshold: float | None

    def batch_shape(self, rows: int) -> tuple[int, ...]:
        """The leading axes of the actions that `rows` opened envs take: none for one async env."""
        return () if self.is_async and not self.vector_size else (rows,)

    @asynccontextmanager
    async def open(self, board: Board, first_row: int, rows: int) -> AsyncIterator[Envs]:
        """Envs for `rows` rows. Enter this `natively`; an error inside becomes an `EnvError`."""
        with blamed_on(self.name):
            async with AsyncExitStack() as stack:
                if self.vector_size:
                    yield VectorEnvs(await _build(self.factory, stack), board, first_row)
                elif self.is_async:
                    yield AsyncEnv(await _build(self.factory, stack), board, first_row)
                else:
                    envs = [await _build(self.factory, stack) for _ in range(rows)]
                    yield SyncEnvs(envs, board, first_row)


def factory_of(env: EnvLike) -> Callable[[], Any]:
    if isinstance(env, str):
        return partial(gymnasium.make, env, disable_env_checker=True)
    if not callable(env):
        raise SettingsError(
            f"env must be a Gymnasium id or a function that makes an env, not {env!r}; "
            "every actor builds its own, so pass something like `lambda: MyEnv()`"
        )
    return env


def label_of(env: EnvLike) -> str:
    """What to call an env before one has been built."""
    return env if isinstance(env, str) else getattr(env, "__qualname__", f"{env!r:.80}")


async def probe(env: EnvLike) -> EnvSource:
    """Build one env, look at it and close it."""
    return await natively(partial(_probe, env))


async def _probe(env: EnvLike) -> EnvSource:
    factory = factory_of(env)
    # An id may import a simulator, which is slow. A factory may need the running loop.
    build = partial(off_loop, factory) if isinstance(env, str) else factory
    name = label_of(env)
    with blamed_on(name):
        async with AsyncExitStack() as stack:
            built = await _build(build, stack)
            if not isinstance(env, str):
                name = _name_of(built)
            with blamed_on(name):
                return _describe(
                    built, name, built.spec.id if isinstance(env, str) else None, factory
                )


def _name_of(env: Any) -> str:
    spec = getattr(env, "spec", None)
    return str(getattr(spec, "id", type(getattr(env, "unwrapped", env)).__name__))


def blame(name: str, error: Exception) -> EnvError:
    """An `EnvError` that names the env. If the env itself raised, that is the cause."""
    if isinstance(error, AsyncRLError):
        return EnvError(f"env {name}: {error}")
    blamed = EnvError(f"env {name} raised {type(error).__name__}: {error}")
    blamed.__cause__ = error
    return blamed


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (EnvError, PolicyError):
        raise
    except Exception as error:
        blamed = blame(name, error)
        raise blamed from blamed.__cause__
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise EnvError(f"env {name} awaited something that had been cancelled") from error


def _describe(env: Any, name: str, env_id: str | None, factory: Callable[[], Any]) -> EnvSource:
    is_vector = hasattr(env, "single_observation_space")
    prefix = "single_" if is_vector else ""
    members = (f"{prefix}observation_space", f"{prefix}action_space", "reset", "step")
    if missing := [member for member in members if not hasattr(env, member)]:
        raise SettingsError(f"the factory returned {env!r:.80}, which has no {', '.join(missing)}")
    return EnvSource(
        name=name,
        id=env_id,
        factory=factory,
        spaces=Spaces(getattr(env, members[0]), getattr(env, members[1])),
        is_async=inspect.iscoroutinefunction(env.step),
        vector_size=env.num_envs if is_vector else None,
        reward_threshold=getattr(getattr(env, "spec", None), "reward_threshold", None),
    )


async def _build(factory: Callable[[], Any], stack: AsyncExitStack) -> Any:
    env = await resolved(factory())
    identity = id(getattr(env, "unwrapped", env))
    if identity in _in_use:
        raise SettingsError(
            "the factory returned an env that is already in use; it must make a new one each time"
        )
    _in_use.add(identity)
    stack.callback(_in_use.discard, identity)
    if hasattr(env, "close"):
        stack.push_async_exit(partial(_close, env))
    return env


async def _close(env: Any, kind: object, earlier: BaseException | None, trace: object) -> None:
    """Close the env. If that fails too, an earlier error stays the one that is raised."""
    finish_undisturbed()
    try:
        async with asyncio.timeout(CLEANUP_SECONDS):
            await resolved(env.close())
    except Exception as error:
        if earlier is None:
            raise
        if isinstance(earlier, Exception):
            earlier.add_note(f"Closing the env then raised {error!r}")
        else:  # cancelled, so there is no caller left to tell
            context = {"message": f"env {_name_of(env)} failed to close", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)
