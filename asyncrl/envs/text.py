"""Tasks for a language model. See docs/language.md."""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from asyncrl.envs.source import EnvSource
from asyncrl.envs.spaces import Spaces
from asyncrl.errors import SettingsError, require_int, require_number
from asyncrl.files import PathLike

Row = Mapping[str, Any]
Messages = list[dict[str, Any]]

PADDING = -1


class TextTask:
    """Rows, and either a `reward(messages, row)` for a reply to each one's prompt, or an `env`.

    The rows are a list, or the path of a JSON Lines file. `env` makes an env for one conversation.
    """

    def __init__(
        self,
        rows: Iterable[Row | str] | PathLike,
        reward: Callable[[Messages, Any], Any] | None = None,
        *,
        env: Callable[[], Any] | None = None,
    ) -> None:
        judge = reward if env is None else env
        if not callable(judge) or None not in (reward, env):
            raise SettingsError(
                "a TextTask needs either reward, a function of the messages and the row, or env, "
                "a function that makes an env"
            )
        self.reward, self.env = reward, env
        self.name = f"TextTask({getattr(judge, '__qualname__', type(judge).__name__)})"
        self.is_async = env is not None or inspect.iscoroutinefunction(reward)
        if isinstance(rows, Mapping) or not isinstance(rows, Iterable | os.PathLike):
            raise SettingsError(f"rows must be a list or a JSON Lines file, not {rows!r:.80}")
        if isinstance(rows, str | os.PathLike):
            named = _read(Path(rows).expanduser())
        else:
            named = ((f"row {index}", row) for index, row in enumerate(rows))
        self.rows = [self._checked(name, row) for name, row in named]
        if not self.rows:
            raise SettingsError("a TextTask needs at least one row")

    def __len__(self) -> int:
        return len(self.rows)

    def source(self, max_length: int) -> EnvSource:
        """A step is a whole conversation: its tokens, and the log-probabilities of the model's."""
        tokens = Box(PADDING, np.iinfo(np.int32).max, (max_length,), np.int32)
        return EnvSource(
            name=self.name,
            id=None,
            factory=lambda: self,
            spaces=Spaces(tokens, Box(-np.inf, 0, (max_length,), np.float32)),
            is_async=self.is_async,
            is_team=False,
            size=None,
            has_mask_method=False,
            takes_options=False,
            reward_threshold=None,
        )

    def _checked(self, name: str, row: object) -> Row:
        row = {"prompt": row} if isinstance(row, str) else row
        if not isinstance(row, Mapping):
            raise SettingsError(f"{name} must be an object or a prompt, not {row!r:.80}")
        if self.env is None:
            if "prompt" not in row:
                raise SettingsError(f'{name} has no "prompt"; its keys are {list(row)!r:.200}')
            as_messages(row["prompt"], f"the prompt of {name}")
        return row


def as_messages(said: object, what: str) -> Messages:
    """From a user's text, one message or several."""
    messages = [{"role": "user", "content": said}] if isinstance(said, str) else said
    messages = [messages] if isinstance(messages, Mapping) else messages
    if not (isinstance(messages, list | tuple) and messages and all(map(_is_message, messages))):
        raise SettingsError(
            f"{what} must be text, or messages like {{'role': 'user', 'content': 'Hello'}}, "
            f"not {said!r:.80}"
        )
    return [{**message, "role": message["role"].strip().lower()} for message in messages]


def checked_chat(
    messages: object, max_new_tokens: int, temperature: float
) -> tuple[Messages, int, float]:
    require_int("max_new_tokens", max_new_tokens)
    require_number("temperature", temperature, 0)
    return as_messages(messages, "messages"), int(max_new_tokens), float(temperature)


def _is_message(message: object) -> bool:
    keys = ("role", "content")
    if not (isinstance(message, Mapping) and all(isinstance(message.get(k), str) for k in keys)):
        return False
    return re.fullmatch(r"\w+", message["role"].strip(), re.ASCII) is not None


def _read(path: Path) -> Iterator[tuple[str, object]]:
    name = str(path)
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                name = f"line {number} of {path}"
                if line.strip():
                    yield name, json.loads(line)
    except OSError as error:
        raise SettingsError(f"can't read the rows in {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise SettingsError(f"{path} is not UTF-8; save it as that") from error
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too deep or too long")
        raise SettingsError(f"{name} is not JSON ({cause}); each line must be one row") from error
