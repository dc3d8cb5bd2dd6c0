"""Whether memory stays flat over many calls and compilations, and how long a saved model takes to start."""

from __future__ import annotations

import argparse
import gc
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import quantir
from benchmarks import timing
from benchmarks.race import prepare
from benchmarks.race.models import MODELS

Check = tuple[bool, str]

_START = """
import sys, time
start = time.perf_counter()
import quantir
from quantir.runtime.examples import example_inputs
model = quantir.load(sys.argv[1])
model(*example_inputs(model.signature))
print(time.perf_counter() - start)
"""


def under(limit: float, unit: str, value: float, what: str) -> Check:
    return value < limit, f"{what}: {value:.2f} {unit}, for a target of under {limit:g}"


def growth_mib(action: Callable[[], object], count: int) -> float:
    """The growth in resident size over `count` repeats, after a tenth as many have warmed up the heap."""

    def resident_after(repeats: int) -> float:
        for _ in range(repeats):
            action()
        gc.collect()
        return int(timing.proc_field("self/status", "VmRSS").split()[0]) / 1024

    before = resident_after(count // 10)
    return resident_after(count) - before


def memory(calls: int, cycles: int) -> Iterator[Check]:
    """The model has 2 MiB of int8 weights, so keeping a twentieth of each compilation would miss."""
    x = torch.randn(1, 1024)
    model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).eval()
    program = prepare.quantize_pt2e(model, [(x,)])
    compiled = quantir.compile(program, cache=False)
    yield under(1, "MiB", growth_mib(lambda: compiled(x), calls), f"growth over {calls:,} calls")
    growth = growth_mib(lambda: quantir.compile(program, cache=False)(x), cycles)
    yield under(cycles / 10, "MiB", growth, f"growth over {cycles} cycles of compile, call and drop")


def start_up(name: str) -> Check:
    program = prepare.load_pt2e(prepare.pt2e(prepare.Case(MODELS[name], batch=1)))
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.quantir")
        quantir.compile(program).save(saved)
        seconds = float(subprocess.check_output([sys.executable, "-c", _START, saved]))
    return under(1, "s", seconds, f"{MODELS[name].title}, import, load and call in a new process")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.runtime", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=["resnet50", "minilm"])
    options = parser.parse_args()
    print(timing.processor())
    checks = [*memory(options.calls, options.cycles), *map(start_up, options.models)]
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
