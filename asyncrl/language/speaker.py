"""A language model that holds conversations, and keeps the very tokens of each."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from asyncrl.envs.text import Messages
from asyncrl.language.decoder import FewRowsLinear
from asyncrl.language.dialogue import Dialogue
from asyncrl.language.loading import context_of, load_for_weights, load_tokenizer
from asyncrl.language.writer import Request, Writer
from asyncrl.models.config import LanguageModel
from asyncrl.wire.weights import PolicyState

LEAST_TEMPERATURE = 1e-4  # below which the likeliest token is taken


@dataclass(frozen=True)
class Manner:
    max_new_tokens: int  # in each reply
    temperature: float
    snapshot: PolicyState | None = None


@dataclass
class Transcript:
    messages: Messages
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)  # NaN where a token is not the model's
    versions: list[int] = field(default_factory=list)  # of each reply
    reward: float = 0.0
    is_cut: bool = False  # whether a limit ended it

    def add(self, tokens: list[int], log_probs: list[float] | None = None) -> None:
        self.tokens += tokens
        self.log_probs += log_probs or [math.nan] * len(tokens)


class Speaker:
    def __init__(self, model: Any, tokenizer: Any, max_length: int, seed: int) -> None:
        self.context = context_of(model, max_length)
        self.dialogue = Dialogue(tokenizer, model)
        self.writer = Writer(model, self.dialogue.stops, seed)

    @classmethod
    def load(cls, language: LanguageModel, wanted: str, seed: int) -> Self:
        """Ready for a learner's weights."""
        device = torch.device(
            wanted.replace("auto", "cuda") if torch.cuda.is_available() else "cpu"
        )
        model = load_for_weights(language.name, language.lora_rank, device)
        for layer in model.modules() if device.type == "cpu" else ():
            if type(layer) is nn.Linear and min(layer.weight.shape) > language.lora_rank:
                layer.__class__ = FewRowsLinear
        return cls(model, load_tokenizer(language.name), language.max_length, seed)

    def open(self, messages: Messages, tools: Any = None) -> Transcript:
        transcript = Transcript(messages)
        transcript.add(self.dialogue.opening(messages, tools))
        return transcript

    def hear(self, transcript: Transcript, messages: Messages) -> None:
        """Add what answers the model's last reply, unless that leaves no room for another."""
        sequel = self.dialogue.sequel(transcript.tokens, messages)
        transcript.is_cut = len(transcript.tokens) + len(sequel) >= self.context
        if not transcript.is_cut:
            transcript.messages += messages
            transcript.add(sequel)

    def request(self, transcript: Transcript, manner: Manner) -> Request:
        most = min(manner.max_new_tokens, self.context - len(transcript.tokens))
        temperature = manner.temperature if manner.temperature >= LEAST_TEMPERATURE else 0
        return Request(tuple(transcript.tokens), most, temperature, snapshot=manner.snapshot)

    async def reply(self, transcript: Transcript, manner: Manner) -> dict[str, Any]:
        """There must be room for a token."""
        await self.writer.write(request := self.request(transcript, manner))
        transcript.add(request.tokens, request.log_probs)
        transcript.messages.append(self.dialogue.message(request.tokens))
        transcript.versions.append(request.version)
        transcript.is_cut = request.tokens[-1] not in self.dialogue.stops
        return dict(transcript.messages[-1])

    def fitted(self, messages: Messages, max_new_tokens: int) -> Transcript:
        """Less its oldest turns if need be, and then less the start of the last."""
        room = self.context - min(max_new_tokens, self.context // 2)
        kept = messages[:1] if messages[0]["role"] == "system" and len(messages) > 1 else []
        starts = [i for i, message in enumerate(messages) if message["role"] == "user"]
        starts = [len(kept), *(start for start in starts if start > len(kept))]
        transcript = self.open(kept + messages[starts[-1] :])
        back = 1
        fits, fails = len(starts) - 1, -1  # it tries twice as many turns each time, then bisects
        while fits - fails > 1:
            tried = max(fits - back, 0) if fails < 0 else (fits + fails) // 2
            longer, back = self.open(kept + messages[starts[tried] :]), 2 * back
            if len(longer.tokens) <= room:
                fits, transcript = tried, longer
            else:
                fails = tried
        while (excess := len(transcript.tokens) - room) > 0 and transcript.messages[-1]["content"]:
            *earlier, last = transcript.messages
            cut = math.ceil(len(last["content"]) * excess / len(transcript.tokens))
            transcript = self.open([*earlier, last | {"content": last["content"][cut:]}])
        del transcript.tokens[:-room], transcript.log_probs[:-room]
        return transcript
