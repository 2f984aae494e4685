"""TorchRL's collector, GAE and PPO loss, over one batched env."""

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from benchmarks.envs import batch_for
from benchmarks.job import Job
from benchmarks.mlp import Mlp
from benchmarks.recorder import Recorder


class BatchEnv(EnvBase):
    """Faster than `SerialEnv` or `ParallelEnv`, which make tensors for each env."""

    def __init__(self, job: Job) -> None:
        super().__init__(batch_size=[job.envs])
        self._envs, self._first_seed = batch_for(job), job.seed * job.envs
        size = (job.envs, *self._envs.observation_space.shape)
        self.observation_spec = Composite(observation=Unbounded(size), shape=[job.envs])
        self.action_spec = Categorical(int(self._envs.action_space.n), shape=[job.envs])
        self.reward_spec = Unbounded((job.envs, 1))
        self._unfinished = torch.zeros(job.envs, 1, dtype=torch.bool)

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """The envs reset themselves, which spares the general machinery for that."""
        steps = self._envs.step(tensordict["action"].numpy())
        reached = steps.observations.copy()
        for row, observation in steps.final_observations.items():
            reached[row] = observation
        arrays = {
            "observation": reached,
            "reward": steps.rewards[:, None],
            "terminated": steps.terminated[:, None],
            "done": (steps.terminated | steps.truncated)[:, None],
        }
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        tensordict.set("next", TensorDict(tensors, self.batch_size))
        return tensordict, self._start(steps.observations)

    def _reset(self, tensordict: TensorDict | None) -> TensorDict:
        return self._start(self._envs.reset(self._first_seed))

    def _start(self, observations: np.ndarray) -> TensorDict:
        flags = {"done": self._unfinished, "terminated": self._unfinished}
        return TensorDict({"observation": torch.from_numpy(observations), **flags}, self.batch_size)

    def _step(self, tensordict: TensorDict) -> TensorDict:
        return self.step_and_maybe_reset(tensordict)[0].pop("next")

    def _set_seed(self, seed: int | None) -> None:
        self._first_seed = seed


def mlp(inputs: int, outputs: int) -> nn.Module:
    hidden = (nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


def main() -> None:
    recorder = Recorder.from_command_line()
    job = recorder.job
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed)
    torch.distributions.Distribution.set_default_validate_args(False)
    env = BatchEnv(job)
    inputs = env.observation_spec["observation"].shape[-1]
    logits = mlp(inputs, env.action_spec.n).to(job.device)
    actor = ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(mlp(inputs, 1).to(job.device), in_keys=["observation"])
    advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, average_gae=True)
    loss = ClipPPOLoss(actor, critic, entropy_bonus=False, functional=False)
    optimizer = torch.optim.Adam(loss.parameters(), job.options["learning_rate"], fused=True)
    placement = {} if job.device == "cpu" else {"policy_device": job.device}
    collector = Collector(
        env, actor, frames_per_batch=job.batch_size, track_traj_ids=False, **placement
    )

    for number, rollouts in enumerate(collector, 1):
        with torch.no_grad():
            batch = advantage(rollouts.to(job.device)).exclude("next").reshape(-1)
        for _ in range(job.epochs):
            for rows in torch.randperm(len(batch)).split(job.minibatch_size):
                parts = loss(batch[rows])
                optimizer.zero_grad()
                (parts["loss_objective"] + parts["loss_critic"]).backward()
                nn.utils.clip_grad_norm_(logits.parameters(), 0.5)
                optimizer.step()
        if recorder.record(number * job.batch_size):
            with recorder.snapshot(".npz") as path:
                Mlp([p.numpy(force=True) for p in logits.parameters()]).save(path)
        if recorder.should_stop:
            return


if __name__ == "__main__":
    main()
