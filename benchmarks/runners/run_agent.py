"""asyncrl's `PPOAgent`, with its defaults."""

import asyncrl
from benchmarks.recorder import Recorder

if __name__ == "__main__":
    recorder = Recorder.from_command_line()
    job = recorder.job
    agent = asyncrl.PPOAgent(env=job.env_id, seed=job.seed, device=job.device)
    agent.train(job.steps)
    with recorder.snapshot(".safetensors") as path:
        agent.save(path)
