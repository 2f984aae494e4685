"""What a runner is asked to train."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    """One run. `None` leaves a setting to the library, but the peers' PPO needs them all."""

    algo: str = "ppo"
    env_id: str = "CartPole-v1"
    envs: int | None = None
    slow: bool = False
    native: bool = False  # the envs are rows of the id's own vector env
    rollout_length: int | None = None
    batch_size: int | None = None
    minibatch_size: int | None = None
    epochs: int | None = None
    lstm: bool = False  # of 64 units, shared by actor and critic
    seed: int = 0
    device: str = "cpu"
    snapshot_interval: float | None = None
    steps: int | None = None  # to stop after
    options: dict[str, Any] = field(default_factory=dict)  # under the library's own names

    # asyncrl only.
    processes: int | None = None  # of actors
    actors: int | None = None  # by default one per process, or per slow env
    hidden: list[int] | None = None
    uvloop: bool = True
    until_return: float | None = None
    probe_loop: bool = False

    # Peers only.
    normalize_observations: bool = False
    anneal_steps: int | None = None  # SB3: the learning rate and clip range fall to 0 over these
    threads: int = 1  # SB3: torch's
    threaded: bool = False  # SB3: slow envs wait in a thread each, not in coroutines
    workers: int = 1  # Sample Factory and RLlib: processes that share the envs

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        return cls(**json.loads(text))
