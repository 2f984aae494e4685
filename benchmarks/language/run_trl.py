"""TRL at its quickest here: no gradient checkpointing, dropout or, on a CPU, 16-bit arithmetic."""

import tempfile
import time
from statistics import fmean

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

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

times = []


class Clock(TrainerCallback):
    def on_step_end(self, *_: object, **__: object) -> None:
        times.append(time.perf_counter())


def rewards(completions: list, **_: object) -> list[float]:
    return [reward(messages[-1]["content"]) for messages in completions]


work, seed, device = given()
with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        learning_rate=LEARNING_RATE,
        num_generations=GROUP,
        per_device_train_batch_size=BATCH if device == "cuda" else GROUP,
        gradient_accumulation_steps=1 if device == "cuda" else BATCH // GROUP,
        max_completion_length=work.max_new_tokens,
        beta=work.kl_coefficient,
        max_steps=WARM_UP + TIMED,
        seed=seed,
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        disable_dropout=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = work.lora_rank
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    rows = Dataset.from_list(work.rows)
    trainer = GRPOTrainer(MODEL, rewards, config, rows, peft_config=lora, callbacks=[Clock()])
    trainer.train()
lengths = [
    row[key] for row in trainer.state.log_history if (key := "completions/mean_length") in row
]
report(times[-1] - times[WARM_UP - 1], fmean(lengths))
