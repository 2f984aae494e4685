"""W8: GRPO on a small language model, beside TRL. Run it as `python -m benchmarks.language`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.language.work import WORKS
from benchmarks.libraries import ASYNCRL, Library

TRL = Library("trl", "TRL", "run_trl", ("trl==1.21.0", "peft"))


def run(library: Library, work: str, seed: int, arguments: argparse.Namespace) -> dict:
    module = f"benchmarks.language.{library.runner}"
    command = [
        library.interpreter(arguments.venvs),
        "-m",
        module,
        work,
        str(seed),
        arguments.device,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{library.title} failed on {work}:\n{result.stderr[-3000:]}")
    print(work, library.title, line := result.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--venvs", type=Path, default=Path(__file__).parents[1] / ".venvs")
    arguments = parser.parse_args()
    print("| Work | asyncrl, completions/s (tokens each) | TRL | Ratio |\n" + "|---" * 4 + "|")
    for work in arguments.works:
        pairs = [
            [run(library, work, seed, arguments) for library in (ASYNCRL, TRL)]
            for seed in range(arguments.repeats)
        ]
        ours, theirs = (
            [median(result[name] for result in results) for name in ("rate", "tokens")]
            for results in zip(*pairs, strict=True)
        )
        cells = [f"{rate:.2f} ({tokens:.0f})" for rate, tokens in (ours, theirs)]
        print("|", " | ".join([work, *cells, f"{ours[0] / theirs[0]:.2f}x"]), "|", flush=True)


if __name__ == "__main__":
    main()
