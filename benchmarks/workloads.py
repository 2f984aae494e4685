"""The work on which speed is measured, and each library's settings for it."""

from dataclasses import dataclass, replace

from benchmarks.envs import BLIND_CARTPOLE, DICT_CARTPOLE, MEAN_LATENCY, PONG, SPREAD, WIDE_CARTPOLE
from benchmarks.job import Job
from benchmarks.libraries import (
    ASYNCRL,
    ASYNCRL_AGENT,
    ASYNCRL_CLI,
    ASYNCRL_GUEST,
    RLLIB,
    SAMPLE_FACTORY,
    SB3,
    TORCHRL,
    Library,
)
from benchmarks.measures import (
    Duration,
    Lateness,
    Measure,
    Throughput,
    TimeToScore,
    TrainingThroughput,
    Updates,
)


@dataclass(frozen=True)
class Workload:
    name: str
    detail: str
    measure: Measure
    jobs: dict[Library, Job]
    target: str
    repeats: int = 3

    @property
    def title(self) -> str:
        return f"{self.name}: {self.detail}"


def ceiling(job: Job) -> float | None:
    """The steps per second that slow envs would make if nothing else took any time."""
    return job.envs / MEAN_LATENCY if job.slow and job.envs else None


def peer(job: Job, workers: int = 1) -> Job:
    """At the peers' default learning rates, a few seconds of training would show nothing."""
    return replace(job, workers=workers, options={"learning_rate": 2e-3})


def same_work(job: Job, *peers: Library, workers: int = 1) -> dict[Library, Job]:
    """For all of the peers, unless some are named."""
    jobs = {library: peer(job) for library in peers or (SB3, SAMPLE_FACTORY, TORCHRL, RLLIB)}
    if SAMPLE_FACTORY in jobs:
        jobs[SAMPLE_FACTORY] = peer(job, workers)
    if RLLIB in jobs:
        jobs[RLLIB] = peer(job, workers=8 if job.slow else 2)
    return {ASYNCRL: job, **jobs}


def derived(job: Job) -> Job:
    """Leave asyncrl to derive the rollout and batch from the env count."""
    return replace(job, rollout_length=None, batch_size=None)


FAST_64 = Job(
    envs=64, processes=2, rollout_length=32, batch_size=2048, minibatch_size=512, epochs=1
)
SLOW_256 = replace(FAST_64, envs=256, slow=True, processes=None)
SLOW_1024 = replace(SLOW_256, envs=1024, rollout_length=8, batch_size=8192)
FAST_1 = replace(
    FAST_64, envs=1, processes=1, rollout_length=128, batch_size=512, minibatch_size=128
)
FAST_10_000 = replace(FAST_64, envs=10_000, rollout_length=8, batch_size=80_000, minibatch_size=400)
NATIVE_1024 = replace(
    FAST_64, envs=1024, native=True, processes=1, rollout_length=8, batch_size=8192
)
SPREAD_16 = replace(FAST_64, env_id=SPREAD, envs=48, actors=16, batch_size=1536)
DICT_64 = replace(FAST_64, env_id=DICT_CARTPOLE)
LSTM_64 = replace(FAST_64, env_id=BLIND_CARTPOLE, lstm=True, epochs=4)
# The sizes of rl-baselines3-zoo's PPO for Atari.
PONG_8 = Job(
    env_id=PONG,
    envs=8,
    processes=2,
    rollout_length=128,
    batch_size=1024,
    minibatch_size=256,
    epochs=4,
)
SB3_PONG_8 = replace(PONG_8, threads=2, options={"learning_rate": 2.5e-4})
SAMPLE_FACTORY_PONG_8 = replace(
    PONG_8,
    options={
        "learning_rate": 2.5e-4,
        "encoder_conv_architecture": "convnet_atari",
        "actor_critic_share_weights": True,
        "nonlinearity": "relu",
        "obs_scale": 255,
    },
)

# rl-baselines3-zoo's tuned PPO for CartPole-v1.
SB3_ZOO = Job(
    envs=8,
    batch_size=256,
    minibatch_size=256,
    epochs=20,
    anneal_steps=100_000,
    options={"learning_rate": 1e-3, "clip_range": 0.2, "gamma": 0.98, "gae_lambda": 0.8},
)

