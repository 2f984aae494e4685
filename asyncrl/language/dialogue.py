"""From messages to tokens by a chat template, and from a model's tokens to a message."""

import re
import secrets
import threading
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from asyncrl.envs.text import Messages
from asyncrl.errors import SettingsError

# For a tokenizer that has none. A reply is then one line.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] + '\n' }}"
    "{% endfor %}Assistant:"
)


class Dialogue:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        self._turn = threading.Lock()  # the tokenizer keeps a call's options as its own state
        self._template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        ends = model.generation_config.eos_token_id
        stops = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        if self._template is not None:
            breaks = [self._encode(text) for text in ("\n", "\n\n")]
            stops += [tokens[-1] for tokens in breaks if tokenizer.decode(tokens[-1:]).isspace()]
        self.stops = frozenset(stops) - {None}
        added = tokenizer.added_tokens_decoder.values()
        specials = sorted((token.content for token in added if token.special), key=len)
        self._special = re.compile("|".join(map(re.escape, reversed(specials))) or "(?!)")
        self._mark = secrets.token_hex(8)

    def opening(self, messages: Messages, tools: Any = None) -> list[int]:
        """Up to where the model speaks."""
        return self._tokens(self._render(messages, tools))

    def sequel(self, reply: Sequence[int], messages: Messages) -> list[int]:
        """What comes between the tokens of a reply and the next one, once `messages` are said."""
        stand_in = f"reply{self._mark}"
        before = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": stand_in}]
        text = self._render(before + messages, None).partition(stand_in)[2]
        if reply[-1] in self.stops:  # which the template would say again
            text = text.removeprefix(self._tokenizer.decode(reply[-1:]))
        return self._tokens(text)

    def message(self, reply: Sequence[int]) -> dict[str, Any]:
        words = reply[:-1] if reply and reply[-1] in self.stops else reply
        text = self._tokenizer.decode(list(words), skip_special_tokens=True)
        return {"role": "assistant", "content": text if self._template is None else text.strip()}

    def _render(self, messages: Messages, tools: Any) -> str:
        """A special token's name in a message is only text, so it is disguised until `_tokens`."""

        def disguise(found: re.Match[str]) -> str:
            return f"<{self._mark}{found[0].encode().hex()}>"

        safe = [m | {"content": self._special.sub(disguise, m["content"])} for m in messages]
        try:
            text: str = self._tokenizer.apply_chat_template(
                safe,
                tools,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except TemplateError as error:
            raise SettingsError(
                f"the model's chat template refuses these messages: {error}"
            ) from None
        return text

    def _tokens(self, text: str) -> list[int]:
        tokens = []
        for index, part in enumerate(re.split(f"<{self._mark}([0-9a-f]+)>", text)):
            is_name = index % 2 == 1
            tokens += self._encode(bytes.fromhex(part).decode() if is_name else part, is_name)
        return tokens

    def _encode(self, text: str, is_only_text: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON allows half of a surrogate pair
        with self._turn:
            tokens: list[int] = self._tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=is_only_text, verbose=False
            )
        return tokens
