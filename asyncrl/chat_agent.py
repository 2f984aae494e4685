"""A language model to talk to, in scripts and in async programs. See docs/language.md."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import IO, TYPE_CHECKING, Any, Self, cast

from asyncrl.agents import BaseAgent
from asyncrl.envs.text import Messages, checked_chat
from asyncrl.errors import SettingsError, require_extra
from asyncrl.files import PathLike
from asyncrl.models.checkpoint import Place
from asyncrl.models.config import LONGEST_TEXT

if TYPE_CHECKING:
    import torch

    from asyncrl.language.speaker import Manner, Transcript


class ChatAgent(BaseAgent):
    """Replies to a conversation, and remembers none. Concurrent calls are batched."""

    def __init__(
        self, model: Any, tokenizer: Any, device: str | torch.device | None = None
    ) -> None:
        """It takes the model over: that is moved to `device`, if one is given, and set to eval."""
        require_extra("language", "transformers")
        from asyncrl.language.loading import require_supported
        from asyncrl.language.speaker import Speaker

        require_supported(model)
        if not hasattr(tokenizer, "apply_chat_template"):
            raise SettingsError(f"tokenizer must be one of transformers, not {tokenizer!r:.80}")
        self.model = (model if device is None else model.to(device)).eval()
        self.tokenizer = tokenizer
        self._speaker = Speaker(self.model, tokenizer, LONGEST_TEXT, secrets.randbits(62))

    def chat(
        self,
        input: str,
        history: Sequence[str] = (),
        *,
        system: str | None = None,
        max_new_tokens: int = 256,
        temperature: float = 0,
    ) -> str:
        """The reply to `input`. `history` has the turns before it, and ends with the model's."""
        turns = [*history, input] if isinstance(history, list | tuple) else None
        if turns is None or not all(isinstance(turn, str) for turn in turns):
            raise SettingsError("input must be a string, and history a list of strings")
        roles = ("user", "assistant")
        messages = [
            {"role": roles[(len(turns) - 1 - i) % 2], "content": t} for i, t in enumerate(turns)
        ]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        request = self._speaker.request(*self._prepare(messages, max_new_tokens, temperature))
        try:
            self._speaker.writer.submit([request])
            request.done.result()
        finally:
            request.is_wanted = False
        return str(self._speaker.dialogue.message(request.tokens)["content"])

    async def reply(
        self, messages: str | Messages, *, max_new_tokens: int = 256, temperature: float = 0
    ) -> str:
        """`chat`, for async programs."""
        message = await self._speaker.reply(*self._prepare(messages, max_new_tokens, temperature))
        return str(message["content"])

    def save(self, path: Place) -> None:
        """Write a folder that transformers opens; or to a stream, a zip of that folder."""
        from asyncrl.language.folders import write_folder, write_zip

        if hasattr(path, "write"):
            write_zip(self.model, self.tokenizer, cast(IO[bytes], path))
        else:
            write_folder(self.model, self.tokenizer, path)

    @classmethod
    def load(
        cls,
        agent_path: Place,
        tokenizer: Any = None,
        disable_cuda: bool = True,
        *,
        base: PathLike | None = None,
    ) -> Self:
        """From what training or `save` wrote, a Hugging Face folder, or a name on the hub.

        A checkpoint names the model that it was trained from. If that has moved, give it as `base`.
        """
        require_extra("language", "transformers")
        import torch

        from asyncrl.language.folders import read_model

        device = torch.device("cpu" if disable_cuda or not torch.cuda.is_available() else "cuda")
        return cls(*read_model(agent_path, tokenizer, base), device)

    def _prepare(
        self, messages: str | Messages, max_new_tokens: int, temperature: float
    ) -> tuple[Transcript, Manner]:
        from asyncrl.language.speaker import Manner

        said, most, temperature = checked_chat(messages, max_new_tokens, temperature)
        return self._speaker.fitted(said, most), Manner(most, temperature)
