"""Estimates by llvm-mca of how near the inner loops for Arm come to a core's peak. Nothing is timed.

Each layer is compiled for each Arm level. Its hot loop is the innermost one with the most multiplications,
and the peak is the rate of a loop of only that instruction. llvm-mca assumes that every load hits the cache.
"""

from __future__ import annotations

import argparse
import functools
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx
import torch

from benchmarks import timing
from e2e_tests.random_weights import random_linear
from quantir.api.lowering import emit
from quantir.arithmetic.formats import FORMATS
from quantir.frontend.huggingface.activations import BLOCK_INT8
from quantir.frontend.huggingface.layers import QuantizedLinear

CORES = {
    "armv8": ("neoverse-n1", "cortex-a57", "cortex-a53"),
    "armv8-dotprod": ("neoverse-n1", "neoverse-v1", "cortex-a55"),
    "armv8-i8mm": ("neoverse-n2", "neoverse-v1", "neoverse-v2", "cortex-a510"),
}
"""Cores with a scheduling model of their own. LLVM gives the A72 to A78 the A57's, and the A710 the N2's."""

LEAST_SHARE = 0.8
"""For the int8 layers of many rows, on the Neoverse cores."""

_ITERATIONS = 200


@dataclass(frozen=True)
class Multiply:
    """The instructions that match `pattern`. A loop of `example`, on each register in turn, sets the peak."""

    name: str
    multiply_adds: int
    pattern: str
    example: str


MULTIPLIES = (  # A loop's is the first that it has.
    Multiply("smmla", 32, r"smmla\s", "smmla v{}.4s, v0.16b, v1.16b"),
    Multiply("sdot", 16, r"sdot\s", "sdot v{}.4s, v0.16b, v1.4b[0]"),
    Multiply("smlal.8h", 8, r"sm(la|ul)l2?\s+v\d+\.8h", "smlal v{}.8h, v0.8b, v1.8b"),
    Multiply("smlal.4s", 4, r"sm(la|ul)l2?\s+v\d+\.4s", "smlal v{}.4s, v0.4h, v1.h[0]"),
    Multiply("fmla", 4, r"fmla\s", "fmla v{}.4s, v0.4s, v1.s[0]"),
)


def integer_layer(op: str, x: list[int], w: list[int], attributes: str, target: str) -> str:
    """A QLinearMatMul or a QLinearConv, from uint8 to uint8."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        layer (uint8{x} x) => (uint8[{", ".join("?" * len(x))}] y)
        <float scale = {{0.02}}, uint8 zero = {{3}}, int8 none = {{0}}> {{
            y = {op} {attributes} (x, scale, zero, w, scale, none, scale, zero)
        }}"""
    )
    weight = np.random.default_rng(0).integers(-127, 128, w, np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return emit(model, target=target, threads=1)


def block_layer(rows: int, target: str) -> str:
    layer = QuantizedLinear(random_linear(FORMATS["Q4_0"], (768, 768), 0).narrow_weight, None, BLOCK_INT8)
    return emit(layer, (torch.zeros(rows, 768),), target=target, threads=1)


def float_layer(target: str) -> str:
    return emit(torch.nn.Linear(768, 768).eval(), (torch.zeros(128, 768),), target=target, threads=1)


LAYERS: dict[str, Callable[[str], str]] = {
    "matmul": partial(integer_layer, "QLinearMatMul", [128, 768], [768, 768], ""),
    "conv3x3": partial(
        integer_layer, "QLinearConv", [1, 256, 14, 14], [256, 256, 3, 3], "<pads = [1, 1, 1, 1]>"
    ),
    "conv1x1": partial(integer_layer, "QLinearConv", [1, 512, 28, 28], [128, 512, 1, 1], ""),
    "matvec": partial(integer_layer, "QLinearMatMul", [1, 768], [768, 768], ""),
    "q4-prompt": partial(block_layer, 128),
    "q4-decode": partial(block_layer, 1),
    "float32": float_layer,
}
WITH_TARGET = ("matmul", "conv3x3", "conv1x1")
ONE_ROW = ("matvec", "q4-decode")


@dataclass(frozen=True)
class Loop:
    lines: tuple[str, ...]

    def count(self, multiply: Multiply) -> int:
        return sum(bool(re.match(multiply.pattern, line)) for line in self.lines)

    @property
    def multiply(self) -> Multiply:
        return next(filter(self.count, MULTIPLIES), MULTIPLIES[-1])

    @property
    def multiply_adds(self) -> int:
        return self.count(self.multiply) * self.multiply.multiply_adds

    @property
    def spills(self) -> int:
        """Loads and stores on the stack."""
        return sum("[sp" in line for line in self.lines)


def innermost_loops(assembly: str) -> Iterator[Loop]:
    """Those of one block, which ends in a branch to its own label."""
    for match in re.finditer(
        r"^(\.LBB\w+):.*\n((?:\t.*\n|\s*//.*\n)*?\t\S+\t.*\1\n)", assembly, re.MULTILINE
    ):
        lines = (line.partition("//")[0].strip() for line in match[2].splitlines())
        yield Loop(tuple(line for line in lines if line and not line.startswith(".")))


def hot_loop(assembly: str) -> Loop:
    return max(innermost_loops(assembly), key=lambda loop: loop.multiply_adds)


@functools.cache
def rate(tool: str, core: str, loop: Loop) -> float:
    """Multiply-adds in a cycle."""
    command = [
        tool,
        "-mtriple=aarch64",
        f"-mcpu={core}",
        f"-iterations={_ITERATIONS}",
        "-all-views=0",
        "-summary-view",
    ]
    report = subprocess.run(command, input="\n".join(loop.lines), capture_output=True, text=True, check=True)
    (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report.stdout)
    return loop.multiply_adds * _ITERATIONS / int(cycles)


def peak(tool: str, core: str, multiply: Multiply) -> float:
    return rate(tool, core, Loop(tuple(multiply.example.format(number) for number in range(2, 32))))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm", description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--targets", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--mca", default="llvm-mca-19", help="the llvm-mca to run")
    parser.add_argument("--show", action="store_true", help="also print each loop")
    options = parser.parse_args()
    if not shutil.which(options.mca):
        parser.error(f"{options.mca} is not installed. Debian has it in llvm-19; --mca names another.")
    checks = []
    for target in options.targets:
        rows, shares = [], []
        for name in options.layers:
            loop = hot_loop(LAYERS[name](target))
            if options.show:
                print(f"{name}:", *loop.lines, sep="\n\t")
            # `smmla` takes two rows, so half of its work on a lone one is wasted.
            cells, useful = [], 0.5 if name in ONE_ROW and loop.multiply.name == "smmla" else 1
            for core in CORES[target]:
                estimate = rate(options.mca, core, loop) * useful
                share = estimate / peak(options.mca, core, loop.multiply)
                cells.append(f"{share:.0%} ({estimate:.1f})")
                if name in WITH_TARGET and core.startswith("neoverse"):
                    shares.append(share)
            multiplies = f"{loop.count(loop.multiply)} {loop.multiply.name}"
            rows.append((name, multiplies, len(loop.lines), loop.spills, *cells))
        title = f"{target}: estimated share of the peak (and multiply-adds in a cycle)"
        timing.print_table(title, ("Layer", "Multiplies", "Instructions", "Spills", *CORES[target]), rows)
        if shares:
            claim = f"{target}: int8 layers are estimated at {LEAST_SHARE:.0%} of the peak on Neoverse cores"
            checks.append((min(shares) >= LEAST_SHARE, f"{claim} (least: {min(shares):.0%})"))
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
