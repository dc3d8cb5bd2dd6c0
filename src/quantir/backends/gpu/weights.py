"""Weights are arranged at compile time and passed as arguments, so that IREE never has to read them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from torch_mlir import ir

from quantir.backends.weights import WeightStore
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.rewriting import replace_op, replace_results
from quantir.ir.traversal import walk
from quantir.ir.types import element_of
from quantir.runtime.gpu.code import Weight


def add_argument(function: ir.OpView, type_: ir.Type) -> ir.Value:
    return function.regions[0].blocks[0].add_argument(type_, ir.Location.unknown())


def fill_splats(function: ir.OpView) -> None:
    """Make a fill of each broadcast of one constant number, which IREE cannot always compile for SPIR-V."""
    for op in walk(function, "linalg.broadcast"):
        array = value_of(op.input)
        if array is not None and array.size and (array.size == 1 or not any(array.strides)):
            replace_op(op, _as_fill)


def _as_fill(op: ir.OpView) -> list[ir.Value]:
    number = builders.extract(op.input, [0] * op.input.type.rank)
    return [builders.filled(builders.sizes(op.init), number)]


def hoist_weights(function: ir.OpView) -> tuple[list[Weight], NDArray[np.uint8]]:
    """Replace each constant but splats with a new argument. Returns where each one's data is, and the data.

    IREE would copy a small one into each thread's private memory, on which Mesa's shader compiler can hang.
    """
    layout, store = [], WeightStore()
    for op in walk(function, "arith.constant"):
        array = value_of(op.result)
        if array is None or array.size < 2 or not any(array.strides):
            continue
        if isinstance(element_of(op.result), ir.IndexType):
            continue
        layout.append(Weight(store.add(array), array.dtype.name, array.shape))
        replace_results(op, [add_argument(function, op.result.type)])
    return layout, store.block()
