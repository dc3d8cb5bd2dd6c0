"""Fake-quantize 4M floats in each of PyTorch's cachemask forms: Quantir against eager mode and a plain copy.

The results must equal eager's bit for bit, value and mask. Half of the inputs are ties.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import quantir
from benchmarks import timing

SHAPE = (1024, 4096)
SCALE, ZERO_POINT, LOW, HIGH = 0.03125, 3, -128, 127
TARGET, COPIES = 15, 1.1

_ATEN = torch.ops.aten
_SCALES = SCALE * torch.linspace(1, 2, SHAPE[0])
_ZERO_POINTS = torch.arange(SHAPE[0], dtype=torch.int32) % 7
_TENSOR_PARAMETERS = (torch.tensor([SCALE]), torch.tensor([ZERO_POINT], dtype=torch.int32), torch.tensor([1]))

FORMS: dict[str, Callable[[torch.Tensor], Any]] = {
    "per tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, SCALE, ZERO_POINT, LOW, HIGH),
    "per tensor, with mask": lambda x: _ATEN.fake_quantize_per_tensor_affine_cachemask(
        x, SCALE, ZERO_POINT, LOW, HIGH
    ),
    "tensor parameters, with mask": lambda x: _ATEN._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, *_TENSOR_PARAMETERS, LOW, HIGH
    ),
    "per channel": lambda x: torch.fake_quantize_per_channel_affine(x, _SCALES, _ZERO_POINTS, 0, LOW, HIGH),
    "per channel, with mask": lambda x: _ATEN.fake_quantize_per_channel_affine_cachemask(
        x, _SCALES, _ZERO_POINTS, 0, LOW, HIGH
    ),
}


class Form(torch.nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(x)


def same_bits(expected: Any, actual: Any) -> bool:
    pairs = zip(tree_leaves(expected), tree_leaves(actual), strict=True)
    return all(torch.equal(first.view(torch.uint8), second.view(torch.uint8)) for first, second in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fake_quantize", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    x = 2 * torch.randn(SHAPE)
    x[:, ::2] = (torch.randint(-150, 150, (SHAPE[0], SHAPE[1] // 2)) + 0.5) * SCALE
    copy = partial(torch.empty_like(x).copy_, x)

    rows, checks = [], []
    for name, function in FORMS.items():
        compiled = quantir.compile(Form(function), (x,), threads=threads, cache=False)
        seconds = timing.in_turn(
            {"eager": partial(function, x), "quantir": partial(compiled, x), "copy": copy}
        )
        ratio = seconds["eager"] / seconds["quantir"]
        rows.append((name, *(f"{1e3 * each:.2f}" for each in seconds.values()), f"{ratio:.1f}x"))
        checks.append((same_bits(function(x), compiled(x)), f"{name} equals eager bit for bit"))
        checks.append((ratio >= TARGET, f"{name} is {ratio:.1f}x eager (at least {TARGET})"))
        if "mask" not in name:
            copies = seconds["quantir"] / seconds["copy"]
            checks.append((copies <= COPIES, f"{name} takes {copies:.2f} times a copy (at most {COPIES})"))
    headings = ("", "eager, ms", "Quantir, ms", "a copy, ms", "vs eager")
    timing.print_table(f"{timing.processor()}, {threads} threads", headings, rows)
    return 0 if timing.print_checks(checks) else 1


if __name__ == "__main__":
    sys.exit(main())