# The best of a short search. Waiting on envs leaves the peers time for more epochs.
SB3_SLOW = replace(
    SLOW_1024,
    batch_size=1024,
    minibatch_size=256,
    epochs=4,
    normalize_observations=True,
    options={"learning_rate": 2e-3, "gamma": 0.95},
)
SAMPLE_FACTORY_SLOW = replace(
    SLOW_1024,
    epochs=4,
    workers=32,
    normalize_observations=True,
    options={"learning_rate": 2e-3, "gamma": 0.98, "ppo_clip_ratio": 0.3},
)

# SB3's defaults, which differ from asyncrl's.
SAC_1 = Job(algo="sac", env_id="Pendulum-v1", envs=1, threads=2)
SAC_AS_SB3 = replace(SAC_1, options={"warmup_steps": 100, "critic_learning_rate": 3e-4})
DQN_1 = Job(algo="dqn", envs=1)
DQN_AS_SB3 = replace(
    DQN_1,
    batch_size=32,
    hidden=[64, 64],
    options={
        "replay_ratio": 0.25,
        "warmup_steps": 100,
        "n_step": 1,
        "double": False,
        "dueling": False,
    },
)

# asyncrl has its defaults. SB3 has the same sizes and ratio, and a learning rate of 0.001.
SAC_SLOW = Job(algo="sac", env_id="Pendulum-v1", envs=64, slow=True)
SB3_SAC_SLOW = replace(
    SAC_SLOW,
    threads=2,
    threaded=True,
    options={"learning_rate": 1e-3, "gradient_steps": 64},
)
DQN_SLOW = Job(algo="dqn", envs=64, slow=True)
SB3_DQN_SLOW = replace(
    DQN_SLOW,
    threaded=True,
    steps=1_000_000,  # of which exploration is a fraction
    options={
        "learning_rate": 1e-3,
        "batch_size": 64,
        "train_freq": 1,
        "gradient_steps": 8,
        "n_steps": 3,
        "learning_starts": 1000,
        "target_update_interval": 256,
        "exploration_fraction": 0.01,
        "exploration_final_eps": 0.01,
        "policy_kwargs": {"net_arch": [128, 128]},
    },
)
# SB3's defaults, which LeanRL's scripts have too.
CHEETAH_PPO = Job(
    env_id="HalfCheetah-v5",
    envs=1,
    rollout_length=2048,
    batch_size=2048,
    minibatch_size=64,
    epochs=10,
)
CHEETAH_SAC = Job(algo="sac", env_id="HalfCheetah-v5", envs=1)

