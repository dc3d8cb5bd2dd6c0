"""How long the race's int8 ONNX models take to compile: first with an empty disk cache, then from it.

Each compilation has a new process, and is timed from the call of `quantir.compile` to the result of the
model's first call. That includes importing the compiler and MLIR. Importing the `onnx` package is timed
apart, since nearly all of that is `ml_dtypes`, which takes 5 ms in one release and 0.7 s in the next. A cold
compile is judged by how many calls of the float32 model eager PyTorch makes in the same time, so the verdict
depends less on the machine than seconds would.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import timing
from benchmarks.race import prepare
from benchmarks.race.inputs import Arrays
from benchmarks.race.models import MODELS

MOST_EAGER_CALLS = {"resnet50": 55, "minilm": 100}
MOST_CACHED_SECONDS = 1


def compile_and_call(path: Path, batch: Arrays, cache: str, threads: int, cold: bool) -> tuple[float, ...]:
    """The seconds to import `onnx`, the seconds for the rest, and the peak memory in MiB."""
    import quantir

    start = time.perf_counter()
    if cold:
        importlib.import_module("onnx")
    imported = time.perf_counter()
    quantir.compile(path, threads=threads, cache=cache)(**batch)
    return imported - start, time.perf_counter() - imported, timing.peak_memory_mib()


def eager_seconds(case: prepare.Case, batch: Arrays, threads: int) -> float:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model, inputs = case.model.load(), prepare.as_tensors(batch)
    return statistics.median(timing.sample(lambda: model(*inputs), seconds=2))


def take_turn(case: prepare.Case, threads: int) -> tuple[float, ...]:
    """An eager call's seconds, then the figures of a cold compile and of a cached one."""
    path, batch = prepare.int8_onnx(case), case.batches("evaluation")[0]
    eager = timing.in_new_process(eager_seconds, case, batch, threads)
    with tempfile.TemporaryDirectory() as cache:
        cold, cached = (
            timing.in_new_process(compile_and_call, path, batch, cache, threads, is_cold)
            for is_cold in (True, False)
        )
    return eager, *cold, *cached


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MOST_EAGER_CALLS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    rows, checks = [], []
    for model in (MODELS[name] for name in options.models):
        turns = [take_turn(prepare.Case(model, batch=1), options.threads) for _ in range(options.rounds)]
        eager, onnx, cold, cold_memory, _, cached, cached_memory = map(
            statistics.median, zip(*turns, strict=True)
        )
        for state, seconds, memory in (
            ("cold", cold, cold_memory),
            ("cold, with `import onnx`", onnx + cold, cold_memory),
            ("cached", cached, cached_memory),
        ):
            rows.append(
                (f"{model.title}, {state}", f"{seconds:.2f}", f"{seconds / eager:.0f}", f"{memory:.0f}")
            )
        if most := MOST_EAGER_CALLS.get(model.name):
            took = f"{cold / eager:.0f} eager calls of {1e3 * eager:.1f} ms"
            checks.append((cold <= most * eager, f"{model.title}, cold: {took} (at most {most})"))
        checks.append((cached < MOST_CACHED_SECONDS, f"{model.title}, cached: under {MOST_CACHED_SECONDS} s"))
    title = f"{timing.processor()}, {options.threads} threads"
    timing.print_table(title, ("", "seconds", "eager calls", "peak MiB"), rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
