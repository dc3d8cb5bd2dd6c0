"""Quantize models to int8 with Quantir, ONNX Runtime, NNCF and torchao, and compare the results.

The exit status is 1 if a tool fails, or if a peer is more accurate than Quantir.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import timing
from benchmarks.quantizers.int8 import RUNTIMES, TOOLS
from benchmarks.quantizers.results import Figures, cells, collect, is_ours, megabytes
from benchmarks.quantizers.tasks import TASKS, outputs
from benchmarks.race import prepare
from benchmarks.race.prepare import Case
from benchmarks.race.worker import decibels


def measure(case: Case, name: str, folder: Path) -> Figures:
    tool, task, cost = TOOLS[name], TASKS[case.model.name], timing.Cost()
    prepare.float_onnx(case)  # Exporting it is no part of quantizing.
    with timing.charged_to(cost):
        tool.write(case, path := folder / f"model{tool.suffix}")
    loaded = RUNTIMES[tool.scored_in](case, path, 1)
    evaluated = outputs(loaded.run, case.batches("evaluation"))
    figures = {
        "dB": decibels(np.load(prepare.float_outputs(case)), evaluated) or math.inf,
        task.heading: task.score(case, loaded.run, evaluated),
        "MB": megabytes(folder.iterdir()),
        "CPU s": cost.cpu,
    }
    if tool.scored_in != "PyTorch":
        figures["Integer ops"] = loaded.count_integer_contractions()
    return figures


def add_latencies(case: Case, root: Path, results: dict[str, Figures], threads: int) -> None:
    batch, calls = case.batches("evaluation")[0], {}
    for name in results:
        for runtime in TOOLS[name].timed_in:
            loaded = RUNTIMES[runtime](case, root / name / f"model{TOOLS[name].suffix}", threads)
            calls[f"{name}/{runtime}, ms"] = partial(loaded.run, batch)
            loaded.run(batch)
    for key, seconds in timing.in_turn(calls).items():
        name, heading = key.split("/")
        results[name][heading] = 1e3 * seconds
    if baseline := results.get("ort-minmax"):
        for figures in results.values():
            if "ONNX Runtime, ms" in figures:
                figures["vs ort-minmax"] = figures["ONNX Runtime, ms"] / baseline["ONNX Runtime, ms"]


def check(results: dict[str, Figures]) -> Iterator[tuple[bool, str]]:
    scores = {name: figures["dB"] for name, figures in results.items()}
    for name in filter(is_ours, scores):
        if peers := [peer for peer in scores if not is_ours(peer) and TOOLS[peer].kind == TOOLS[name].kind]:
            best = max(peers, key=scores.__getitem__)
            lead = scores[name] - scores[best]
            yield lead >= 0, f"{name} is {lead:+.1f} dB from the best peer, {best} (at least 0)"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantizers", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--reuse", action="store_true", help="keep Quantir's earlier results too")
    parser.add_argument("--time", action="store_true", help="also measure latency; implies --reuse")
    parser.add_argument("--threads", type=int, default=1, help="threads for --time (default: 1)")
    parser.add_argument("--cache", type=Path, default=prepare.DEFAULT_CACHE)
    options = parser.parse_args()

    print(timing.processor(), end="\n\n")
    passed = True
    for task in (TASKS[name] for name in options.models):
        case = Case(task.model, 1, options.cache)
        root = case.folder / "quantizers"
        tools = [name for name in options.tools if TOOLS[name].suits(task.model)]
        results = collect(root, tools, partial(measure, case), options.reuse or options.time)
        formats = {"dB": ".1f", task.heading: ".3f", "MB": ".1f", "Integer ops": "d", "CPU s": ".0f"}
        if options.time:
            add_latencies(case, root, results, options.threads)
            timed = ("Quantir, ms", "OpenVINO, ms", "ONNX Runtime, ms", "vs ort-minmax")
            formats |= dict.fromkeys(timed, ".2f")
        rows = [[name, TOOLS[name].kind, *cells(figures, formats)] for name, figures in results.items()]
        timing.print_table(task.model.title, ["Tool", "Class", *formats], rows)
        failures = [(False, f"{name} failed") for name in tools if name not in results]
        passed &= timing.print_checks([*failures, *check(results)])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
