"""Training workloads, run by each library in turn and set side by side."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from benchmarks.findings import Findings, Options
from benchmarks.libraries import ASYNCRL, Library
from benchmarks.measures import Measure, Result, Throughput
from benchmarks.process import Run, RunFailed
from benchmarks.workloads import Workload, ceiling

HEADER = ("Workload", "Library", "Median (range)", "Ratio", "Target", "Peak memory", "Notes")

Results = dict[Library, list[Result]]


def compare(workloads: Sequence[Workload], options: Options) -> Findings:
    """Libraries alternate, to share any drift of the machine."""
    findings = Findings(HEADER)
    for workload in workloads:
        libraries = [library for library in workload.jobs if library.name in options.libraries]
        results: Results = {}
        for seed in range(options.repeats or workload.repeats):
            for library in libraries:
                try:
                    result = _run_once(workload, library, seed, options)
                except RunFailed as error:
                    findings.failures += 1
                    outcome = [f"FAILED: {error}"]
                else:
                    results.setdefault(library, []).append(result)
                    measure, runs = workload.measure, [result]
                    outcome = [_figure(measure, runs), _memory(runs), measure.notes(runs)]
                print(workload.title, library.title, seed, *outcome, sep=" | ", file=sys.stderr)
        _add(findings, workload, results)
    return findings


def _run_once(workload: Workload, library: Library, seed: int, options: Options) -> Result:
    job = replace(workload.jobs[library], seed=seed, device=options.device)
    command = library.command(options.venvs, "benchmarks.runners")
    with Run(command, workload.measure.prepare(job)) as run:
        return workload.measure.take(run)


def _add(findings: Findings, workload: Workload, results: Results) -> None:
    measure = workload.measure
    peers = [library for library in results if library.name != ASYNCRL.name and measure.is_speed]
    for place, (library, runs) in enumerate(results.items()):
        is_ours, ratios = library.name == ASYNCRL.name, []
        if isinstance(measure, Throughput) and (limit := ceiling(workload.jobs[library])):
            ratios.append(f"{_median(runs) / limit:.0%} of {limit:,.0f}")
        if is_ours and peers and math.isfinite(_median(runs)):
            best = max(peers, key=lambda peer: measure.speed(_median(results[peer])))
            ratio = measure.speed(_median(runs)) / measure.speed(_median(results[best]))
            over = "" if math.isfinite(_median(results[best])) else "over "
            ratios.append(f"{over}{ratio:.2f}x {best.title}")
            findings.ratios[workload.title + library.title.removeprefix(ASYNCRL.title)] = ratio
        if library == ASYNCRL and any(run.curve for run in runs):
            findings.curves[workload.detail] = [run.curve for run in runs]
        findings.rows.append(
            (
                "" if place else workload.title,
                library.title,
                _figure(measure, runs),
                "; ".join(ratios),
                "" if place else workload.target,
                _memory(runs),
                measure.notes(runs),
            )
        )


def _figure(measure: Measure, runs: Sequence[Result]) -> str:
    figure = f"{measure.format(_median(runs))} {measure.unit}"
    if len(runs) == 1:
        return figure
    values = [run.value for run in runs]
    return f"{figure} ({measure.format(min(values))} to {measure.format(max(values))})"


def _memory(runs: Sequence[Result]) -> str:
    return f"{max(run.peak_bytes for run in runs) / 1e6:,.0f} MB"


def _median(runs: Sequence[Result]) -> float:
    return median(run.value for run in runs)
