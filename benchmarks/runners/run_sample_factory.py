"""Sample Factory's APPO, with each worker's envs packed into one multi-agent env for speed."""

import multiprocessing
import multiprocessing.forkserver
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
from sample_factory.algo.utils.multiprocessing_utils import get_mp_ctx
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner
from signal_slot.signal_slot import EventLoopObject

from benchmarks.envs import batch_for
from benchmarks.job import Job
from benchmarks.mlp import Mlp
from benchmarks.recorder import Recorder

ENV_NAME = "packed"
ACTOR_LAYERS = ("actor_encoder.", "action_parameterization.")
NORMALIZER = "obs_normalizer.running_mean_std.running_mean_std.obs."
NORMALIZER_EPSILON = 1e-5
NORMALIZER_CLIP = 5.0


class PackedEnv(gym.Env):
    """One worker's share of the envs, each presented as an agent."""

    is_multiagent = True

    def __init__(self, job: Job, name: str, cfg: Any, env_config: Any, render_mode: Any) -> None:
        self.num_agents = job.envs // job.workers
        worker = env_config.worker_index if env_config else 0
        self._seed = job.seed * job.envs + worker * self.num_agents
        self._envs = batch_for(replace(job, envs=self.num_agents))
        self._infos: list[dict] = [{} for _ in range(self.num_agents)]
        self.observation_space = self._envs.observation_space
        self.action_space = self._envs.action_space

    def reset(self, **kwargs: Any) -> tuple:
        return self._envs.reset(self._seed), self._infos

    def step(self, actions: np.ndarray) -> tuple:
        steps = self._envs.step(actions)
        return steps.observations, steps.rewards, steps.terminated, steps.truncated, self._infos

    def close(self) -> None:
        self._envs.close()


class Follow(AlgoObserver, EventLoopObject):
    """Records each update, and snapshots the weights that the learner keeps in shared memory."""

    def __init__(self, runner: Runner, recorder: Recorder) -> None:
        EventLoopObject.__init__(self, runner.event_loop, "Follow")
        self._recorder = recorder
        self._weights: dict[str, Any] = {}
        runner.register_observer(self)
        runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(self.on_update)

    def on_connect_components(self, runner: Runner) -> None:
        runner.learners[0].model_initialized.connect(self.on_model)

    def on_model(self, model: tuple) -> None:
        _, self._weights, _, _ = model

    def on_update(self, runner: Runner, message: dict, policy_id: int) -> None:
        if self._recorder.record(message[LEARNER_ENV_STEPS]):
            with runner.learners[0].param_server.policy_lock:
                arrays = {name: w.numpy(force=True).copy() for name, w in self._weights.items()}
            with self._recorder.snapshot(".npz") as path:
                export(arrays).save(path)
        if self._recorder.should_stop:
            runner.cfg.train_for_env_steps = 0


def export(arrays: dict[str, np.ndarray]) -> Mlp:
    parameters = [array for name, array in arrays.items() if name.startswith(ACTOR_LAYERS)]
    if NORMALIZER + "running_mean" not in arrays:
        return Mlp(parameters)
    std = np.sqrt(arrays[NORMALIZER + "running_var"] + NORMALIZER_EPSILON)
    return Mlp(parameters, arrays[NORMALIZER + "running_mean"], std, NORMALIZER_CLIP)


def make_config(recorder: Recorder) -> Any:
    job = recorder.job
    flags = {
        "env": ENV_NAME,
        "train_dir": recorder.folder.path,
        "seed": job.seed,
        "device": "cpu" if job.device == "cpu" else "gpu",
        "env_gpu_observations": False,
        "batched_sampling": True,
        "num_workers": job.workers,
        "num_envs_per_worker": 1,
        "worker_num_splits": 1,
        "set_workers_cpu_affinity": False,
        "rollout": job.rollout_length,
        "batch_size": job.minibatch_size,
        "num_batches_per_epoch": job.batch_size // job.minibatch_size,
        "num_epochs": job.epochs,
        "normalize_input": job.normalize_observations,
        "use_rnn": False,
        "actor_critic_share_weights": False,
        "nonlinearity": "tanh",
        **job.options,
    }
    argv = [f"--{name}={value}" for name, value in flags.items()]
    argv += ["--encoder_mlp_layers", "64", "64"]
    parser, _ = parse_sf_args(argv)
    return parse_full_cfg(parser, argv)


def start_fork_server() -> None:
    """Have the workers share one import of torch. Left alone, each spends seconds on its own."""
    get_mp_ctx.mp_ctx = multiprocessing.get_context("forkserver")
    get_mp_ctx.mp_ctx.set_forkserver_preload(["sample_factory.train", "benchmarks.envs"])
    multiprocessing.forkserver.ensure_running()


def main() -> None:
    recorder = Recorder.from_command_line()
    start_fork_server()
    register_env(ENV_NAME, partial(PackedEnv, recorder.job))
    _, runner = make_runner(make_config(recorder))
    Follow(runner, recorder)
    status = runner.init() or runner.run()
    returns = runner.policy_avg_stats.get("reward", [[]])[0]
    recorder.note_return(runner.env_steps[0], float(np.mean(returns)) if returns else None)
    sys.exit(status)


if __name__ == "__main__":
    main()
