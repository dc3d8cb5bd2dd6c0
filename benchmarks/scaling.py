"""Compile time and memory at ten times the depth, and run time at ten times the batch.

The models are stacks of int8 residual convolution blocks and of transformer layers. Linear growth is a ratio
of 10; the check allows a quarter more.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import quantir
from benchmarks import timing
from benchmarks.race import prepare

FACTOR = 10
ALLOWED = 1.25 * FACTOR


class ResidualBlock(nn.Module):
    sample_shape = (64, 28, 28)

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class TransformerLayer(nn.Module):
    sample_shape = (128, 256)

    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(256, 768), nn.Linear(256, 256)
        self.feed_forward = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.first_norm, self.second_norm = nn.LayerNorm(256), nn.LayerNorm(256)

    def forward(self, x: torch.Tensor) -> Any:
        heads = (part.unflatten(-1, (4, 64)).transpose(1, 2) for part in self.project(x).chunk(3, -1))
        x = self.first_norm(x + self.mix(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed_forward(x))


BLOCKS = {"convolutions": ResidualBlock, "transformer": TransformerLayer}


def quantized_stack(block: Any, depth: int, batch: int) -> Any:
    torch.manual_seed(0)
    model = nn.Sequential(*(block() for _ in range(depth))).eval()
    return prepare.quantize_pt2e(model, [(torch.randn(batch, *block.sample_shape),)])


def compile_cost(warm_up: Path, path: Path, threads: int) -> tuple[float, float]:
    """Seconds, and MiB above what the compiler takes once it has been imported and used."""
    quantir.compile(warm_up, threads=threads, cache=False)
    baseline = timing.peak_memory_mib()
    program = prepare.load_pt2e(path)
    start = time.perf_counter()
    quantir.compile(program, threads=threads, cache=False)
    return time.perf_counter() - start, timing.peak_memory_mib() - baseline


def measure(block: Any, depth: int, threads: int) -> dict[str, tuple[float, float]]:
    """Each quantity at the base size and at `FACTOR` times it."""
    with tempfile.TemporaryDirectory() as folder:
        programs = [prepare.quantize_pt2e(nn.Linear(4, 4), [(torch.randn(1, 4),)])]
        programs += [quantized_stack(block, each, batch=1) for each in (depth, FACTOR * depth)]
        paths = [Path(folder, f"{index}.pt2") for index in range(len(programs))]
        for program, path in zip(programs, paths, strict=True):
            torch.export.save(program, path)
        shallow, deep = (timing.in_new_process(compile_cost, paths[0], path, threads) for path in paths[1:])

    calls: dict[str, Callable[[], object]] = {}
    for name, program in (("small", programs[1]), ("large", quantized_stack(block, depth, batch=FACTOR))):
        calls[name] = partial(
            quantir.compile(program, threads=threads, cache=False), *program.example_inputs[0]
        )
    small, large = timing.in_turn(calls).values()
    return {
        f"compile s, depth {depth}": (shallow[0], deep[0]),
        f"compile MiB, depth {depth}": (shallow[1], deep[1]),
        "run ms, batch 1": (1e3 * small, 1e3 * large),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--depth", type=int, default=6, help="blocks in the shallow model (default: 6)")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()

    rows, checks = [], []
    for name in options.models:
        for quantity, (base, grown) in measure(BLOCKS[name], options.depth, options.threads).items():
            rows.append((f"{name}: {quantity}", f"{base:.2f}", f"{grown:.2f}", f"{grown / base:.1f}x"))
            checks.append((grown <= ALLOWED * base, f"{name}: {quantity} grows at most {ALLOWED}x"))
    timing.print_table(timing.processor(), ("", "base", f"{FACTOR} times", "ratio"), rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
