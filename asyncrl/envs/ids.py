"""Envs from their names, with the preprocessing that is standard for their family."""

import importlib
import re
from typing import Any

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FilterObservation, FrameStackObservation

from asyncrl.errors import require_extra

_ATARI = re.compile(r"ALE/[\w-]+|\w+NoFrameskip-v4")
_MINIGRID = re.compile(r"MiniGrid-[\w-]+")


def make(name: str, **options: Any) -> Any:
    """An env from a Gymnasium id, or from `module:factory`."""
    module, _, attribute = name.rpartition(":")
    if module and attribute.isidentifier() and hasattr(importlib.import_module(module), attribute):
        return getattr(importlib.import_module(module), attribute)(**options)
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


def is_atari(name: str) -> bool:
    return bool(_ATARI.fullmatch(name.rpartition(":")[2]))


def is_known(name: str) -> bool:
    """Whether `make` can build it without importing a module that the name chooses."""
    return name in gymnasium.registry or any(p.fullmatch(name) for p in (_ATARI, _MINIGRID))
