"""Weights are arranged at compile time and passed as arguments, so that IREE never has to read them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.ir.constants import constant, value_of
from quantir.ir.traversal import producer, walk
from quantir.ir.types import element_of
from quantir.passes.analysis.evaluation import can_evaluate, evaluate
from quantir.passes.analysis.structured import captured_values
from quantir.runtime.gpu.code import Weight

_ALIGNMENT = 64

_PACKING_STEPS = 6
"""The longest chain of ops that packing puts after a constant."""


def _evaluated(value: ir.Value, steps: int) -> Array | None:
    if (array := value_of(value)) is not None:
        return array
    op = producer(value)
    if op is None or steps < 0 or not can_evaluate(op):
        return None
    known = {}
    for operand in (*op.operands, *(captured_values(op) if len(op.regions) else ())):
        if (array := _evaluated(operand, steps - 1)) is None:
            return None
        known[operand] = array
    return evaluate(op, known)[value.result_number]


def precomputed(value: ir.Value) -> ir.Value:
    """`value` as a constant if it is a few steps from constants, and otherwise as it is."""
    array = None if producer(value, "arith.constant") else _evaluated(value, _PACKING_STEPS)
    return value if array is None else constant(array)


def add_argument(function: ir.OpView, type_: ir.Type) -> ir.Value:
    return function.regions[0].blocks[0].add_argument(type_, ir.Location.unknown())


def hoist_weights(function: ir.OpView) -> tuple[list[Weight], NDArray[np.uint8]]:
    """Replace each constant but splats with a new argument. Returns where each one's data is, and the data.

    IREE would copy a small one into each thread's private memory, on which Mesa's shader compiler can hang.
    """
    layout, arrays, end = [], [], 0
    for op in walk(function, "arith.constant"):
        array = value_of(op.result)
        if array is None or array.size < 2 or not any(array.strides):
            continue
        if isinstance(element_of(op.result), ir.IndexType):
            continue
        layout.append(Weight(end, array.dtype.name, array.shape))
        arrays.append(np.ascontiguousarray(array))
        end += array.nbytes + -array.nbytes % _ALIGNMENT
        op.result.replace_all_uses_with(add_argument(function, op.result.type))
        op.operation.erase()
    data = np.zeros(end, np.uint8)
    for weight, array in zip(layout, arrays, strict=True):
        data[weight.offset : weight.offset + array.nbytes] = array.reshape(-1).view(np.uint8)
    return layout, data
