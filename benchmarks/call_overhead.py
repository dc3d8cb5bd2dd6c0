"""The cost of one call to a tiny int8 model, which is nearly all Python and checking of inputs."""

from __future__ import annotations

import argparse
import sys
from functools import partial

import torch

import quantir
from benchmarks import timing
from benchmarks.race.prepare import quantize_pt2e

TARGET_MICROSECONDS = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.call_overhead", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)).eval()
    x = torch.randn(1, 16)
    compiled = quantir.compile(quantize_pt2e(model, [(x,)]), threads=threads, cache=False)
    ours = {"Quantir, tensors": partial(compiled, x), "Quantir, NumPy arrays": partial(compiled, x.numpy())}
    seconds = timing.in_turn({"eager float32": partial(model, x), **ours})

    rows = [(name, f"{1e6 * each:.1f}") for name, each in seconds.items()]
    timing.print_table(timing.processor(), ("", "us a call"), rows)
    checks = [
        (1e6 * seconds[name] < TARGET_MICROSECONDS, f"{name}: under {TARGET_MICROSECONDS} us")
        for name in ours
    ]
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
