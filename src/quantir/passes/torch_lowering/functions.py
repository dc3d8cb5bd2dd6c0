"""Elementwise functions for which torch-mlir's formula is not PyTorch's."""

from __future__ import annotations

from math import pi, sqrt

from torch_mlir import ir
from torch_mlir.dialects import math

from quantir.ir import builders
from quantir.ir.bridge import to_builtin, torch_constant
from quantir.ir.rewriting import Declined, replacement
from quantir.ir.scalars import add, multiply
from quantir.ir.types import element_of


@replacement("torch.aten.gelu")
def lower_tanh_gelu(op: ir.OpView) -> list[ir.Value] | Declined:
    """torch-mlir's value of sqrt(2 / pi) is wrong in the fourth digit."""
    if torch_constant(op.operands[1]) != "tanh":
        return Declined("it is the exact form")

    def gelu(x: ir.Value) -> ir.Value:
        inner = multiply(add(x, multiply(multiply(multiply(x, x), x), 0.044715)), sqrt(2 / pi))
        return multiply(multiply(x, 0.5), add(math.tanh(inner), 1))

    x = to_builtin(op.operands[0])
    return [builders.elementwise([x], element_of(x), gelu)]


PATTERNS = (lower_tanh_gelu,)
