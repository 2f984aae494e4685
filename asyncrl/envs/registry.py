"""Gymnasium registrations, carried to child processes that never ran `gymnasium.register`."""

import warnings
from contextlib import suppress
from dataclasses import replace

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator


def export_registry() -> list[bytes]:
    """The registrations that Gymnasium doesn't make itself."""
    exported = []
    for spec in list(gymnasium.registry.values()):
        module = spec.entry_point if isinstance(spec.entry_point, str) else ""
        if module.startswith("gymnasium."):
            continue
        # One that can't travel matters only if it is used, and is then reported as unknown.
        with suppress(Exception):
            if module.startswith("__main__:"):
                spec = replace(spec, entry_point=load_env_creator(module))  # type: ignore[arg-type]
            exported.append(cloudpickle.dumps(spec))
    return exported


def import_registry(exported: list[bytes]) -> None:
    # A package registers its envs again when this process comes to import it.
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
    for data in exported:
        with suppress(Exception):
            spec = cloudpickle.loads(data)
            gymnasium.registry[spec.id] = spec
