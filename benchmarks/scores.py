"""The work on which learning is measured, and how its cost grows."""

from dataclasses import replace

from benchmarks.envs import WIDE_CARTPOLE
from benchmarks.job import Job
from benchmarks.libraries import ASYNCRL, SB3
from benchmarks.measures import Duration, FinalScore, UntilReturn
from benchmarks.scoring import TASKS
from benchmarks.workloads import Workload

# CleanRL publishes training returns, and rl-baselines3-zoo greedy scores.
PUBLISHED = (
    ("ppo", "CartPole-v1", 500_000, "CleanRL's 490"),
    ("ppo", "Acrobot-v1", 500_000, "CleanRL's -86"),
    ("ppo", "HalfCheetah-v5", 1_000_000, "CleanRL's 1,443; the zoo's 5,819"),
    ("ppo", "Hopper-v5", 1_000_000, "CleanRL's 2,383"),
    ("ppo", "CartPole-v1", 100_000, "the zoo's 500"),
    ("ppo", "Pendulum-v1", 100_000, "the zoo's -172"),
    ("ppo", "LunarLander-v3", 1_000_000, "the zoo's 242"),
    ("dqn", "CartPole-v1", 500_000, "CleanRL's 489"),
    ("dqn", "Acrobot-v1", 500_000, "CleanRL's -92"),
    ("dqn", "CartPole-v1", 50_000, "the zoo's 500"),
    ("dqn", "Acrobot-v1", 100_000, "the zoo's -77"),
    ("dqn", "LunarLander-v3", 100_000, "the zoo's 154"),
    ("sac", "Pendulum-v1", 20_000, "the zoo's -157"),
)
CHEETAH = Job(algo="sac", env_id="HalfCheetah-v5", steps=100_000)

SCORES = (
    *(
        Workload(
            f"{algo}-scores",
            f"{algo.upper()}, {env_id}, {steps:,} steps",
            FinalScore(),
            {ASYNCRL: Job(algo=algo, env_id=env_id, steps=steps)},
            target,
        )
        for algo, env_id, steps, target in PUBLISHED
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
