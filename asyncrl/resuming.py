"""Where a trainer starts from."""

from dataclasses import replace

from asyncrl.errors import SettingsError
from asyncrl.files import PathLike
from asyncrl.models.checkpoint import LATEST, Checkpoint
from asyncrl.models.config import Model
from asyncrl.run_folder import RunFolder
from asyncrl.wishes import Wishes

Resume = bool | PathLike | Checkpoint


def starting_point(
    resume: Resume, folder: RunFolder | None, model: Model | None
) -> Checkpoint | None:
    """The checkpoint to go on from, if any. A used folder goes on only from its own latest."""
    if resume is True and folder is None:
        raise SettingsError("resume=True needs a run_dir to resume")
    start = None
    if not isinstance(resume, bool):
        start = resume if isinstance(resume, Checkpoint) else Checkpoint.read(resume, model)
    if folder is None:
        return start
    if folder.is_used:
        if not folder.latest.exists():
            raise SettingsError(
                f"{folder.path} holds files that a run would overwrite, but no {LATEST} to "
                "resume from; choose another folder"
            )
        latest = Checkpoint.read(folder.latest, model) if resume else None
        if latest is None or (start is not None and _moment(start) != _moment(latest)):
            raise SettingsError(
                f"{folder.path} already holds a run; go on with that one (resume=True, --resume, "
                "or an agent's load of the folder), or choose another folder"
            )
        start = replace(start or latest, folder=folder.path)
    elif start is not None:  # a run of its own, also to Weights & Biases
        start = replace(start, about={**start.about, "run_id": None})
    folder.rewind(start.about.get("trained_steps", 0) if start else 0)
    return start


def as_follower(wishes: Wishes, resume: Resume) -> tuple[Wishes, Resume]:
    """Only rank 0 writes. The others read its checkpoint if they can, for the settings in it."""
    if resume is True and wishes.run_dir is not None:
        resume = wishes.run_dir if (wishes.run_dir / LATEST).exists() else False
    logging = replace(wishes.logging, tensorboard=False, wandb=False)
    return replace(wishes, run_dir=None, logging=logging), resume


def on_env(start: Checkpoint, env_id: str | None, is_same_run: bool) -> Checkpoint:
    """Weights may carry over to another env, and the replay buffer then stays behind."""
    if None in (saved := start.about.get("env_id"), env_id) or saved == env_id:
        return start
    if is_same_run:
        raise SettingsError(
            f"{start.name} is from a run on {saved}, not {env_id}; to carry its weights over, "
            "pass its path as resume, with a new run_dir"
        )
    return replace(start, folder=None)


def _moment(checkpoint: Checkpoint) -> tuple[object, ...]:
    return checkpoint.about.get("run_id"), checkpoint.about.get("trained_steps")
