"""W8's settings and tasks, which both libraries' runners read."""

import itertools
import json
import sys
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, BATCH, LEARNING_RATE = 8, 32, 1e-6  # a rate at which replies keep their length
WARM_UP, TIMED = 1, 4  # updates

ANIMALS = ["fox", "whale", "beetle", "owl", "goat", "crab", "wolf", "frog"]
PLACES = ["desert", "harbour", "library", "glacier", "market", "cave", "orchard", "station"]


@dataclass(frozen=True)
class Work:
    prompt: str
    max_new_tokens: int
    lora_rank: int
    kl_coefficient: float

    @property
    def rows(self) -> list[dict]:
        texts = (self.prompt.format(*words) for words in itertools.product(ANIMALS, PLACES))
        return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


QUESTION, STORY = "Could a {} live in a {}? Answer briefly.", "Tell a story about a {} in a {}."
WORKS = {
    "short-lora": Work(QUESTION, 16, 8, 0.02),
    "short-full": Work(QUESTION, 16, 0, 0.0),
    "long-lora": Work(STORY, 64, 8, 0.02),
}


def reward(text: str) -> float:
    """It differs within a group, so that every sample has a gradient."""
    return sum(map(ord, text)) % 101 / 100


def given() -> tuple[Work, int, str]:
    """A runner's work, seed and device."""
    return WORKS[sys.argv[1]], int(sys.argv[2]), sys.argv[3]


def report(seconds: float, tokens: float) -> None:
    """`seconds` for the timed updates, and the mean `tokens` of a reply."""
    print("\n" + json.dumps({"rate": TIMED * BATCH / seconds, "tokens": tokens}))
