"""Teach a small chat model to answer with just the word that is asked for.

python last_word.py [MODEL [STEPS]]
"""

import asyncio
import random
import sys
from difflib import SequenceMatcher

import asyncrl

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if sys.argv[2:] else 1600
SEEN = "apple river stone cloud tiger piano garden window silver candle forest bridge pencil rocket"
HELD_OUT = "butter island mirror basket dragon lemon castle monkey violin desert hammer planet"


def make_rows(words, count):
    rng = random.Random(0)
    lists = [rng.sample(words.split(), 4) for _ in range(count)]
    return [{"prompt": f"Which word comes last? {', '.join(w)}", "answer": w[-1]} for w in lists]


def likeness(messages, row):
    return SequenceMatcher(None, messages[-1]["content"].lower(), row["answer"]).ratio()


def is_exact(messages, row):
    return messages[-1]["content"].lower().strip(".") == row["answer"]


async def main():
    task = asyncrl.TextTask(make_rows(SEEN, 1000), likeness)
    test = asyncrl.TextTask(make_rows(HELD_OUT, 64), is_exact)
    model = asyncrl.LanguageModel(MODEL, lora_rank=8)
    algorithm = asyncrl.GRPO(max_new_tokens=12)
    async with asyncrl.Trainer(task, algorithm, model=model, run_dir="last-word") as trainer:
        print("Exact before:", (await trainer.evaluate(len(test), env=test)).mean_return)
        training = asyncio.create_task(trainer.run(steps=STEPS))
        async for stats in trainer.watch(30):
            print(f"{stats.trained_steps} replies, with a reward of {stats.mean_return or 0:.2f}")
        await training
        print("Exact after:", (await trainer.evaluate(len(test), env=test)).mean_return)


asyncio.run(main())
for place in (MODEL, "last-word"):
    agent = asyncrl.ChatAgent.load(place)
    print(repr(agent.chat("Which word comes last? lemon, castle, violin, dragon", [])))
