"""Results as a Markdown table."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from benchmarks.libraries import ASYNCRL, Library
from benchmarks.measures import Measure, Result, Throughput
from benchmarks.workloads import Workload, ceiling

HEADER = ("Workload", "Library", "Median (range)", "Ratio", "Target", "Peak memory", "Notes")

Results = dict[Library, list[Result]]


def render(measured: Sequence[tuple[Workload, Results]]) -> str:
    rows = [HEADER, ("---",) * len(HEADER)]
    for workload, results in measured:
        rows.extend(_rows(workload, results))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def describe(measure: Measure, result: Result) -> str:
    """One run, on one line."""
    return f"{_figure(measure, [result])}; {_memory([result])}; {measure.notes([result])}"


def _rows(workload: Workload, results: Results) -> Iterator[tuple[str, ...]]:
    for i, (library, runs) in enumerate(results.items()):
        ratios = (_ceiling_share(workload, library, runs), _speed_up(workload, library, results))
        yield (
            workload.title if i == 0 else "",
            library.title,
            _figure(workload.measure, runs),
            "; ".join(filter(None, ratios)),
            workload.target if library == ASYNCRL else "",
            _memory(runs),
            workload.measure.notes(runs),
        )


def _figure(measure: Measure, runs: Sequence[Result]) -> str:
    figure = f"{measure.format(_median(runs))} {measure.unit}"
    if len(runs) == 1:
        return figure
    values = [run.value for run in runs]
    return f"{figure} ({measure.format(min(values))} to {measure.format(max(values))})"


def _ceiling_share(workload: Workload, library: Library, runs: Sequence[Result]) -> str:
    limit = ceiling(workload.jobs[library])
    if limit is None or not isinstance(workload.measure, Throughput):
        return ""
    return f"{_median(runs) / limit:.0%} of {limit:,.0f}"


def _speed_up(workload: Workload, library: Library, results: Results) -> str:
    if library.name == ASYNCRL.name or ASYNCRL not in results or not workload.measure.is_speed:
        return ""
    ours, theirs = _median(results[ASYNCRL]), _median(results[library])
    if math.isinf(ours) or math.isinf(theirs):
        return ""
    ratio = ours / theirs if workload.measure.higher_is_better else theirs / ours
    return f"asyncrl {ratio:.2f}x as fast"


def _memory(runs: Sequence[Result]) -> str:
    return f"{max(run.peak_bytes for run in runs) / 1e6:,.0f} MB"


def _median(runs: Sequence[Result]) -> float:
    return median(run.value for run in runs)
