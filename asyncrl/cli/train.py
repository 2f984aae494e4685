"""`asyncrl train`."""

import re
import shlex
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from asyncrl.algorithms.catalog import ALGORITHMS, algorithm_from
from asyncrl.cli import config as configs
from asyncrl.cli.config import LIMITS, Config
from asyncrl.cli.flags import (
    AlgorithmFlags,
    LimitFlags,
    LoggingFlags,
    ModelFlags,
    RunFlags,
    SupervisionFlags,
)
from asyncrl.cli.signals import run_until_interrupted
from asyncrl.envs import ids
from asyncrl.errors import SettingsError, require_one_of
from asyncrl.models.checkpoint import LATEST
from asyncrl.models.config import CUSTOM, Model
from asyncrl.options import Limits, Logging, Rank, Ray, Supervision
from asyncrl.reporting.progress import Display
from asyncrl.run import Goal
from asyncrl.run_folder import SETTINGS, RunFolder
from asyncrl.trainer import Trainer

DEFAULT_STEPS = 1_000_000
EVALUATE_EVERY = 100_000


def group(name: str) -> Parameter:
    return Parameter(name="*", group=name)


def train(
    env: str | None = None,
    /,
    *,
    config: Path | None = None,
    run: Annotated[RunFlags, group("Run")] = RunFlags(),
    algorithm: Annotated[AlgorithmFlags, group("Algorithm")] = AlgorithmFlags(),
    model: Annotated[ModelFlags, group("Model")] = ModelFlags(),
    limits: Annotated[LimitFlags, group("Limits")] = LimitFlags(),
    supervision: Annotated[SupervisionFlags, group("Supervision")] = SupervisionFlags(),
    logging: Annotated[LoggingFlags, group("Logging")] = LoggingFlags(),
) -> None:
    """Train a policy on an env.

    With no limit given, it stops when an evaluation reaches the env's registered reward
    threshold, or at 1,000,000 steps. Ctrl-C saves and exits.

    Parameters
    ----------
    env
        A Gymnasium id, such as CartPole-v1; or my_module:make_env, a function that makes one.
    config
        A TOML file of settings. Flags override it.
    """
    settings = read_settings(env, config, run, algorithm, model, limits, supervision, logging)
    if settings.get("actors") == 0:
        raise SettingsError("actors must be at least 1; asyncrl learner takes others' steps")
    run_until_interrupted(run_trainer(make_trainer(settings), settings, nullcontext()))


def read_settings(env: str | None, config: Path | None, *groups: object) -> Config:
    flags = configs.from_flags(env, *groups)
    settings = configs.merged(configs.from_file(config) if config else {}, flags)
    if not isinstance(settings.get("run_dir", ""), str | Path):
        raise SettingsError(f"run_dir must be a path, not {settings['run_dir']!r}")
    require_one_of("resume", settings.get("resume", False), (True, False))
    if settings.get("resume"):
        settings = _resumed(settings)
    if not isinstance(settings.get("env"), str):
        raise SettingsError("name an env, as in: asyncrl train CartPole-v1")
    return settings


def _resumed(given: Config) -> Config:
    """The run's saved settings, under those that were given now."""
    if "run_dir" not in given:
        raise SettingsError("--resume needs the --run-dir of the run to resume")
    folder = RunFolder(Path(given["run_dir"]).expanduser())
    saved = folder.read_settings()
    if isinstance(table := saved.get("algorithm"), dict) and "transform" in table:
        raise SettingsError(f"the run in {folder.path} has your own transform; resume it in Python")
    configs.require_known_keys(saved, str(folder.path / SETTINGS))
    if not saved and "env" not in given:
        raise SettingsError(f"there is no run in {folder.path}; name an env to start one")
    stale = {"device"} if Rank.from_torchrun() is None else {"device", "learners"}
    if not ids.is_known(str(saved.get("env"))):  # any other text could name a module to import
        if "env" not in given:
            raise SettingsError(
                f"the run in {folder.path} is on {saved.get('env')}; name that env again, "
                "as module:factory"
            )
        stale.add("env")
    if saved.get("model", {}).get("encoder") == CUSTOM:  # the checkpoint will ask for its module
        stale.add("model")
    if (algo := str(given.get("algo"))) in ALGORITHMS:
        shared = {field.name for field in fields(ALGORITHMS[algo])}
        saved["algorithm"] = {k: v for k, v in saved.get("algorithm", {}).items() if k in shared}
    return configs.merged({k: v for k, v in saved.items() if k not in stale}, given)


def make_trainer(settings: Config) -> Trainer:
    folder = re.sub(r"[^\w.-]+", "-", settings["env"]) + f"-{datetime.now():%Y%m%d-%H%M%S-%f}"
    keywords = {
        name: value
        for name, value in settings.items()
        if name not in ("env", "algo", *LIMITS, *configs.TABLES)
    }
    keywords.setdefault("run_dir", Path("runs", folder))
    if "launcher" in keywords:
        require_one_of("launcher", keywords["launcher"], ("local", "ray"))
        keywords["launcher"] = Ray() if keywords["launcher"] == "ray" else None
    is_chosen = "algo" in settings or settings["algorithm"]
    return Trainer(
        settings["env"],
        algorithm_from({"algo": "ppo"} | settings) if is_chosen else None,
        model=Model(**settings["model"]) if settings["model"] else None,
        limits=Limits(**settings["limits"]),
        supervision=Supervision(**settings["supervision"]),
        logging=Logging(**{"evaluate_every": EVALUATE_EVERY} | settings["logging"]),
        **keywords,
    )


async def run_trainer(
    trainer: Trainer, config: Config, meanwhile: AbstractAsyncContextManager[None]
) -> None:
    """`meanwhile` is entered once the trainer is open."""
    display = Display()
    goal = Goal(*(config.get(name) for name in LIMITS))
    total, seconds, until_return = goal.steps, goal.seconds, goal.until_return
    async with trainer, meanwhile:
        settings, done = trainer.settings, trainer.stats().trained_steps
        if (total, seconds, until_return) == (None, None, None):
            total, until_return = DEFAULT_STEPS, settings.reward_threshold
        if total is not None and done >= total:
            print(f"The run has {done:,} trained steps already; give more --steps to go on.")
            return
        training = trainer.run(
            steps=total and total - done, seconds=seconds, until_return=until_return
        )
        display.log.info(
            "training",
            env=settings.env,
            envs=settings.actors * settings.envs_per_actor,
            device=settings.device,
            seed=settings.seed,
            trained_steps=done,
            until_return=until_return,
        )
        try:
            await display.follow(training, trainer.watch(display.interval), total)
        finally:
            _sum_up(trainer, until_return)


def _sum_up(trainer: Trainer, until_return: float | None) -> None:
    stats, env, run_dir = trainer.stats(), trainer.settings.env, trainer.settings.run_dir
    if run_dir is None or not (run_dir / LATEST).exists():
        return
    outcome = "Stopped"
    if until_return is not None:
        outcome = f"{'Reached' if stats.solved else 'Did not reach'} {until_return:g}"
    print(f"{outcome} after {stats.trained_steps:,} steps and {stats.seconds:.1f} s.")
    if stats.evaluation_return is not None and not stats.solved:
        print(f"Its last evaluation scored {stats.evaluation_return:.2f}.")
    print(f"The policy is in {run_dir / LATEST}")
    naming = ["--env", env] if ":" in env else []
    print("To score it:", shlex.join(["asyncrl", "eval", str(run_dir), *naming]))
