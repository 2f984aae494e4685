"""The work on which learning is measured, and how its cost grows."""

import tomllib
from dataclasses import replace
from pathlib import Path

from benchmarks.envs import WIDE_CARTPOLE
from benchmarks.job import Job
from benchmarks.libraries import ASYNCRL, SB3
from benchmarks.measures import Duration, FinalScore, UntilReturn
from benchmarks.scoring import TASKS
from benchmarks.workloads import Workload

PRESETS = Path(__file__).parent.parent / "docs" / "presets"


def preset(name: str) -> Job:
    config = tomllib.loads((PRESETS / f"{name}.toml").read_text())
    actors = config.get("actors")
    return Job(
        algo=config["algo"],
        env_id=config["env"],
        steps=config["steps"],
        actors=actors,
        envs=actors and actors * config["envs_per_actor"],
        options=config["algorithm"],
    )


# CleanRL publishes training returns, and rl-baselines3-zoo greedy scores.
PUBLISHED = (
    (Job("ppo", "Hopper-v5", steps=1_000_000), "CleanRL's 2,383"),
    (Job("ppo", "HalfCheetah-v5", steps=1_000_000), "CleanRL's 1,443; the zoo's 5,819"),
    (Job("ppo", "CartPole-v1", steps=500_000), "CleanRL's 490"),
    (Job("ppo", "Acrobot-v1", steps=500_000), "CleanRL's -86"),
    (Job("ppo", "CartPole-v1", steps=100_000), "the zoo's 500"),
    (preset("ppo-pendulum"), "the zoo's -172"),
    (preset("ppo-lunarlander"), "the zoo's 242"),
    (Job("dqn", "CartPole-v1", steps=500_000), "CleanRL's 489"),
    (Job("dqn", "Acrobot-v1", steps=500_000), "CleanRL's -92"),
    (Job("dqn", "Acrobot-v1", steps=100_000), "the zoo's -77"),
    (preset("dqn-cartpole"), "the zoo's 500"),
    (preset("dqn-lunarlander"), "the zoo's 154"),
    (Job("sac", "Pendulum-v1", steps=20_000), "the zoo's -157"),
)
CHEETAH = Job(algo="sac", env_id="HalfCheetah-v5", steps=100_000)

SCORES = (
    *(
        Workload(
            f"{job.algo}-scores",
            f"{job.algo.upper()}, {job.env_id}, {job.steps:,} steps"
            + ", preset" * bool(job.options),
            FinalScore(),
            {ASYNCRL: job},
            target,
        )
        for job, target in PUBLISHED
    ),
    Workload(
        "cheetah",
        "SAC, HalfCheetah-v5, 100,000 steps",
        FinalScore(),
        {ASYNCRL: CHEETAH, SB3: replace(CHEETAH, envs=1)},
        "level with SB3",
    ),
    *(
        Workload(
            "learning",
            f"{env_id}, {detail}",
            UntilReturn(cap=120),
            {ASYNCRL: replace(job, env_id=env_id)},
            f"every seed reaches {task.goal}",
            repeats=5,
        )
        for env_id, task in TASKS.items()
        for detail, job in (("fast envs", Job()), ("1,024 slow envs", Job(envs=1024, slow=True)))
    ),
)

# With the sizes that 64 envs get, so that all runs make the same updates for each step.
USUAL = Job(
    env_id=WIDE_CARTPOLE.format(100),
    envs=64,
    actors=64,
    processes=2,
    rollout_length=32,
    batch_size=2048,
    steps=250_000,
)
GROWTH = tuple(
    Workload("growth", detail, Duration(), {ASYNCRL: replace(USUAL, **change)}, target, repeats=1)
    for detail, change, target in (
        ("64 actors, 100 floats observed, 64x64, 250,000 steps", {}, ""),
        ("10x the actors", {"envs": 640, "actors": 640}, "the same time"),
        ("10x the weights", {"hidden": [280, 280]}, "at most 10x"),
        ("10x the observation", {"env_id": WIDE_CARTPOLE.format(1000)}, "at most 10x"),
        ("10x the steps", {"steps": 2_500_000}, "at most 10x, in the same memory"),
    )
)
