"""TensorBoard and Weights & Biases. Every call here blocks, so it is made off the loop."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from asyncrl.errors import SettingsError, require_extra


class Sink(Protocol):
    def write(self, figures: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes event files with TensorBoard's own writer, which needs no torch."""

    def __init__(self, folder: Path, trained_steps: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(folder))
        # This hides what an earlier process logged after the checkpoint that was resumed.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(step=trained_steps + 1, session_log=start))

    def write(self, figures: Mapping[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=int(figures["trained_steps"]))
        for name, value in figures.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A W&B run of its own, beside any that the application has. WANDB_* variables steer it."""

    def __init__(self, folder: Path, run_id: str, settings: Mapping[str, Any]) -> None:
        require_extra("wandb", "wandb")
        import wandb

        try:
            self._run = wandb.init(
                dir=folder,
                id=run_id,
                name=folder.name,
                config=dict(settings),
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True),
            )
        except wandb.Error as error:
            raise SettingsError(
                f"Weights & Biases would not start ({error}); log in, or set WANDB_MODE=offline"
            ) from error
        self._run.define_metric("*", step_metric="trained_steps")

    def write(self, figures: Mapping[str, float]) -> None:
        self._run.log(dict(figures))

    def close(self) -> None:
        self._run.finish()
