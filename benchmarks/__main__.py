"""Measure asyncrl and its peers on the same work, and write a table and plots."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import comparison
from benchmarks.cluster import weights
from benchmarks.findings import Findings, Options, markdown, publish
from benchmarks.language import comparison as language
from benchmarks.libraries import LIBRARIES
from benchmarks.scores import GROWTH, SCORES
from benchmarks.serving import comparison as serving
from benchmarks.workloads import ON_A_GPU, SPEED, Workload

HERE = Path(__file__).parent
Parts = dict[str, Callable[[Options], Findings]]


def parts_of(workloads: tuple[Workload, ...]) -> Parts:
    return {
        name: partial(comparison.compare, [each for each in workloads if each.name == name])
        for name in dict.fromkeys(workload.name for workload in workloads)
    }


OTHERS: Parts = {"W6": serving.compare, "W7": weights.compare, "W8": language.compare}
GROUPS = {
    "speed": parts_of(SPEED) | OTHERS,
    "gpu": parts_of(ON_A_GPU),
    "scores": parts_of(SCORES),
    "growth": parts_of(GROWTH),
}
PARTS = {name: part for group in GROUPS.values() for name, part in group.items()}


def parse_arguments() -> argparse.Namespace:
    known = ", ".join(dict.fromkeys([*GROUPS, *PARTS]))
    libraries = [library.name for library in LIBRARIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{known} (default: speed, and with cuda, gpu)")
    add("--repeats", type=int, help="seeds for each (default: most have 3)")
    add("--libraries", nargs="+", choices=libraries, default=libraries, help="not for W6 to W8")
    add("--venvs", type=Path, default=HERE / ".venvs", help="the peers' venvs")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--out", type=Path, default=HERE / "results", help="keeps the last result of each name")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in GROUPS | PARTS]:
        parser.error(f"there is no {unknown[0]}; choose from {known}")
    if arguments.repeats is not None and arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> None:
    given = parse_arguments()
    options = Options(given.venvs, given.libraries, given.device, given.repeats)
    names = given.names or ["speed", *["gpu"] * (given.device == "cuda")]
    found = []
    for name in dict.fromkeys(part for each in names for part in GROUPS.get(each, [each])):
        findings = PARTS[name](options)
        if findings.rows or findings.failures:
            findings.save(given.out, name)
            found.append(findings)
    if not found:
        sys.exit(f"there is no run of {' or '.join(given.libraries)} in {' or '.join(names)}")
    publish(given.out, PARTS)
    print(f"{markdown(found)}\nThe table and the plots are in {given.out}")
    if failures := sum(each.failures for each in found):
        sys.exit(f"{failures} run(s) failed and are left out.")


if __name__ == "__main__":
    main()
