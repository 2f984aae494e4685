"""Measure asyncrl and its peers on the same work, and print a Markdown table."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import table
from benchmarks.libraries import LIBRARIES, Library
from benchmarks.measures import Result
from benchmarks.process import Run, RunFailed
from benchmarks.workloads import WORKLOADS, Workload


def parse_arguments() -> argparse.Namespace:
    workloads = list(dict.fromkeys(workload.name for workload in WORKLOADS))
    libraries = [library.name for library in LIBRARIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=workloads, metavar="WORKLOAD", help=", ".join(workloads))
    add("--repeats", type=int, help="seeds for each (default 3; W2 and learning 5; W3d 1)")
    add("--libraries", nargs="+", choices=libraries, default=libraries)
    add("--venvs", type=Path, default=Path(__file__).parent / ".venvs", help="the peers' venvs")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--json", type=Path, metavar="FILE", help="also write every run's result here")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in workloads]:
        parser.error(f"no workload {unknown[0]}; choose from {', '.join(workloads)}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def measure(workload: Workload, arguments: argparse.Namespace) -> tuple[table.Results, int]:
    """Return the results and the count of failed runs. Libraries alternate, to share any drift."""
    libraries = [library for library in workload.jobs if library.name in arguments.libraries]
    results: table.Results = {}
    failures = 0
    for seed in range(arguments.repeats or workload.repeats):
        for library in libraries:
            try:
                result = run_once(workload, library, seed, arguments)
            except RunFailed as error:
                failures += 1
                outcome = f"FAILED: {error}"
            else:
                results.setdefault(library, []).append(result)
                outcome = table.describe(workload.measure, result)
            print(f"{workload.title} | {library.title}, seed {seed} | {outcome}", file=sys.stderr)
    return results, failures


def run_once(
    workload: Workload, library: Library, seed: int, arguments: argparse.Namespace
) -> Result:
    job = replace(workload.jobs[library], seed=seed, device=arguments.device)
    python = library.interpreter(arguments.venvs)
    with Run(python, library.runner, workload.measure.prepare(job)) as run:
        return workload.measure.take(run)


def write_json(path: Path, measured: Sequence[tuple[Workload, table.Results]]) -> None:
    runs = [
        {"workload": workload.title, "library": library.title, "unit": workload.measure.unit}
        | {name: x if math.isfinite(x) else None for name, x in asdict(result).items()}
        for workload, results in measured
        for library, library_results in results.items()
        for result in library_results
    ]
    path.write_text(json.dumps(runs, indent=2) + "\n")


def main() -> None:
    arguments = parse_arguments()
    measured = []
    failures = 0
    for workload in WORKLOADS:
        if workload.name in arguments.workloads:
            results, failed = measure(workload, arguments)
            measured.append((workload, results))
            failures += failed
            if arguments.json:
                write_json(arguments.json, measured)
    print(table.render(measured))
    if failures:
        sys.exit(f"{failures} run(s) failed and are left out of the table.")


if __name__ == "__main__":
    main()
