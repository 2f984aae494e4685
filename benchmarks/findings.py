"""What one part of the benchmarks found, and the folder that gathers them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks import plots


@dataclass(frozen=True)
class Options:
    venvs: Path
    libraries: Sequence[str]
    device: str = "cpu"
    repeats: int | None = None


@dataclass
class Findings:
    header: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)  # of asyncrl's speed to the best peer's
    curves: dict[str, list[plots.Curve]] = field(default_factory=dict)  # one for each seed
    failures: int = 0  # runs, which the rest leaves out

    def save(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(asdict(self)))


def markdown(found: Iterable[Findings]) -> str:
    """One table for each kind of header."""
    tables: dict[tuple[str, ...], list[Sequence[str]]] = {}
    for each in found:
        header = tuple(each.header)
        tables.setdefault(header, [header, ["---"] * len(header)]).extend(each.rows)
    return "\n".join(
        "".join(f"| {' | '.join(row)} |\n" for row in rows) for rows in tables.values()
    )


def publish(folder: Path, names: Iterable[str]) -> None:
    """Write the table and the plots of all of these parts that the folder has."""
    files = (folder / f"{name}.json" for name in names)
    found = [Findings(**json.loads(file.read_text())) for file in files if file.exists()]
    (folder / "results.md").write_text(markdown(found))
    if ratios := {title: ratio for each in found for title, ratio in each.ratios.items()}:
        plots.draw_ratios(ratios, folder / "speed.png")
    if curves := {title: runs for each in found for title, runs in each.curves.items()}:
        plots.draw_curves(curves, folder / "curves.png")
