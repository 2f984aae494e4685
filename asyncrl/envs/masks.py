"""Envs that offer `action_masks()`, made to put the mask in their info like the others."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from asyncrl.envs.actions import MASK
from asyncrl.envs.adapters import resolved
from asyncrl.envs.proxy import Proxy

METHOD = "action_masks"


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The env's `action_masks`, looked for inside wrappers and vector envs too."""
    if hasattr(env, METHOD):
        method: Callable[[], Any] | None = getattr(env, METHOD)
        return method
    base = getattr(env, "unwrapped", env)
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        if all(base.call("has_wrapper_attr", METHOD)):
            return lambda: np.fromiter(base.call(METHOD), object)
        return None
    return mask_method(env.env) if base is not env and hasattr(env, "env") else None


def with_masks_in_info(env: Any) -> Any:
    return _AsyncMasked(env) if inspect.iscoroutinefunction(env.step) else _Masked(env)


class _Masked(Proxy):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._mask: Any = mask_method(env)

    def reset(self, **arguments: Any) -> Any:
        return _with_mask(self.env.reset(**arguments), self._mask())

    def step(self, action: Any) -> Any:
        return _with_mask(self.env.step(action), self._mask())


class _AsyncMasked(_Masked):
    async def reset(self, **arguments: Any) -> Any:
        result = await resolved(self.env.reset(**arguments))
        return _with_mask(result, await resolved(self._mask()))

    async def step(self, action: Any) -> Any:
        return _with_mask(await self.env.step(action), await resolved(self._mask()))


def _with_mask(result: Any, mask: Any) -> Any:
    if not (isinstance(result, tuple | list) and isinstance(result[-1], dict)):
        return result  # for its reader to explain
    return (*result[:-1], result[-1] | {MASK: mask})
