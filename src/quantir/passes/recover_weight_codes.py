"""Find the codes of a weight that was quantized before Quantir saw it, and is stored as floats.

    %w = arith.constant [[0.2, -0.6, 0.4], ...]          %codes = arith.constant [[1, -3, 2], ...]
    %y = quantir.matmul %dequantized, %w          =>     %w = quantir.dequantize %codes, [[0.2], ...]

An exporter's constant folding leaves such weights, and so do tools that round a model's weights in place. The
weight must lie on a grid of at most 256 levels for the tensor, for each output channel or for each group, to
within the rounding of float32. It is looked for only beside an operand that is ready for an integer sum,
which skips that rounding in any case.
"""

from __future__ import annotations

import math

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array, Scheme
from quantir.arithmetic.storage import storage_for_range
from quantir.dialects import build
from quantir.graph.quantization import Dequantize
from quantir.ir import builders
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import dtype_of
from quantir.passes.analysis.movement import evaluated
from quantir.passes.clean_up import clean_up
from quantir.passes.integer.operands import StaysFloat, quantized_operands
from quantir.passes.integer.tracing import trace
from quantir.passes.options import PipelineOptions

TOLERANCE = 2.0**-22
"""Relative to the largest element that shares the scale: two roundings of that element."""

_LEVELS = 255
_GROUPS = (256, 128, 64, 32, 16)
_FEWEST = 3
"""Fewer numbers than this lie on some grid by chance."""


def _steps(rows: Array) -> Array | None:
    """For each row, the longest step of which its elements are multiples. None unless all rows have one."""
    peaks = np.abs(rows).max(1, keepdims=True).astype(np.float64)
    steps, pending = np.ones_like(peaks, np.float32), np.flatnonzero(peaks)

    def fits(chosen: Array, columns: slice, count: int) -> Array:
        part, step = rows[chosen, columns], (peaks[chosen] / count).astype(np.float32)
        codes = np.rint(part / step)
        errors = np.abs(part - codes * step.astype(np.float64))
        return chosen[((errors <= TOLERANCE * peaks[chosen]) & ((codes != 0) | (part == 0))).all(1)]

    for count in range(1, _LEVELS + 1):
        found = fits(fits(pending, slice(16), count), slice(None), count)
        steps[found], pending = peaks[found] / count, np.setdiff1d(pending, found, assume_unique=True)
        if not pending.size:
            return steps
    return None


@np.errstate(all="ignore")
def _grid(rows: Array) -> tuple[Array, Array, Array] | None:
    """Codes that fit a byte, with a step and a zero point for each row."""
    if rows.shape[1] < _FEWEST or _steps(rows[:1]) is None or (steps := _steps(rows)) is None:
        return None
    codes = np.rint(rows / steps)
    if codes.min() >= -128 and codes.max() <= 127:
        return codes, steps, np.zeros_like(steps)
    zero_points = -codes.min(1, keepdims=True, initial=0)
    return (codes + zero_points, steps, zero_points) if (codes + zero_points).max() <= 255 else None


def _dequantized(weight: Array, summed: list[int], has_groups: bool) -> ir.Value | None:
    """With the fewest scales that fit. Those of a matmul may vary by group along its summed axis."""
    order = [*(axis for axis in range(weight.ndim) if axis not in summed), *summed]
    rows, depth = weight.transpose(order), math.prod(weight.shape[axis] for axis in summed)
    groups = [size for size in _GROUPS if has_groups and size < depth and depth % size == 0]
    for size in (weight.size, depth, *groups):
        if (grid := _grid(rows.reshape(-1, size))) is None:
            continue
        outer = [1 if size == weight.size else n for n in rows.shape[: -len(summed)]]
        layout = [*outer, *[1] * (len(summed) - 1), -1]
        codes, steps, zero_points = (
            part.reshape(shape).transpose(np.argsort(order))
            for part, shape in zip(grid, (rows.shape, layout, layout), strict=True)
        )
        storage = storage_for_range(int(codes.min()), int(codes.max()))
        block = tuple(n // count * (count > 1) for n, count in zip(weight.shape, steps.shape, strict=True))
        op = Dequantize(Scheme(storage), block, weight.dtype)
        return build(op, codes.astype(storage.container), steps, zero_points.astype(storage.container))
    return None


def _recover(op: ir.OpView, position: int) -> bool:
    weight, rank = op.operands[position], op.operands[position].type.rank
    if dtype_of(weight) != np.float32 or not rank or producer(weight, "quantir.dequantize") is not None:
        return False
    try:
        quantized_operands([op.operands[1 - position]], ["input"])
    except StaysFloat:
        return False
    if trace(weight) is not None or (array := evaluated(weight)) is None or not array.size:
        return False
    is_matmul = name_of(op) == "quantir.matmul"
    by_rows = is_matmul and position == 1 and rank > 1 and not op.transpose_rhs
    summed = [rank - 1 - by_rows] if is_matmul else list(range(1, rank))
    if (dequantized := _dequantized(array, summed, is_matmul)) is not None:
        op.operands[position] = builders.cast(dequantized, weight.type)
    return dequantized is not None


def recover_weight_codes(module: ir.Module, options: PipelineOptions) -> None:
    changed = False
    for op in walk(module, "quantir.matmul", "quantir.conv"):
        with ir.InsertionPoint(op), op.location:
            changed |= _recover(op, 1) or (name_of(op) == "quantir.matmul" and _recover(op, 0))
    if changed:
        clean_up(module, options)
