"""The commands that take a finished run: `eval`, `export` and `plot`."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from asyncrl.acting.evaluation import EvaluationJob
from asyncrl.cli.signals import run_until_interrupted
from asyncrl.envs import ids
from asyncrl.envs.probe import probe
from asyncrl.envs.video import filmed
from asyncrl.errors import SettingsError
from asyncrl.models.checkpoint import Checkpoint, load
from asyncrl.reporting.plot import Curve, draw
from asyncrl.run_folder import RunFolder

EVALUATION_ENVS = 32


def evaluate(
    checkpoint: Path,
    /,
    *,
    env: str | None = None,
    episodes: int = 100,
    seed: int = 0,
    stochastic: bool = False,
    video: Path | None = None,
) -> None:
    """Score a saved policy.

    Parameters
    ----------
    checkpoint
        A checkpoint file or a run folder.
    env
        A Gymnasium id or module:factory. By default, the id that the policy was trained on.
    episodes
        How many episodes to play.
    seed
        Episode i is seeded with this plus i.
    stochastic
        Sample actions, and don't take the likeliest.
    video
        Also record the first episode, to an .mp4 or .gif file.
    """
    saved = Checkpoint.read(checkpoint)
    policy = saved.tried_policy()
    name = env or str(saved.about.get("env_id"))
    if not env and not ids.is_known(name):  # any other text could name a module to import
        raise SettingsError("the checkpoint doesn't name a registered env; pass one with --env")

    async def play() -> None:
        source = await probe(name)
        job = EvaluationJob(
            source, policy, saved.version, episodes, seed, not stochastic, EVALUATION_ENVS
        )
        if video is not None:
            with filmed(source, video) as camera:
                result = await replace(job, source=camera, episodes=1).run()
            print(f"Recorded an episode with return {result.mean_return:.2f} in {video}")
        result = await job.run()
        print(
            f"{name}: mean return {result.mean_return:.2f} over {episodes} episodes "
            f"(standard deviation {statistics.pstdev(result.returns):.2f}, "
            f"minimum {min(result.returns):.2f}, maximum {max(result.returns):.2f})"
        )

    run_until_interrupted(play())


def export(checkpoint: Path, output: Path = Path("policy.onnx"), /) -> None:
    """Write a saved policy as one ONNX file, with its normalisers inside.

    Parameters
    ----------
    checkpoint
        A checkpoint file or a run folder.
    output
        The file to write.
    """
    inputs, outputs = load(checkpoint).export(output)
    print(f"Wrote {output}, and checked it in onnxruntime.")
    print("Inputs:", ", ".join(inputs))
    print("Outputs:", ", ".join(outputs))


def plot(
    *runs: Path,
    output: Annotated[Path, Parameter(alias="-o")] = Path("curves.png"),
    metric: str = "mean_return",
    against: Literal["trained_steps", "seconds"] = "trained_steps",
) -> None:
    """Draw learning curves. Runs that differ only in seed share a line and a band.

    Parameters
    ----------
    runs
        Run folders.
    output
        The picture to write: .png, .svg or .pdf.
    metric
        A name from metrics.jsonl, such as evaluation_return or train/entropy.
    against
        The horizontal axis.
    """
    if not runs:
        raise SettingsError("name one or more run folders, as in: asyncrl plot runs/*")
    folders = [RunFolder(run) for run in runs]
    curves = [
        Curve.of(str(f.path), f.read_settings(), f.read_metrics(), against, metric) for f in folders
    ]
    draw(curves, against, metric, output)
    print(f"Wrote {output}")
