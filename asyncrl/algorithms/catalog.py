"""Algorithms as plain data, for checkpoints, run folders and configuration files."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from asyncrl.algorithms.base import Algorithm
from asyncrl.algorithms.dqn import DQN
from asyncrl.algorithms.grpo import GRPO
from asyncrl.algorithms.impala import IMPALA
from asyncrl.algorithms.off_policy import OffPolicy
from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.algorithms.schedule import Schedule
from asyncrl.errors import SettingsError
from asyncrl.models.config import CUSTOM, Head

ALGORITHMS: dict[str, type[PPO | IMPALA | DQN | SAC | GRPO]] = {
    "ppo": PPO,
    "impala": IMPALA,
    "dqn": DQN,
    "sac": SAC,
    "grpo": GRPO,
}


def describe_algorithm(algorithm: Algorithm) -> dict[str, Any]:
    """Its name under "algo", and its hyperparameters under "algorithm"."""
    kind: type = type(algorithm)
    built_in = (name for name, known in ALGORITHMS.items() if known is kind)
    names = [field.name for field in fields(kind)] if is_dataclass(kind) else []
    values = {name: _plain(getattr(algorithm, name)) for name in names}
    if values.pop("transform", None) is not None:  # code is never stored
        values["transform"] = CUSTOM
    return {"algo": next(built_in, f"{kind.__module__}.{kind.__name__}"), "algorithm": values}


def algorithm_from(description: Mapping[str, Any]) -> Algorithm:
    """The inverse of `describe_algorithm`, for the built-in ones."""
    name = description["algo"]
    if not isinstance(name, str) or name not in ALGORITHMS:
        raise SettingsError(
            f"algo is {name!r}, but only {', '.join(ALGORITHMS)} are built in; "
            "pass any other to Trainer yourself"
        )
    if description["algorithm"].get("transform") == CUSTOM:
        raise SettingsError(
            "this run has your own transform, whose code a checkpoint never holds; pass its "
            f"algorithm again, as in {name.upper()}(transform=...)"
        )
    known = {field.name for field in fields(ALGORITHMS[name])}
    if unknown := sorted(description["algorithm"].keys() - known):
        raise SettingsError(f"{name} has no {' or '.join(unknown)}")
    values: dict[str, Any] = {
        key: _schedule(key, value) if isinstance(value, Mapping) else value
        for key, value in description["algorithm"].items()
    }
    return ALGORITHMS[name](**values)


def head_for(algorithm: Algorithm) -> Head:
    return algorithm.head if isinstance(algorithm, OffPolicy) else "distribution"


def _plain(value: Any) -> Any:
    if isinstance(value, Schedule):
        return {str(steps): rate for steps, rate in value.points.items()}
    return value.item() if hasattr(value, "item") and not getattr(value, "ndim", 1) else value


def _schedule(name: str, points: Mapping[str, Any]) -> Schedule:
    try:
        by_steps = {int(float(steps)): value for steps, value in points.items()}
    except (ValueError, OverflowError):
        raise SettingsError(f"the keys of {name} must be step counts, not {list(points)}") from None
    return Schedule(by_steps)
