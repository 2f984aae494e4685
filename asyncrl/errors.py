"""Every error that asyncrl raises on purpose."""

import importlib
import math
from numbers import Integral, Real


class AsyncRLError(Exception):
    """Base of asyncrl's errors. Each message names the cause and the mend."""


class SettingsError(AsyncRLError, ValueError):
    """A setting or an argument is impossible."""


class UsageError(AsyncRLError, RuntimeError):
    """A call came at the wrong time, such as `run` on a closed trainer."""


class EnvError(AsyncRLError):
    """An env is unknown or unsupported, raised, or returned something unusable."""


class ObservationError(AsyncRLError, ValueError):
    """An observation doesn't fit its space, or a reward is not finite."""


class PolicyError(AsyncRLError):
    """A policy can't answer: its model failed."""


class EpisodeError(AsyncRLError):
    """An episode is unknown or over, or a decision takes no more rewards."""


class OverloadedError(AsyncRLError):
    """Too many requests or episodes are open. The call had no effect, and may be made again."""


class UnavailableError(AsyncRLError):
    """A server did not answer in time."""


class CheckpointError(AsyncRLError):
    """A checkpoint can't be read or written."""


class LearnerError(AsyncRLError):
    """An update failed or diverged."""


class ProcessError(AsyncRLError):
    """A child process died or stopped answering."""


class ProtocolError(AsyncRLError):
    """A message is malformed or too large."""


BY_NAME = {error.__name__: error for error in AsyncRLError.__subclasses__()}


def require_int(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise SettingsError(f"{name} must be an integer of at least {minimum}, not {value!r}")


def require_number(
    name: str,
    value: object,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: float = -math.inf,
) -> None:
    """Refuse all but a finite number in [low, high] that is greater than `above`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise SettingsError(f"{name} must be a finite number, not {value!r}")
    if float(value) <= above:
        raise SettingsError(f"{name} must be greater than {above:g}, not {value!r}")
    if not low <= float(value) <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise SettingsError(f"{name} must be {bounds}, not {value!r}")


def require_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise SettingsError(f"{name} must be an asyncrl.{kind.__name__}, not {value!r:.80}")


def require_one_of(name: str, value: object, allowed: tuple[object, ...]) -> None:
    if not any(type(value) is type(option) and value == option for option in allowed):
        *first, last = map(repr, allowed)
        raise SettingsError(f"{name} must be {', '.join(first)} or {last}, not {value!r:.80}")


def require_extra(extra: str, *modules: str) -> None:
    """Import the modules, or say which extra brings them."""
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise SettingsError(
                f'{error.name} is not installed; run: pip install "asyncrl[{extra}]"'
            ) from None
