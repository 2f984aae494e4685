"""What one env shows about all those that its factory makes."""

import inspect
import math
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from asyncrl.envs import ids
from asyncrl.envs.actions import MASK, Actions
from asyncrl.envs.adapters import opening, resolved
from asyncrl.envs.layout import observes_mask
from asyncrl.envs.masks import mask_method
from asyncrl.envs.pool import Pool
from asyncrl.envs.source import (
    EnvLike,
    EnvSource,
    blamed_on,
    build,
    built_name,
    factory_of,
    label_of,
)
from asyncrl.envs.spaces import Spaces
from asyncrl.envs.teams import team_spaces
from asyncrl.envs.turns import Turns
from asyncrl.envs.vectors import resets_on_request
from asyncrl.errors import SettingsError
from asyncrl.tasks import natively, off_loop


async def probe(env: EnvLike, central: bool = False, turns: Turns | None = None) -> EnvSource:
    """Build one env, look at it and close it. With `central`, its state is wanted too."""
    return await natively(partial(_probe, env, central, turns))


async def _probe(env: EnvLike, central: bool, turns: Turns | None) -> EnvSource:
    factory, name = factory_of(env), label_of(env)
    env_id = env if isinstance(env, str) else None
    with blamed_on(name):
        async with AsyncExitStack() as stack:
            make: Callable[[], Any] = factory
            if isinstance(env, Pool):
                leases = env.borrow(1)
                stack.callback(env.give_back, leases)
                make = partial(factory, leases[0].resource)
            elif env_id and ":" not in env_id:  # a factory may need the running loop
                make = partial(off_loop, factory)  # it may import a simulator, which is slow
            built = await build(make, stack, turns)
            name = env_id or built_name(built)
            with blamed_on(name):
                return await _describe(built, name, env_id, factory, central)


async def _describe(
    env: Any, name: str, env_id: str | None, factory: Callable[..., Any], central: bool
) -> EnvSource:
    is_vector, is_team = hasattr(env, "single_observation_space"), hasattr(env, "possible_agents")
    prefix = "single_" if is_vector else ""
    members = (f"{prefix}observation_space", f"{prefix}action_space", "reset", "step")
    if missing := [member for member in members if not hasattr(env, member)]:
        raise SettingsError(f"the factory returned {env!r:.80}, which has no {', '.join(missing)}")
    spaces = team_spaces(env) if is_team else Spaces(*(getattr(env, m) for m in members[:2]))
    _require_seedable(env)
    if central and not (is_team and hasattr(env, "state_space")):
        raise SettingsError("a central critic needs a PettingZoo env with state() and state_space")

    masked = has_mask_method = False
    if Actions(spaces.action_space).logits:
        has_mask_method = not (is_team or observes_mask(spaces) or mask_method(env) is None)
        masked = has_mask_method or observes_mask(spaces) or await _info_has_mask(env, is_team)
        if is_team and not masked and mask_method(env) is not None:
            raise SettingsError(
                "its action_masks() doesn't say whose masks they are; put each agent's in "
                f"infos[agent][{MASK!r}], or under that key in its observation"
            )
    return EnvSource(
        name=name,
        id=env_id,
        factory=factory,
        spaces=replace(spaces, masked=masked, state_space=env.state_space if central else None),
        is_async=inspect.iscoroutinefunction(env.step),
        is_team=is_team,
        size=env.num_envs if is_vector else len(env.possible_agents) if is_team else None,
        has_mask_method=has_mask_method,
        takes_options=not is_vector or resets_on_request(env),
        reward_threshold=getattr(getattr(env, "spec", None), "reward_threshold", None),
        reward_limit=1 if env_id and ids.is_atari(env_id) else math.inf,
    )


def _require_seedable(env: Any) -> None:
    try:
        inspect.signature(env.reset).bind(seed=0)
    except TypeError:
        raise SettingsError(
            "its reset takes no seed, as in the old gym; give it Gymnasium's "
            "reset(self, *, seed=None, options=None), which returns (observation, info)"
        ) from None
    except ValueError:
        pass  # it is written in C, and has no signature


async def _info_has_mask(env: Any, is_team: bool) -> bool:
    result = env.reset(seed=None)
    _, info = opening(await resolved(result) if inspect.iscoroutinefunction(env.step) else result)
    return any(
        MASK in own for own in (info.values() if is_team else [info]) if isinstance(own, dict)
    )
