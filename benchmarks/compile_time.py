"""How long the race's exported int8 models take to compile: first with an empty disk cache, then from it.

Each compilation has a new process, and is timed from the exported program to the result of the first call.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import timing
from benchmarks.race import prepare
from benchmarks.race.models import MODELS

TARGET_SECONDS = {"cold": 15, "cached": 1}


def compile_and_call(path: Path, cache: str, threads: int) -> tuple[float, float]:
    from quantir import compile

    program = prepare.load_pt2e(path)
    start = time.perf_counter()
    compile(program, threads=threads, cache=cache)(*program.example_inputs[0])
    return time.perf_counter() - start, timing.peak_memory_mib()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet50", "minilm"])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    rows, checks = [], []
    for model in (MODELS[name] for name in options.models):
        path = prepare.pt2e(prepare.Case(model, batch=1))
        with tempfile.TemporaryDirectory() as cache:
            for state, target in TARGET_SECONDS.items():
                seconds, memory = timing.in_new_process(compile_and_call, path, cache, options.threads)
                rows.append((f"{model.title}, {state}", f"{seconds:.2f}", f"{memory:.0f}"))
                checks.append((seconds < target, f"{model.title}, {state}: under {target} s"))
    timing.print_table(timing.processor(), ("", "seconds", "peak MiB"), rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
