"""W6: requests per second and their 99th percentile, beside TorchRL and Ray Serve."""

import json
import subprocess
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.findings import Findings, Options
from benchmarks.libraries import ASYNCRL, TORCHRL, Library
from benchmarks.serving.callers import CALLERS, MODELS

PEERS = {
    "local": TORCHRL,
    "tcp": Library("ray", "Ray Serve", "run_ray_serve", ("ray[serve]==2.61.0",)),
}
HEADER = ("W6: model", "Where", "Callers", "asyncrl, requests/s (p99, ms)", "Peer", "Ratio")

Figures = tuple[float, float]  # requests per second, and seconds at p99


def run(library: Library, venvs: Path) -> dict[tuple[str, int, str], Figures]:
    """Where a runner tries several ways to call, its quickest counts."""
    command = replace(library, is_isolated=True).command(venvs, "benchmarks.serving")
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    rows = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    return {(*row[:3],): (*row[3:],) for row in sorted(rows, key=lambda row: row[3])}


def compare(options: Options) -> Findings:
    runs: defaultdict[tuple, list[Figures]] = defaultdict(list)
    for _ in range(options.repeats or 3):
        for library in (ASYNCRL, *PEERS.values()):
            for case, figures in run(library, options.venvs).items():
                runs[library, *case].append(figures)
    found = {case: [*map(median, zip(*each, strict=True))] for case, each in runs.items()}

    findings = Findings(HEADER)
    for model in MODELS:
        for way, peer in PEERS.items():
            ratios = []
            for callers in CALLERS:
                ours, theirs = (found[each, model, callers, way] for each in (ASYNCRL, peer))
                cells = [f"{rate:,.0f} ({1000 * p99:.3g})" for rate, p99 in (ours, theirs)]
                ratios.append(ours[0] / theirs[0])
                findings.rows.append((model, way, f"{callers:,}", *cells, f"{ratios[-1]:.1f}x"))
            findings.ratios[f"W6: serving a {model} model, {way}, worst case"] = min(ratios)
        direct = found[ASYNCRL, model, 1, "direct"][0]
        findings.rows.append((model, "`act`, with no server", "1", f"{direct:,.0f}", "", ""))
    return findings
