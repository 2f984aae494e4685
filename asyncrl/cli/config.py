"""The settings of `asyncrl train` as one nested dict, from a run folder, a file and the flags."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from asyncrl.cli.flags import (
    AlgorithmFlags,
    LimitFlags,
    LoggingFlags,
    ModelFlags,
    RunFlags,
    SupervisionFlags,
)
from asyncrl.errors import SettingsError

Config = dict[str, Any]

MAX_FILE_BYTES = 1 << 20
LIMITS = ("steps", "seconds", "until_return")
TABLES = {
    "algorithm": AlgorithmFlags,
    "model": ModelFlags,
    "limits": LimitFlags,
    "supervision": SupervisionFlags,
    "logging": LoggingFlags,
}
# Each setting's table; "" is the top level.
_HOMES = {"env": ""} | {
    field.name: table for table, kind in {"": RunFlags, **TABLES}.items() for field in fields(kind)
}


def from_flags(env: str | None, *groups: object) -> Config:
    config: Config = {} if env is None else {"env": env}
    for group in groups:
        for name, value in vars(group).items():
            if value is not None:
                is_rate = isinstance(group, AlgorithmFlags) and isinstance(value, str)
                table = config.setdefault(_HOMES[name], {}) if _HOMES[name] else config
                table[name] = _rate(name, value) if is_rate else value
    return config


def from_file(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES:,} bytes")
        config = tomllib.loads(data.decode("utf-8-sig"), parse_float=_number)
    except OSError as error:
        raise SettingsError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not TOML in UTF-8: {error}") from error
    require_known_keys(config, str(path))
    return config


def require_known_keys(config: Config, source: str) -> None:
    for key, value in config.items():
        if key not in TABLES:
            _require_at_home(key, "", isinstance(value, dict), source)
        elif not isinstance(value, dict):
            hint = '; the algorithm is named by algo = "..."' if key == "algorithm" else ""
            raise SettingsError(f"{source}: {key} must be a table, [{key}]{hint}")
        else:
            for inner in value:
                _require_at_home(inner, key, False, source)


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Config:
    tables = {table: {**base.get(table, {}), **over.get(table, {})} for table in TABLES}
    return {**base, **over, **tables}


def _require_at_home(key: str, table: str, is_table: bool, source: str) -> None:
    if _HOMES.get(key) == table:
        return
    where = f" in [{table}]" if table else ""
    spelling = key.lower().replace("-", "_")
    if is_table:
        close = difflib.get_close_matches(spelling, TABLES, 1)
        mend = f"did you mean [{close[0]}]?" if close else f"the tables are {', '.join(TABLES)}"
    elif close := difflib.get_close_matches(spelling, _HOMES, 1):
        home = _HOMES[close[0]]
        place = f" in [{home}]" if home else " at the top, before any table"
        mend = f"did you mean {close[0]}{'' if home == table else place}?"
    else:
        known = (name for name, home in _HOMES.items() if home == table)
        mend = f"the settings there are {', '.join(known)}"
    raise SettingsError(f"{source}: {key!r:.80} is not a setting{where}; {mend}")


def _number(text: str) -> float:
    """So that 1e5 serves where an integer is wanted."""
    return int(value) if (value := float(text)).is_integer() else value


def _rate(name: str, text: str) -> float | dict[str, float]:
    try:
        if ":" not in text:
            return float(text)
        return {steps: float(value) for steps, value in (p.split(":") for p in text.split(","))}
    except ValueError:
        raise SettingsError(
            f"{name} must be a number, or a schedule such as 0:3e-4,1e6:0, not {text!r:.80}"
        ) from None
