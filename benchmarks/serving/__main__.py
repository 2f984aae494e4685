"""W6: requests per second and their 99th percentile, beside TorchRL and Ray Serve."""

import argparse
import json
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.libraries import ASYNCRL, Library
from benchmarks.serving.callers import CALLERS, MODELS

PEERS = {
    "local": Library("torchrl", "TorchRL", "run_torchrl", ("torchrl==0.15.0",)),
    "tcp": Library("ray", "Ray Serve", "run_ray_serve", ("ray[serve]==2.61.0",)),
}
# Ray looks for addresses beyond the machine, so every runner has a network of its own.
ISOLATED = (
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
)

Figures = tuple[float, float]  # requests per second, and seconds at p99


def run(library: Library, venvs: Path) -> dict[tuple[str, int, str], Figures]:
    """Where a runner tries several ways to call, its quickest counts."""
    module = f"benchmarks.serving.{library.runner}"
    command = [*ISOLATED, library.interpreter(venvs), "-m", module]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    return {(*row[:3],): (*row[3:],) for row in sorted(rows, key=lambda row: row[3])}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--venvs", type=Path, default=Path(__file__).parent.parent / ".venvs")
    arguments = parser.parse_args()
    runs: defaultdict[tuple, list[Figures]] = defaultdict(list)
    for _ in range(arguments.repeats):
        for library in (ASYNCRL, *PEERS.values()):
            for case, figures in run(library, arguments.venvs).items():
                runs[library, *case].append(figures)
    found = {case: [*map(median, zip(*each, strict=True))] for case, each in runs.items()}

    print("| Model | Where | Callers | asyncrl, requests/s (p99, ms) | Peer | Ratio |")
    print("|---" * 6 + "|")
    for model in MODELS:
        for way, peer in PEERS.items():
            for callers in CALLERS:
                ours, theirs = (found[each, model, callers, way] for each in (ASYNCRL, peer))
                cells = [f"{rate:,.0f} ({1000 * p99:.3g})" for rate, p99 in (ours, theirs)]
                ratio = ours[0] / theirs[0]
                print(f"| {model} | {way} | {callers:,} | {' | '.join(cells)} | {ratio:.1f}x |")
    for model in MODELS:
        served, direct = (1e6 / found[ASYNCRL, model, 1, way][0] for way in ("local", "direct"))
        print(f"\n{model}: a lone caller waits {served:.0f} µs, and `act` takes {direct:.0f} µs.")


if __name__ == "__main__":
    main()
