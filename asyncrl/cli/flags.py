"""The flags of `asyncrl train`, a class per table of its TOML file. None is "not given"."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

Many = Parameter(consume_multiple=True)
Hidden = Parameter(show=False)  # for an application's episodes, but saved with any run
Switch = Annotated[bool | None, Parameter(negative=None)]  # has a --no- form too


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    algo: Literal["ppo", "impala", "dqn", "sac"] | None = None
    "The algorithm. By default, PPO."
    steps: int | None = None
    "Stop after training on this many steps, those before a resume included."
    seconds: float | None = None
    "Stop after this long."
    until_return: float | None = None
    "Stop when 100 greedy episodes reach this mean return."
    run_dir: Path | None = None
    "Where to keep the run. By default, a new folder under runs/."
    resume: bool | None = None
    "Go on with the run in --run-dir, with its settings; or start one if there is none."
    actors: int | None = None
    "The number of actors."
    envs_per_actor: int | None = None
    "The envs that each actor steps."
    processes: int | None = None
    "The number of actor processes."
    learners: int | None = None
    "The number of learner processes. Under torchrun, leave it out."
    launcher: Literal["local", "ray"] | None = None
    "Whether the processes are on this machine, or on the Ray cluster that it is in."
    device: str | None = None
    "The learner's device: auto, cpu, cuda or cuda:N."
    seed: int | None = None
    "Seeds the envs, the network and the sampling."
    reproducible: Switch = None
    "Act and learn in turns, so that a seed gives the same weights."
    transport: Literal["ipc", "tcp"] | None = None
    "How actors reach the learner."
    inference: Literal["local", "central"] | None = None
    "Whether each actor process runs the policy, or one process on the learner's device."


@dataclass(frozen=True, kw_only=True)
class AlgorithmFlags:
    learning_rate: str | None = None
    "A number, or a schedule of STEPS:VALUE pairs such as 0:3e-4,1e6:0."
    critic_learning_rate: str | None = None
    "A number or a schedule."
    gamma: float | None = None
    "The discount."
    gae_lambda: float | None = None
    "The decay of advantage traces."
    rollout_length: int | None = None
    "Steps of one env per segment."
    batch_size: int | None = None
    "Steps per update."
    value_coefficient: float | None = None
    "The weight of the critic's loss."
    entropy_coefficient: str | None = None
    "A number or a schedule."
    max_grad_norm: float | None = None
    "The limit of the whole gradient's norm."
    clip_range: str | None = None
    "PPO's, as a number or a schedule."
    epochs: int | None = None
    "PPO's passes over each batch."
    minibatch_size: int | None = None
    "PPO's steps per gradient."
    replay_ratio: float | None = None
    "DQN's and SAC's updates per step."
    buffer_size: int | None = None
    "The steps that their replay buffer holds."
    warmup_steps: int | None = None
    "The steps that it takes in before the first update."
    n_step: int | None = None
    "The steps whose rewards a transition sums."
    samples_per_push: int | None = None
    "Steps of one env that are sent to the buffer together."
    sync_interval: int | None = None
    "Updates between the weights that actors get."
    prioritized: Switch = None
    "Replay steps in proportion to their errors."
    priority_exponent: float | None = None
    "The power of an error that is its priority."
    importance_exponent: str | None = None
    "How much of prioritised replay's bias is undone, as a number or a schedule."
    epsilon: str | None = None
    "DQN's chance of a random action, as a number or a schedule."
    epsilon_spread: float | None = None
    "Give DQN's envs different epsilons, down to epsilon ** (1 + this)."
    target_interval: int | None = None
    "DQN's updates between copies to its target network."
    double: Switch = None
    "Double Q-learning."
    dueling: Switch = None
    "A dueling network for DQN."
    tau: float | None = None
    "How far SAC's target critics move at each update."
    initial_temperature: float | None = None
    "SAC's first weight of entropy."
    target_entropy: float | None = None
    "The entropy that SAC tunes its temperature for."


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    hidden: Annotated[list[int] | None, Many] = None
    "The sizes of the hidden layers."
    activation: Literal["tanh", "relu"] | None = None
    "Of the hidden layers."
    encoder: Literal["auto", "mlp", "cnn"] | None = None
    "Whether to convolve: images, nothing, or every Box with 2 to 4 axes."
    memory: Literal["gru", "lstm"] | None = None
    "Give the policy a recurrent state."
    memory_size: int | None = None
    "The width of that state."
    critic: Literal["auto", "separate", "shared", "central"] | None = None
    "What the critic shares with the actor, and what it sees."
    max_items: int | None = None
    "The length that Sequence observations are padded to."
    normalize: Switch = None
    "Standardise Box observations."


@dataclass(frozen=True, kw_only=True)
class LimitFlags:
    grace: float | None = None
    "Seconds for a step in flight when the run ends."
    unresponsive: float | None = None
    "Seconds that one call of an env may block."
    cpus: int | None = None
    "How many CPUs to plan for."
    serial_builds: Switch = None
    "Build envs one at a time."
    open_episodes: Annotated[int | None, Hidden] = None
    held_steps: Annotated[int | None, Hidden] = None
    batch_wait: Annotated[float | None, Hidden] = None


@dataclass(frozen=True, kw_only=True)
class SupervisionFlags:
    retries: int | None = None
    "How often in a row an env or a process is replaced. With 0, any fault ends the run."
    min_healthy: float | None = None
    "The share of actors whose envs must work."
    step_deadline: float | None = None
    "Seconds for a step of an async env."
    frozen_after: float | None = None
    "Seconds for which a process may show no sign of life."
    snapshot_interval: float | None = None
    "Seconds between the states that a new learner can start from."


@dataclass(frozen=True, kw_only=True)
class LoggingFlags:
    interval: float | None = None
    "Seconds between rows of metrics."
    checkpoint_interval: float | None = None
    "Seconds between checkpoints."
    evaluate_every: int | None = None
    "Trained steps between evaluations: 100,000 by default, and 0 for never."
    evaluation_episodes: int | None = None
    "Episodes per evaluation."
    info_keys: Annotated[list[str] | None, Many] = None
    "Keys of the env's info to log."
    tensorboard: Switch = None
    "Write TensorBoard files to the run folder."
    wandb: Switch = None
    "Log to Weights & Biases."
