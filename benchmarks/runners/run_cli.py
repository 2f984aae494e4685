"""`asyncrl train`, with its defaults, which include evaluations and a run folder."""

import subprocess
import sys

from benchmarks.recorder import Recorder

if __name__ == "__main__":
    recorder = Recorder.from_command_line()
    job, folder = recorder.job, recorder.folder.path / "run"
    flags = {"steps": job.steps, "seed": job.seed, "device": job.device, "run-dir": folder}
    command = ["asyncrl", "train", job.env_id, *(f"--{k}={v}" for k, v in flags.items())]
    subprocess.run([sys.executable, "-m", *command], check=True)
    with recorder.snapshot(".safetensors") as path:
        (folder / "latest.safetensors").rename(path)
