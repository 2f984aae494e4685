"""Envs from their names, with the preprocessing that is standard for their family."""

import importlib
import re
from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FilterObservation, FrameStackObservation

from asyncrl.errors import SettingsError, require_extra

_ATARI = re.compile(r"ALE/[\w-]+|\w+NoFrameskip-v4")
_MINIGRID = re.compile(r"MiniGrid-[\w-]+")


def make(name: str, **options: Any) -> Any:
    """An env from a Gymnasium id, or from `module:factory`."""
    module, _, attribute = name.rpartition(":")
    if module and (factory := _factory(module, attribute)) is not None:
        return factory(**options)
    options["disable_env_checker"] = True
    if is_atari(attribute):
        require_extra("atari", "ale_py", "cv2")
        frames = AtariPreprocessing(gymnasium.make(name, frameskip=1, **options))
        return FrameStackObservation(frames, 4)
    if _MINIGRID.fullmatch(attribute):
        require_extra("minigrid", "minigrid")
        return FilterObservation(gymnasium.make(name, **options), ["image", "direction"])
    if name in gymnasium.registry and ".mujoco." in str(gymnasium.registry[name].entry_point):
        require_extra("mujoco", "mujoco", "imageio")
    return gymnasium.make(name, **options)


def _factory(module_name: str, attribute: str) -> Any:
    """None if importing the module has registered `attribute` as an id."""
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise SettingsError(
            f"there is no module {module_name}; name one as you would import it, with no .py"
        ) from None
    if not attribute.isidentifier() or any(
        s.name == attribute for s in gymnasium.registry.values()
    ):
        return getattr(module, attribute, None)
    if not callable(getattr(module, attribute, None)):
        raise SettingsError(f"the module {module_name} has no function or class {attribute}")
    return getattr(module, attribute)


def is_atari(name: str) -> bool:
    return bool(_ATARI.fullmatch(name.rpartition(":")[2]))


def is_known(name: str) -> bool:
    """Whether `make` can build it without importing a module that the name chooses."""
    return name in gymnasium.registry or any(p.fullmatch(name) for p in (_ATARI, _MINIGRID))
