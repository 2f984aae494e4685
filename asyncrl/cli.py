"""The command line: a thin layer on `Trainer`."""

import asyncio
import re
import shlex
import signal
import statistics
import sys
import traceback
from collections.abc import Coroutine
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import gymnasium
import uvloop
from cyclopts import App, Parameter

from asyncrl.acting.evaluation import EvaluationJob
from asyncrl.algorithms.ppo import PPO
from asyncrl.envs.source import probe
from asyncrl.errors import AsyncRLError, EnvError, SettingsError, require_int
from asyncrl.models.checkpoint import LATEST, Checkpoint
from asyncrl.models.config import Model
from asyncrl.reporting.progress import Display
from asyncrl.tasks import gather
from asyncrl.trainer import Trainer

DEFAULT_STEPS = 1_000_000
EVALUATION_ENVS = 32
SIGNALS = (signal.SIGINT, signal.SIGTERM)

app = App(
    name="asyncrl",
    help="Train and evaluate reinforcement-learning policies.",
    default_parameter=Parameter(negative=()),
)


@app.command
def train(
    env: str,
    /,
    *,
    algo: Literal["ppo"] = "ppo",
    steps: int | None = None,
    seconds: float | None = None,
    until_return: float | None = None,
    run_dir: Path | None = None,
    actors: int | None = None,
    envs_per_actor: int | None = None,
    processes: int | None = None,
    device: str = "auto",
    seed: int | None = None,
    ppo: Annotated[PPO, Parameter(name="*", group="PPO")] = PPO(),  # noqa: B008
    model: Annotated[Model, Parameter(name="*", group="Model", consume_multiple=True)] = Model(),  # noqa: B008
) -> None:
    """Train a policy on a Gymnasium env.

    With no limit given, it stops when an evaluation reaches the env's registered reward
    threshold, or at 1,000,000 steps. Ctrl-C saves and exits.

    Parameters
    ----------
    env
        A Gymnasium id, such as CartPole-v1, or my_module:MyEnv-v0 if that module registers it.
    algo
        The algorithm.
    steps
        Stop after training on this many steps.
    seconds
        Stop after this long.
    until_return
        Stop when 100 greedy episodes reach this mean return.
    run_dir
        Where to write the checkpoint. By default, a new folder under runs/.
    actors
        The number of actors.
    envs_per_actor
        The envs that each actor steps.
    processes
        The number of actor processes.
    device
        The learner's device: auto, cpu, cuda or cuda:N.
    seed
        Seeds the envs, the network and the sampling.
    """
    if actors is not None:
        require_int("actors", actors)
    trainer = Trainer(
        env,
        {"ppo": ppo}[algo],
        actors=actors,
        envs_per_actor=envs_per_actor,
        processes=processes,
        model=model,
        device=device,
        seed=seed,
        run_dir=run_dir or _new_run_dir(env),
    )
    _run(_train(trainer, env, steps, seconds, until_return))


@app.command(name="eval")
def evaluate(
    checkpoint: Path,
    /,
    *,
    env: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    stochastic: bool = False,
) -> None:
    """Score a saved policy.

    Parameters
    ----------
    checkpoint
        A checkpoint file or a run folder.
    env
        A Gymnasium id. By default, the one that the policy was trained on.
    episodes
        How many episodes to play.
    seed
        Episode i is seeded with this plus i.
    stochastic
        Sample actions, and don't take the likeliest.
    """
    _run(_evaluate(Checkpoint.read(checkpoint), env, episodes, seed, not stochastic))


async def _train(
    trainer: Trainer, env: str, steps: int | None, seconds: float | None, until_return: float | None
) -> None:
    display = Display()
    async with trainer:
        settings = trainer.settings
        if (steps, seconds, until_return) == (None, None, None):
            steps, until_return = DEFAULT_STEPS, settings.reward_threshold
        training = trainer.run(steps=steps, seconds=seconds, until_return=until_return)
        display.log.info(
            "training",
            env=settings.env,
            envs=settings.actors * settings.envs_per_actor,
            device=settings.device,
            seed=settings.seed,
            until_return=until_return,
        )
        try:
            await gather(
                [
                    partial(display.follow, trainer.watch(display.interval), steps),
                    lambda: training,
                ]
            )
        finally:
            stats = trainer.stats()
            if settings.run_dir is not None and (settings.run_dir / LATEST).exists():
                outcome = "Stopped"
                if until_return is not None:
                    outcome = f"{'Reached' if stats.solved else 'Did not reach'} {until_return:g}"
                print(f"{outcome} after {stats.trained_steps:,} steps and {stats.seconds:.1f} s.")
                print(f"The policy is in {settings.run_dir / LATEST}")
                naming = ["--env", env] if ":" in env else []
                print(
                    "To score it:", shlex.join(["asyncrl", "eval", str(settings.run_dir), *naming])
                )


async def _evaluate(
    checkpoint: Checkpoint, env: str | None, episodes: int, seed: int, deterministic: bool
) -> None:
    if env is None:
        env = str(checkpoint.about.get("env_id"))
        if env not in gymnasium.registry:  # any other text could name a module to import
            raise SettingsError("the checkpoint doesn't name a registered env; pass one with --env")
    source = await probe(env)
    policy, version = checkpoint.policy, checkpoint.version
    job = EvaluationJob(source, policy, version, episodes, seed, deterministic, EVALUATION_ENVS)
    result = await job.run()
    print(
        f"{env}: mean return {result.mean_return:.2f} over {episodes} episodes "
        f"(standard deviation {statistics.pstdev(result.returns):.2f}, "
        f"minimum {min(result.returns):.2f}, maximum {max(result.returns):.2f})"
    )


def _new_run_dir(env: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", env)
    return Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}")


def _run(command: Coroutine[Any, Any, None]) -> None:
    """Run a command, and cancel it on SIGINT or SIGTERM, which lets it save."""
    received: list[int] = []

    async def interruptible() -> None:
        task = asyncio.ensure_future(command)

        def interrupt(number: int) -> None:
            received.append(number)
            task.cancel()
            print("Stopping; interrupt again to exit at once.", file=sys.stderr)
            for each in SIGNALS:
                signal.signal(each, signal.SIG_DFL)

        for number in SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
        await task

    try:
        uvloop.run(interruptible())
    except asyncio.CancelledError:
        sys.exit(128 + received[0])


def main() -> None:
    sys.path.append("")  # for ids such as my_module:MyEnv-v0
    try:
        app()
    except AsyncRLError as error:
        cause = error.__cause__
        if isinstance(error, EnvError) and not isinstance(cause, gymnasium.error.Error | None):
            traceback.print_exception(cause)
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
