import asyncio
from statistics import fmean

import asyncrl
from benchmarks.language.work import (
    BATCH,
    GROUP,
    LEARNING_RATE,
    MODEL,
    TIMED,
    WARM_UP,
    given,
    report,
    reward,
)


async def main() -> None:
    work, seed, device = given()
    task = asyncrl.TextTask(work.rows, lambda messages, row: reward(messages[-1]["content"]))
    algorithm = asyncrl.GRPO(
        learning_rate=LEARNING_RATE,
        group_size=GROUP,
        batch_size=BATCH,
        max_new_tokens=work.max_new_tokens,
        kl_coefficient=work.kl_coefficient,
    )
    model, seen = asyncrl.LanguageModel(MODEL, lora_rank=work.lora_rank), {}
    async with asyncrl.Trainer(task, algorithm, model=model, seed=seed, device=device) as trainer:
        training = asyncio.create_task(trainer.run())
        async for stats in trainer.watch(0.05):
            seen.setdefault(stats.updates, stats)
            # One more is left out, while the actors' lead over the learner settles.
            if len(timed := [s for updates, s in seen.items() if updates > WARM_UP]) > TIMED:
                trainer.stop()
        await training
    first, last = timed[0], timed[TIMED]
    seconds = (last.seconds - first.seconds) * TIMED / (last.updates - first.updates)
    report(seconds, fmean(stats.metrics["tokens"] for stats in timed))


asyncio.run(main())
