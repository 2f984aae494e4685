"""From what the user passes as `env` to envs that can be built, in any process, and closed."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from asyncrl.envs import ids
from asyncrl.envs.actions import Actions
from asyncrl.envs.adapters import AsyncEnv, Envs, Options, SyncEnvs, resolved
from asyncrl.envs.board import Board
from asyncrl.envs.layout import observes_mask
from asyncrl.envs.masks import with_masks_in_info
from asyncrl.envs.pool import Lease, Pool
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.teams import TeamEnv
from asyncrl.envs.turns import Turns
from asyncrl.envs.vectors import VectorEnvs
from asyncrl.errors import AsyncRLError, EnvError, PolicyError, SettingsError
from asyncrl.tasks import CLEANUP_SECONDS, finish_undisturbed

T = TypeVar("T")
EnvLike = str | Callable[[], Any] | Pool

LEFT_OPEN = "The env failed to close."  # a note on an error

_in_use: set[int] = set()  # the ids of this process's open envs


@dataclass(frozen=True)
class EnvSource:
    """A factory, and what building one env showed about the envs that it makes."""

    name: str
    id: str | None  # None unless the user named the env
    factory: Callable[..., Any] | None  # a pool's takes a resource
    spaces: Spaces
    is_async: bool
    is_team: bool  # a PettingZoo env
    size: int | None  # the rows of a vector env or a team; None for a single env
    has_mask_method: bool
    takes_options: bool  # at every reset
    reward_threshold: float | None
    reward_limit: float = math.inf  # that the learner clips rewards to
    turns: Turns | None = None  # if its envs are built one at a time

    @classmethod
    def without_envs(cls, spaces: Spaces, central: bool) -> "EnvSource":
        """For a trainer whose application supplies the episodes."""
        if central or spaces.state_space is not None:
            raise SettingsError("a central critic needs a PettingZoo env; episodes have no state()")
        has_choices = Actions(spaces.action_space).logits > 0
        if spaces.masked and not has_choices:
            raise SettingsError(f"masked is True, but {spaces.action_space} has no choices to mask")
        return cls(
            name="none: the application's episodes",
            id=None,
            factory=None,
            spaces=replace(spaces, masked=spaces.masked or (has_choices and observes_mask(spaces))),
            is_async=True,
            is_team=False,
            size=None,
            has_mask_method=False,
            takes_options=False,
            reward_threshold=None,
        )

    def require_envs(self, need: str) -> Callable[..., Any]:
        if self.factory is None:
            raise SettingsError(f"{need} needs an env, and this trainer has only Spaces")
        return self.factory

    def batch_shape(self, rows: int) -> tuple[int, ...]:
        """The leading axes of the actions that `rows` opened envs take: none for one async env."""
        return () if self.is_async and not self.size else (rows,)

    def builds(self, rows: int) -> int:
        """How often `open` calls the factory for this many rows."""
        return 1 if self.size else rows

    @asynccontextmanager
    async def open(
        self, board: Board, rows: range, options: Options, leases: Sequence[Lease] = ()
    ) -> AsyncIterator[Envs]:
        """Envs for these rows. Enter this `natively`; an error inside becomes an `EnvError`."""
        with blamed_on(self.name):
            async with AsyncExitStack() as stack:
                envs = []
                for index in range(self.builds(len(rows))):
                    factory = partial(
                        self.require_envs("acting"), *(leases[index] if leases else ())
                    )
                    env = await build(factory, stack, self.turns, must_close=bool(leases))
                    envs.append(with_masks_in_info(env) if self.has_mask_method else env)
                if self.is_team:
                    yield TeamEnv(envs[0], board, rows[0], options)
                elif self.size:
                    yield VectorEnvs(envs[0], board, rows[0], options)
                elif self.is_async:
                    yield AsyncEnv(envs[0], board, rows[0], options)
                else:
                    yield SyncEnvs(envs, board, rows[0], options)


def factory_of(env: EnvLike) -> Callable[..., Any]:
    if isinstance(env, str):
        return partial(ids.make, env)
    if isinstance(env, Pool):
        return env.factory
    if not callable(env):
        raise SettingsError(
            f"env must be a Gymnasium id or a function that makes an env, not {env!r}; "
            "every actor builds its own, so pass something like `lambda: MyEnv()`"
        )
    return env


def label_of(env: EnvLike) -> str:
    """What to call an env before one has been built."""
    if isinstance(env, str):
        return env
    return getattr(factory_of(env), "__qualname__", f"{factory_of(env)!r:.80}")


def built_name(env: Any) -> str:
    spec = getattr(env, "spec", None)
    return str(getattr(spec, "id", type(getattr(env, "unwrapped", env)).__name__))


def blame(name: str, error: Exception) -> EnvError:
    """An `EnvError` that names the env. If the env itself raised, that is the cause."""
    if isinstance(error, AsyncRLError):
        blamed = EnvError(f"env {name}: {error}")
    else:
        blamed = EnvError(f"env {name} raised {type(error).__name__}: {error}")
        blamed.__cause__ = error
    if is_left_open(error):
        blamed.add_note(LEFT_OPEN)
    return blamed


def overdue(name: str, seconds: float) -> EnvError:
    mend = "if that is normal, raise Supervision(step_deadline=)"
    return EnvError(f"env {name}: a call took over {seconds:g} s; {mend}")


async def in_time(call: Awaitable[T], name: str, seconds: float) -> T:
    try:
        async with asyncio.timeout(seconds) as timeout:
            return await call
    except TimeoutError:
        if not timeout.expired():
            raise
        raise overdue(name, seconds) from None


def is_left_open(error: Exception) -> bool:
    return LEFT_OPEN in getattr(error, "__notes__", ())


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


async def build(
    factory: Callable[[], Any], stack: AsyncExitStack, turns: Turns | None, must_close: bool = False
) -> Any:
    """An env that `stack` closes. With `must_close`, failing to is an error even when cancelled."""
    async with turns.take() if turns else nullcontext():
        env = await resolved(factory())
    identity = id(getattr(env, "unwrapped", env))
    if identity in _in_use:
        raise SettingsError(
            "the factory returned an env that is already in use; it must make a new one each time"
        )
    _in_use.add(identity)
    stack.callback(_in_use.discard, identity)
    if hasattr(env, "close"):
        stack.push_async_exit(partial(_close, env, must_close))
    return env


async def _close(
    env: Any, must: bool, kind: object, earlier: BaseException | None, trace: object
) -> None:
    """Close the env. If that fails too, an earlier error stays the one that is raised."""
    finish_undisturbed()
    try:
        async with asyncio.timeout(CLEANUP_SECONDS):
            await resolved(env.close())
    except Exception as error:
        (earlier if isinstance(earlier, Exception) else error).add_note(LEFT_OPEN)
        if earlier is None:
            raise
        if isinstance(earlier, Exception):
            earlier.add_note(f"Closing the env then raised {error!r}")
        else:  # cancelled, so there is no caller left to tell
            context = {"message": f"env {built_name(env)} failed to close", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)
            if must:
                raise