SPEED = (
    Workload(
        "W1",
        "64 envs, 1 epoch",
        Throughput(),
        same_work(FAST_64),
        "2.4x SB3, 2x any peer",
    ),
    Workload(
        "W1b",
        "64 envs, 4 epochs",
        Throughput(),
        same_work(replace(FAST_64, epochs=4)),
        "2x any peer",
    ),
    Workload(
        "W2",
        "time to 475",
        TimeToScore(cap=60),
        {ASYNCRL: Job(), SB3: SB3_ZOO},
        "2x SB3",
        repeats=5,
    ),
    Workload(
        "W3",
        "256 slow envs",
        Throughput(seconds=10),
        same_work(SLOW_256, workers=16),
        "95% of the ceiling",
    ),
    Workload(
        "W3b",
        "1,024 slow envs",
        Throughput(seconds=15),
        same_work(SLOW_1024, workers=32)
        | {ASYNCRL: replace(derived(SLOW_1024), processes=2), ASYNCRL_GUEST: derived(SLOW_1024)},
        "85% of the ceiling",
    ),
    Workload(
        "W3b-score",
        "1,024 slow envs, time to 475",
        TimeToScore(cap=60),
        {
            ASYNCRL: Job(envs=1024, slow=True, processes=2),
            SB3: SB3_SLOW,
            SAMPLE_FACTORY: SAMPLE_FACTORY_SLOW,
            ASYNCRL_GUEST: Job(envs=1024, slow=True),
        },
        "3x any peer",
    ),
    Workload(
        "W3c",
        "10,000 slow envs",
        Throughput(seconds=25),
        {
            ASYNCRL: derived(replace(SLOW_1024, envs=10_000, processes=2)),
            ASYNCRL_GUEST: derived(replace(SLOW_1024, envs=10_000)),
            SAMPLE_FACTORY: peer(replace(SLOW_1024, envs=8192), workers=16),
        },
        "in one process: 2x any peer, under 1 GB, solves",
    ),
    Workload(
        "dict",
        "W1 with Dict observations",
        TrainingThroughput(),
        {ASYNCRL: DICT_64, SB3: peer(DICT_64)},
        "2x SB3",
    ),
    Workload(
        "lstm",
        "W1b with an LSTM and no velocities",
        TrainingThroughput(seconds=15),
        {ASYNCRL: LSTM_64, SB3: replace(peer(LSTM_64), normalize_observations=True)},
        "2x sb3-contrib",
    ),
    Workload(
        "W4",
        "SAC on Pendulum",
        Updates(seconds=10),
        {ASYNCRL: SAC_AS_SB3, SB3: SAC_1},
        "2x SB3",
        repeats=5,
    ),
    Workload("W4", "DQN on CartPole", Updates(), {ASYNCRL: DQN_AS_SB3, SB3: DQN_1}, "2x SB3"),
    Workload(
        "W4",
        "PPO on HalfCheetah",
        TrainingThroughput(seconds=12),
        {ASYNCRL: CHEETAH_PPO, SB3: CHEETAH_PPO},
        "2x SB3",
    ),
    Workload(
        "W4-slow",
        "SAC, 64 slow Pendulums, time to -200",
        TimeToScore(cap=200, snapshot_interval=0.5),
        {ASYNCRL: SAC_SLOW, SB3: SB3_SAC_SLOW},
        "2x SB3",
    ),
    Workload(
        "W4-slow",
        "DQN, 64 slow CartPoles, time to 475",
        TimeToScore(cap=45, snapshot_interval=0.5),
        {ASYNCRL: DQN_SLOW, SB3: SB3_DQN_SLOW},
        "2x SB3",
    ),
    Workload(
        "W5",
        "Pong, Nature CNN",
        TrainingThroughput(seconds=25),
        {ASYNCRL: PONG_8, SB3: SB3_PONG_8, SAMPLE_FACTORY: SAMPLE_FACTORY_PONG_8},
        "2x any peer",
    ),
    Workload(
        "W5",
        "a native vector env of 1,024 CartPoles",
        Throughput(),
        same_work(NATIVE_1024, SB3, SAMPLE_FACTORY, TORCHRL),
        "2x any peer",
    ),
    *(
        Workload(
            "W3d",
            f"{envs:,} slow envs on {loop}",
            Lateness(),
            {ASYNCRL: Job(envs=envs, slow=True, uvloop=loop == "uvloop")},
            f"under {limit} ms",
            repeats=1,
        )
        for envs, limit in ((1000, 5), (10_000, 20))
        for loop in ("asyncio", "uvloop")
    ),
    # Work that nothing was tuned on.
    *(
        Workload("other", detail, measure, same_work(job, SB3, *peers), "2x any peer")
        for detail, job, measure, *peers in (
            ("Acrobot", replace(FAST_64, env_id="Acrobot-v1"), Throughput(), SAMPLE_FACTORY),
            (
                "1,024 floats observed",
                replace(FAST_64, env_id=WIDE_CARTPOLE.format(1024)),
                Throughput(),
                SAMPLE_FACTORY,
            ),
            ("3 agents in each of 16 envs", SPREAD_16, TrainingThroughput()),
            ("1 env", FAST_1, Throughput()),
            ("10,000 envs", FAST_10_000, Throughput(), SAMPLE_FACTORY),
        )
    ),
    Workload(
        "fronts",
        "W1b for 500,000 steps",
        Duration(),
        dict.fromkeys((ASYNCRL, ASYNCRL_AGENT, ASYNCRL_CLI), Job(steps=500_000))
        | {SB3: peer(replace(FAST_64, epochs=4, steps=500_000))},
        "2x SB3",
    ),
)

ON_A_GPU = tuple(
    Workload(
        "W9",
        detail,
        measure(seconds=20),
        {ASYNCRL: job, SB3: job},
        f"on an H100, 2x SB3 and 2x LeanRL's {published:,}",
    )
    for detail, job, measure, published in (
        ("Pong, PPO", replace(PONG_8, processes=8), TrainingThroughput, 6809),
        ("HalfCheetah, PPO", CHEETAH_PPO, TrainingThroughput, 1774),
        ("HalfCheetah, SAC", CHEETAH_SAC, Updates, 725),
    )
)
