"""An env that the user has built already, as something that a trainer can build."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle

from asyncrl.envs.pool import Pool
from asyncrl.envs.proxy import Proxy
from asyncrl.errors import SettingsError


def is_instance(env: Any) -> bool:
    return hasattr(env, "step") and not isinstance(env, type)


def lent(env: Any) -> Pool:
    """The env itself, for one actor in this process. It stays the user's to close."""
    return Pool(_Borrowed, [env])


def copied(env: Any) -> Callable[[], Any]:
    try:
        return partial(cloudpickle.loads, cloudpickle.dumps(env))
    except Exception as error:
        raise SettingsError(
            f"env_num needs copies of the env, which can't be made ({error}); pass a factory"
        ) from error


class _Borrowed(Proxy):
    def close(self) -> None:
        pass
