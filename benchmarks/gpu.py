"""`python -m benchmarks.gpu` runs all that needs a GPU: the CUDA tests, W9, W8 and Pong."""

import subprocess
import sys
import tempfile

import torch

from benchmarks.envs import PONG


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device")
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            "pytest -m cuda",
            "benchmarks W9 W8 --device cuda",
            f"asyncrl train {PONG} --device cuda --steps 5000000 --run-dir {folder}",
        ]
        failed = [own for own in commands if subprocess.call([sys.executable, "-m", *own.split()])]
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
