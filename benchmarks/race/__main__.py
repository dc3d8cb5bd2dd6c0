"""Race Quantir against eager PyTorch, Inductor, OpenVINO and ONNX Runtime on int8 and float32 models.

The first run downloads, quantizes and compiles; later ones reuse those files. The exit status is 1 if a
runner fails or Quantir misses a target.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks import timing
from benchmarks.race import prepare, results, worker
from benchmarks.race.models import MODELS
from benchmarks.race.prepare import Case
from benchmarks.race.results import Heat, Result
from benchmarks.race.runners import RUNNERS
from benchmarks.race.worker import Worker, WorkerError

Built = dict[str, dict[int, Path] | WorkerError]
"""For each runner, its model's file for each thread count, or why there is none."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS))
    parser.add_argument("--batches", nargs="+", type=int, choices=(1, 2, 4, 8, 16), default=[1, 16])
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--rounds", type=int, default=5, help="turns for each runner (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.15, help="length of a turn (default: 0.15)")
    parser.add_argument("--prepare", action="store_true", help="quantize and compile, but time nothing")
    parser.add_argument("--cache", type=Path, default=prepare.DEFAULT_CACHE, help="folder of prepared models")
    parser.add_argument(
        "--output", type=Path, default=Path("build"), help="folder for race.json and race.png"
    )
    return parser.parse_args()


def build(case: Case, runners: list[str], thread_counts: list[int]) -> Built:
    """Make the missing files, each tool's in its own process."""
    built: Built = {}
    for name in runners:
        with closing(Worker(max(thread_counts), worker.build, name, case, thread_counts)) as builder:
            try:
                built[name] = builder.ask()
            except WorkerError as error:
                built[name] = error
    return built


def run_heat(case: Case, threads: int, built: Built, options: argparse.Namespace) -> Heat:
    with ExitStack() as stack:
        workers: dict[str, Worker] = {}

        def start(name: str) -> Result:
            artifacts = built[name]
            if isinstance(artifacts, WorkerError):
                return Result(name, error=str(artifacts))
            server = Worker(threads, worker.serve, name, case, artifacts[threads], threads)
            workers[name] = stack.enter_context(closing(server))
            try:
                return Result(name, **workers[name].ask())
            except WorkerError as error:
                return Result(name, error=str(error))

        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // threads)) as pool:
            heat = Heat(case.model.name, case.batch, threads, list(pool.map(start, built)))
        for _ in range(options.rounds):
            for name, result in heat.finishers.items():
                try:
                    result.latencies.append(workers[name].ask(options.seconds))
                except WorkerError as error:
                    result.error = str(error)
    return heat


def main() -> int:
    options = parse_arguments()
    print(timing.processor(), end="\n\n")
    heats = []
    all_met = True
    for batch, model in itertools.product(options.batches, options.models):
        case = Case(MODELS[model], batch, options.cache)
        built = build(
            case, [name for name in options.runners if RUNNERS[name].takes(case.model)], options.threads
        )
        if options.prepare:
            errors = {name: str(each) for name, each in built.items() if isinstance(each, WorkerError)}
            print(f"{case.folder}: {errors or 'ready'}", flush=True)
            all_met &= not errors
            continue
        for threads in options.threads:
            heats.append(run_heat(case, threads, built, options))
            results.print_heat(heats[-1])
            all_met &= timing.print_checks(results.check(heats[-1]))
            options.output.mkdir(parents=True, exist_ok=True)
            results.write_json(heats, options.output / "race.json")
    if heats:
        results.draw(heats, options.output / "race.png")
        print(f"Wrote {options.output / 'race.json'} and {options.output / 'race.png'}.")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
