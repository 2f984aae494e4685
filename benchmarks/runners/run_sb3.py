"""Stable-Baselines3. Its PPO's default policy is a separate 64x64 tanh actor and critic."""

import sys
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.envs import batch_for
from benchmarks.job import Job
from benchmarks.mlp import Mlp
from benchmarks.recorder import Recorder

REPORT_INTERVAL = 0.025  # reporting at every step of one env would slow it


class BatchVecEnv(VecEnv):
    """Faster than `DummyVecEnv`, which deep-copies every info, and slow envs wait together."""

    def __init__(self, job: Job) -> None:
        self._envs = batch_for(job)
        self._returns = np.zeros(job.envs)
        self.recent_returns: deque[float] = deque(maxlen=100)
        super().__init__(job.envs, self._envs.observation_space, self._envs.action_space)

    def reset(self) -> np.ndarray:
        return self._envs.reset(self._seeds[0])

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple:
        steps = self._envs.step(self._actions)
        infos: list[dict] = [{} for _ in range(self.num_envs)]
        self._returns += steps.rewards
        for i, observation in steps.final_observations.items():
            self.recent_returns.append(self._returns[i])
            self._returns[i] = 0
            infos[i]["terminal_observation"] = observation
            infos[i]["TimeLimit.truncated"] = not steps.terminated[i]
        return steps.observations, steps.rewards, steps.terminated | steps.truncated, infos

    def close(self) -> None:
        self._envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list:
        return [None] * self.num_envs  # training asks only for `render_mode`

    def _unused(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    set_attr = env_method = env_is_wrapped = _unused


class Follow(BaseCallback):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._next_report = 0.0
        self._goes_on = True

    def _on_rollout_start(self) -> None:
        if (now := time.monotonic()) < self._next_report:
            return
        self._next_report, self._goes_on = now + REPORT_INTERVAL, not self._recorder.should_stop
        # Between an update and the next rollout, every step taken has been trained on.
        model = self.model
        if self._recorder.record(
            model.num_timesteps if type(model) not in (DQN, SAC) else model._n_updates
        ):
            save_snapshot(model, self._recorder)

    def _on_step(self) -> bool:
        return self._goes_on


def save_snapshot(model: BaseAlgorithm, recorder: Recorder) -> None:
    with recorder.snapshot(".npz") as path:
        export(model).save(path)


def export(model: BaseAlgorithm) -> Mlp:
    def arrays(*layers: torch.nn.Module) -> list[np.ndarray]:
        return [p.numpy(force=True) for layer in layers for p in layer.parameters()]

    if isinstance(model, DQN):
        return Mlp(arrays(model.q_net), relu=True)
    if isinstance(model, SAC):
        bound = float(model.action_space.high[0])
        return Mlp(arrays(model.actor.latent_pi, model.actor.mu), relu=True, bound=bound)
    parameters = arrays(model.policy.mlp_extractor.policy_net, model.policy.action_net)
    env = model.get_vec_normalize_env()
    if env is None:
        return Mlp(parameters)
    return Mlp(parameters, env.obs_rms.mean, np.sqrt(env.obs_rms.var + env.epsilon), env.clip_obs)


def make_model(job: Job) -> BaseAlgorithm:
    env: VecEnv = BatchVecEnv(job)
    if job.algo != "ppo":
        replayer = {"dqn": DQN, "sac": SAC}[job.algo]
        return replayer("MlpPolicy", env, seed=job.seed, device=job.device, **job.options)
    if job.normalize_observations:
        env = VecNormalize(env, norm_reward=False)
    options: dict[str, Any] = dict(job.options)
    if job.anneal_steps:
        for name in ("learning_rate", "clip_range"):
            options[name] = LinearSchedule(options[name], end=0, end_fraction=1)
    kind, policy = PPO, "MlpPolicy"
    if job.lstm:
        from sb3_contrib import RecurrentPPO

        kind, policy = RecurrentPPO, "MlpLstmPolicy"
        shared = {"shared_lstm": True, "enable_critic_lstm": False}
        options["policy_kwargs"] = {"lstm_hidden_size": 64, **shared}
    elif isinstance(env.observation_space, Dict):
        policy = "MultiInputPolicy"
    elif len(env.observation_space.shape) == 3:
        policy = "CnnPolicy"
    return kind(
        policy,
        env,
        n_steps=job.batch_size // job.envs,  # SB3's batch is always one rollout of every env
        batch_size=job.minibatch_size,
        n_epochs=job.epochs,
        seed=job.seed,
        device=job.device,
        **options,
    )


def main() -> None:
    recorder = Recorder.from_command_line()
    torch.set_num_threads(recorder.job.threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    model = make_model(recorder.job)
    model.learn(recorder.job.steps or recorder.job.anneal_steps or sys.maxsize, Follow(recorder))
    if recorder.job.steps:
        save_snapshot(model, recorder)
    returns = model.env.unwrapped.recent_returns
    recorder.note_return(model.num_timesteps, float(np.mean(returns)) if returns else None)


if __name__ == "__main__":
    main()
