"""Compute a matmul or convolution of dequantized tensors on their codes, and scale the sum.

    %a = quantir.dequantize %qa, %sa, %za              %sum = quantir.int_matmul %qa, %qb, %za, %zb
    %b = quantir.dequantize %qb, %sb, %zb       =>     %y = quantir.rescale %sum, (%sa * %sb)
    %y = quantir.matmul %a, %b

That holds when the codes and zero points are integers and no scale varies along a summed axis. Scales may be
negative, and parameters may be computed at run time. Where groups of a matmul's summed axis each have a
scale, every group is an integer sum of its own, and those are scaled and added as floats. But a layer whose
input is in blocks of int8 stays whole: its weight keeps its format, and a back end scales inside its kernel.

The integer sum is exact. It is `i32` if the ranges of the codes, or the known weights, prove that it fits,
and `i64` otherwise. A contraction that stays in floats gets the reason as its `why`. Attention on
quantized tensors is first replaced by its matmuls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import dialects
from quantir.arithmetic import Array
from quantir.dialects.emitter import decomposed
from quantir.graph.attention import NOT_QUANTIZED
from quantir.graph.contractions import IntConv, IntMatmul, Rescale
from quantir.graph.elementwise import Elementwise
from quantir.graph.reductions import Reduce
from quantir.ir import builders
from quantir.ir.constants import is_zero
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import name_of, walk
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.clean_up import clean_up
from quantir.passes.integer.operands import Operand, StaysFloat, accumulator_for, quantized_operands
from quantir.passes.integer.tracing import trace
from quantir.passes.options import PipelineOptions

MIN_GROUP = 16
"""Below this many terms to a scale, converting and scaling the partial sums costs more than integers save."""


def _rescale(total: ir.Value, first: Parameter, second: Parameter, dtype: np.dtype[np.generic]) -> ir.Value:
    """Known scales are multiplied now, unless that makes a large table or leaves float32's normal range."""
    scales = [scale for scale in (first, second) if not parameters.is_all(scale, 1)]
    if len(scales) == 2 and (products := _known_products(first, second)) is not None:
        limits = np.finfo(np.float32)
        if ((products == 0) | (np.abs(products) >= limits.tiny) & (np.abs(products) <= limits.max)).all():
            scales = [parameters.applied(Elementwise("multiply"), first, second)]
    return dialects.build(Rescale(dtype), total, *scales)


def _known_products(first: Parameter, second: Parameter) -> Array | None:
    """Those of two known scales, if they make no larger table. One number may meet each slice of a stack."""
    a, b = map(parameters.possible_values, (first, second))
    is_picked = isinstance(first, ir.Value) or isinstance(second, ir.Value)
    if a is None or b is None or (is_picked and a.ndim and b.ndim):
        return None
    return np.asarray(a.astype(np.float64) * b) if np.broadcast(a, b).size == max(a.size, b.size) else None


def _summed_axes(lhs: Quantized, rhs: Quantized, transpose_rhs: bool) -> tuple[int, int]:
    return lhs.rank - 1, rhs.rank - 1 if transpose_rhs or rhs.rank == 1 else rhs.rank - 2


def _integer_matmul(lhs: Operand, rhs: Operand, transpose_rhs: bool, accumulator: str) -> ir.Value:
    op = IntMatmul(np.dtype(accumulator), lhs.signed, rhs.signed, transpose_rhs)
    return dialects.build(op, lhs.codes, rhs.codes, lhs.zero_point, rhs.zero_point)


def _scaled_matmul(
    lhs: Quantized, rhs: Quantized, roles: Sequence[str], transpose_rhs: bool, dtype: np.dtype[np.generic]
) -> ir.Value:
    """A matmul whose scales are constant along the summed axis."""
    left_axis, right_axis = _summed_axes(lhs, rhs, transpose_rhs)
    left, right = Operand.of(lhs, roles[0]), Operand.of(rhs, roles[1])
    total = _integer_matmul(
        left, right, transpose_rhs, accumulator_for(left, right, [left_axis], [right_axis])
    )
    rank, has_rows, has_columns = total.type.rank, lhs.rank > 1, rhs.rank > 1
    batch_rank = rank - has_rows - has_columns

    def on_result(step: Parameter, operand_rank: int, summed: int, kept: int) -> Parameter:
        batch = range(batch_rank - max(operand_rank - 2, 0), batch_rank)
        matrix = [None if axis == summed else kept for axis in range(len(batch), operand_rank)]
        return parameters.arranged(step, (*batch, *matrix), rank)

    left_step = on_result(left.step, lhs.rank, left_axis, batch_rank)
    return _rescale(total, left_step, on_result(right.step, rhs.rank, right_axis, rank - 1), dtype)


