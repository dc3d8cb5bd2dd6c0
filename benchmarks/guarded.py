"""What the guarded kernels gain on small activations, and lose on large ones."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import onnx
from numpy.typing import NDArray

import quantir
from benchmarks import timing
from quantir.backends.cpu.contractions import encoding

ROWS, DEPTH, COLUMNS = 200, 768, 768

ZERO_POINTS = {"guarded": 0, "centered": 128}
WEIGHTS = {"many outliers": 37, "few outliers": 26}
"""Standard deviations of codes: as in BERT's layers, and as in ResNet-50's."""
ACTIVATIONS = {"8": 8, "20": 20, "40": 40, "uniform": None}


def compile_matmul(weights: NDArray[Any], zero_point: int, guard: bool, threads: int) -> quantir.Compiled:
    """With `guard`, the guarded kernel for this zero point is taken, whatever the input comes from."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        matmul (uint8[{ROWS}, {DEPTH}] x) => (int32[{ROWS}, {COLUMNS}] y) <uint8 z = {{{zero_point}}}> {{
            y = MatMulInteger(x, w, z)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))

    def suits(*arguments: Any) -> bool:
        return guard and arguments[3].lhs.centered == (zero_point > 0)

    with mock.patch.object(encoding, "suits_guard", suits):
        return quantir.compile(model, threads=threads, cache=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guarded", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads, random = parser.parse_args().threads, np.random.default_rng(0)
    rows = []
    for kind, zero_point in ZERO_POINTS.items():
        for name, deviation in WEIGHTS.items():
            weights = random.normal(0, deviation, (DEPTH, COLUMNS)).clip(-127, 127).astype(np.int8)
            other, guarded = (compile_matmul(weights, zero_point, guard, threads) for guard in (False, True))
            ratios = []
            for spread in ACTIVATIONS.values():
                shape = ROWS, DEPTH
                values = random.normal(zero_point, spread, shape) if spread else random.uniform(0, 256, shape)
                x = values.clip(0, 255).astype(np.uint8)
                seconds = timing.in_turn(
                    {"other": partial(other, x), "guarded": partial(guarded, x)}, 15, 0.02
                )
                ratios.append(seconds["guarded"] / seconds["other"])
            replaced = other.program.contractions[0].kernel.split()[0]
            rows.append((f"{kind}, {name}", replaced, *(f"{ratio:.2f}" for ratio in ratios)))
    title = f"{timing.processor()}: time over the other kernel's, by the deviation of the activations' codes"
    timing.print_table(title, ("", "Other kernel", *ACTIVATIONS), rows)


if __name__ == "__main__":
    main()
