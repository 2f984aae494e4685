"""W8: GRPO on a small language model, beside TRL."""

import json
import subprocess
import sys
from statistics import median

from benchmarks.findings import Findings, Options
from benchmarks.language.work import WORKS
from benchmarks.libraries import ASYNCRL, Library

TRL = Library("trl", "TRL", "run_trl", ("trl==1.21.0", "peft"))


def run(library: Library, work: str, seed: int, options: Options) -> dict:
    command = [*library.command(options.venvs, __package__), work, str(seed), options.device]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{library.title} failed on {work}:\n{result.stderr[-3000:]}")
    print(work, library.title, line := result.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(line)


def compare(options: Options) -> Findings:
    findings = Findings(("W8: work", "asyncrl, completions/s (tokens each)", "TRL", "Ratio"))
    for work in WORKS:
        pairs = [
            [run(library, work, seed, options) for library in (ASYNCRL, TRL)]
            for seed in range(options.repeats or 3)
        ]
        ours, theirs = (
            [median(result[name] for result in results) for name in ("rate", "tokens")]
            for results in zip(*pairs, strict=True)
        )
        cells = [f"{rate:.2f} ({tokens:.0f})" for rate, tokens in (ours, theirs)]
        ratio = findings.ratios[f"W8: GRPO, {work}"] = ours[0] / theirs[0]
        findings.rows.append((work, *cells, f"{ratio:.2f}x"))
    return findings