def _group_size(sides: Sequence[tuple[Quantized, int]], roles: Sequence[str]) -> int:
    """How many terms of the sum in a row share their parameters, or 0 if all share their scales."""
    if not any(parameters.varies(side.scale, axis) for side, axis in sides):
        return 0
    group = math.gcd(*(side.block[axis] for side, axis in sides))
    blocks = [side.block[axis] or math.inf for side, axis in sides]
    _, role = min(zip(blocks, roles, strict=True))
    if group == 1:
        raise StaysFloat(f"the {role} has a scale for each index of the summed axis")
    if group < MIN_GROUP:
        raise StaysFloat(f"the {role}'s scale changes every {group} terms, and integer sums need {MIN_GROUP}")
    if any((shape_of(side.codes)[axis] or 1) % group for side, axis in sides):
        raise StaysFloat(f"the summed axis is not a whole number of the {role}'s groups of {group}")
    return group


def _groups_first(operand: Quantized, axis: int, group: int, rank: int) -> Quantized:
    """Split the summed axis in two, and lay the operand out as [groups, 1..., others..., group]."""
    sizes = builders.sizes(operand.codes)
    split: list[list[builders.Size]] = [[size] for size in sizes]
    split[axis] = [operand.codes.type.shape[axis] // group, *[1] * (rank - operand.rank), group]
    regrid = operand.expansion(split)
    assert regrid is not None
    expanded = operand.regridded(builders.expand(operand.codes, split), regrid)
    *front, last = range(axis, axis + len(split[axis]))
    return expanded.transposed([*front, *range(axis), *range(last + 1, expanded.rank), last])


def _grouped_matmul(
    op: ir.OpView, lhs: Quantized, rhs: Quantized, roles: Sequence[str], group: int
) -> ir.Value:
    if rhs.rank == 1:
        raise StaysFloat(f"the {roles[1]} is a vector, and the scales vary along it")
    rank = max(lhs.rank, rhs.rank)
    left_axis, right_axis = _summed_axes(lhs, rhs, op.transpose_rhs)
    left, right = _groups_first(lhs, left_axis, group, rank), _groups_first(rhs, right_axis, group, rank)
    partial = _scaled_matmul(left, right, roles, True, np.dtype(np.float32))
    total = dialects.build(Reduce("add", (0,)), partial)
    kept = [axis for axis in range(1, rank + 1) if lhs.rank > 1 or axis != rank - 1]
    return parameters.converted(
        builders.collapse(total, parameters.runs(kept, rank + 1)), dtype_of(op.output)
    )


def _is_block_int8(x: Quantized) -> bool:
    """Whether `x` is rounded in blocks to codes from -127 to 127, as a language model's activations are."""
    is_symmetric = x.code_range() == (-127, 127) and parameters.is_all(x.zero_point, 0)
    return is_symmetric and parameters.varies(x.scale, x.rank - 1)


def _form_matmul(op: ir.OpView) -> ir.Value:
    is_layer = op.rhs.type.rank == 2
    roles = ("input", "weight") if is_layer else ("left operand", "right operand")
    lhs, rhs = quantized_operands((op.lhs, op.rhs), roles)
    sides = list(zip((lhs, rhs), _summed_axes(lhs, rhs, op.transpose_rhs), strict=True))
    if group := _group_size(sides, roles):
        if is_layer and _is_block_int8(lhs) and rhs.scheme.storage.bits <= 8:
            raise StaysFloat("the input is int8 in blocks, and this target has no kernel for such a product")
        return _grouped_matmul(op, lhs, rhs, roles, group)
    return _scaled_matmul(lhs, rhs, roles, op.transpose_rhs, dtype_of(op.output))


def _input_step_by_output(x: Operand, weight: Operand, groups: int) -> Parameter:
    """The input's scales may vary by sample, and by group of channels as in a depthwise layer."""
    step, last = x.step, x.codes.type.rank - 1
    if any(parameters.varies(step, axis) for axis in range(1, last)):
        raise StaysFloat("the input's scales vary within a window")
    if not parameters.varies(step, last):
        return step
    outputs, *_, per_group = weight.codes.type.shape
    if outputs == groups and per_group == 1:
        return step
    if isinstance(step, np.ndarray) and np.array_equal(step, step[..., ::per_group].repeat(per_group, last)):
        return step[..., ::per_group].repeat(outputs // groups, last)
    raise StaysFloat("the input's scales vary along its channels, which are summed")


def _form_conv(op: ir.OpView) -> ir.Value:
    roles = ("input", "weight")
    x, weight = map(Operand.of, quantized_operands((op.input, op.weight), roles), roles)
    rank, window = op.input.type.rank, op.window
    if any(parameters.varies(weight.step, axis) for axis in range(1, rank)):
        raise StaysFloat("the weight's scales vary along a summed axis, not only by output channel")
    if any(parameters.varies(x.zero_point, axis) for axis in range(rank)):
        raise StaysFloat("the input has more than one zero point")
    is_padded = window.transposed or any((*window.pad_low, *window.pad_high))
    if is_padded and parameters.dtype(x.zero_point).itemsize != dtype_of(x.codes).itemsize:
        raise StaysFloat("the input's zero point may lie outside its codes, so no code can stand for padding")
    input_step = _input_step_by_output(x, weight, window.groups)
    zero_point = parameters.arranged(x.zero_point, (None,) * rank, 0)
    conv = IntConv(
        np.dtype(accumulator_for(x, weight, None, range(1, rank))), x.signed, weight.signed, window
    )
    total = dialects.build(conv, x.codes, weight.codes, zero_point, weight.zero_point)
    weight_step = parameters.arranged(weight.step, (rank - 1, *[None] * (rank - 1)), rank)
    return _rescale(total, input_step, weight_step, dtype_of(op.output))


def _narrow_matmul(op: ir.OpView) -> ir.Value | None:
    """A matmul of wide integers, on the narrow codes that they were widened from. It wraps as it did."""
    zero_points = (op.lhs_zero_point, op.rhs_zero_point)
    if min(dtype_of(op.lhs).itemsize, dtype_of(op.rhs).itemsize) < 4 or not all(map(is_zero, zero_points)):
        return None
    lhs, rhs = trace(op.lhs), trace(op.rhs)
    if lhs is None or rhs is None or not (op.lhs_signed and op.rhs_signed):
        return None
    left, right = Operand.of(lhs, "left operand"), Operand.of(rhs, "right operand")
    left_axis, right_axis = _summed_axes(lhs, rhs, op.transpose_rhs)
    wraps = dtype_of(op.output) == np.int32
    accumulator = "int32" if wraps else accumulator_for(left, right, [left_axis], [right_axis])
    total = _integer_matmul(left, right, op.transpose_rhs, accumulator)
    return parameters.converted(total, dtype_of(op.output))


_FORM: dict[str, Callable[[Any], ir.Value | None]] = {
    "quantir.matmul": _form_matmul,
    "quantir.conv": _form_conv,
    "quantir.int_matmul": _narrow_matmul,
}


def _form(op: ir.OpView) -> list[ir.Value] | None:
    try:
        result = _FORM[name_of(op)](op)
    except StaysFloat as reason:
        op.attributes["why"] = ir.StringAttr.get(op.why if op.why not in ("", NOT_QUANTIZED) else str(reason))
        return None
    return None if result is None else [result]


def form_integer_contractions(module: ir.Module, options: PipelineOptions) -> None:
    for op in walk(module, "quantir.attention"):
        replace_op(op, lambda op: decomposed(op) if any(map(trace, op.operands[:3])) else None)
    for op in walk(module, *_FORM):
        replace_op(op, _form)
    clean_up(module, options)
