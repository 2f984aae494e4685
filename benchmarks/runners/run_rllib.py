"""RLlib's PPO, on its present API stack, with one vector env in each runner."""

from typing import Any

import numpy as np
import ray
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune import register_env

from benchmarks.envs import EnvBatch
from benchmarks.job import Job
from benchmarks.mlp import Mlp
from benchmarks.recorder import Recorder


class BatchVectorEnv(VectorEnv):
    """Slow envs wait together. RLlib takes the step after an episode's end for its reset."""

    def __init__(self, job: Job, size: int) -> None:
        torch.distributions.Distribution.set_default_validate_args(False)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self._envs, self.num_envs = EnvBatch(job.env_id, size, job.slow), size
        self.single_observation_space = self._envs.observation_space
        self.single_action_space = self._envs.action_space
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return self._envs.reset((seed or 0) * self.num_envs), {}

    def step(self, actions: np.ndarray) -> tuple:
        steps = self._envs.step(np.asarray(actions))
        for row, observation in steps.final_observations.items():
            steps.observations[row] = observation
        return steps.observations, steps.rewards, steps.terminated, steps.truncated, {}


def main() -> None:
    recorder = Recorder.from_command_line()
    job = recorder.job
    torch.set_num_threads(job.threads)
    ray.init(num_cpus=job.workers + 1, include_dashboard=False)
    register_env("batch", lambda config: BatchVectorEnv(job, config.get("num_envs", 1)))
    model = DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False)
    algorithm = (
        PPOConfig()
        .environment("batch", disable_env_checking=True)
        .env_runners(
            num_env_runners=job.workers,
            num_envs_per_env_runner=job.envs // job.workers,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .learners(num_gpus_per_learner=int(job.device == "cuda"))
        .rl_module(model_config=model)
        .training(
            lr=job.options["learning_rate"],
            train_batch_size_per_learner=job.batch_size,
            minibatch_size=job.minibatch_size,
            num_epochs=job.epochs,
            lambda_=0.95,
            clip_param=0.2,
            use_kl_loss=False,
            vf_clip_param=np.inf,
        )
        .debugging(seed=job.seed, log_sys_usage=False)
        .build_algo()
    )
    while not recorder.should_stop:
        if recorder.record(int(algorithm.train()["num_env_steps_sampled_lifetime"])):
            module = algorithm.get_module()
            layers = [*module.encoder.actor_encoder.parameters(), *module.pi.parameters()]
            with recorder.snapshot(".npz") as path:
                Mlp([layer.numpy(force=True) for layer in layers]).save(path)
    ray.shutdown()


if __name__ == "__main__":
    main()
