"""Move `dequantize` later and `quantize` earlier, so that what is stored and moved between layers is codes.

    %real   = quantir.dequantize %codes             %pooled = linalg.generic ins(%codes)   // maxui
    %pooled = linalg.pooling_nchw_max %real    =>
    %next   = quantir.quantize %pooled

Both cross reshapes, transposes, broadcasts, concatenations and max pooling, and `dequantize` also crosses
slices, gathers, zero padding and ReLU. That brings each `dequantize` next to the contraction that reads it.
No element's value changes. A `quantize` that meets a `dequantize` is dropped only if every possible code
comes back as itself.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir import arithmetic, dialects
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, element_of, shape_of, tensor_type
from quantir.passes.analysis import parameters
from quantir.passes.analysis.clamps import as_clamp
from quantir.passes.analysis.concatenation import concatenated
from quantir.passes.analysis.movement import (
    SINGLE_SOURCE_OPS,
    Permutation,
    Reshape,
    as_movement,
    concatenate,
    unmoved,
)
from quantir.passes.analysis.pooling import POOLING_OPS, as_max_pool
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import is_finite
from quantir.passes.analysis.structured import data_users
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

MAX_TRIALS = 1 << 20
"""How many pairs of a code and its parameters a proof by exhaustion may try."""

_NOT_DEQUANTIZED = Declined("the operand is not dequantized")


@replacement(*SINGLE_SOURCE_OPS)
def dequantize_after_movement(op: ir.OpView) -> list[ir.Value] | Declined:
    movement = as_movement(op)
    quantized = None if movement is None else Quantized.of(movement.source)
    if movement is None or quantized is None:
        return _NOT_DEQUANTIZED
    moved = quantized.moved(movement)
    if moved is None:
        return Declined("the result is not a grid of blocks that share parameters")
    codes = builders.cast(moved.codes, tensor_type(shape_of(movement.result), element_of(moved.codes)))
    return [replace(moved, codes=codes).dequantize()]


@replacement("tensor.concat")
def dequantize_after_concat(op: ir.OpView) -> list[ir.Value] | Declined:
    pieces = [piece for operand in op.operands if (piece := Quantized.of(operand)) is not None]
    if len(pieces) != len(op.operands):
        return _NOT_DEQUANTIZED
    # Activations with different parameters are better requantized piece by piece.
    are_weights = all(value_of(unmoved(piece.codes)) is not None for piece in pieces)
    joined = concatenated(op, pieces, merge_parameters=are_weights)
    return Declined("the pieces have different parameters") if joined is None else [joined.dequantize()]


def _direction(quantized: Quantized) -> bool | None:
    """True if the values rise with the codes, False if they fall, and None if that is not known."""
    has_integers = (
        parameters.dtype(quantized.zero_point).kind in "iu" and not quantized.scheme.storage.is_float
    )
    if not has_integers or not isinstance(quantized.scale, np.ndarray):
        return None
    step = arithmetic.step_size(quantized.scale, quantized.scheme)
    if not np.isfinite(step).all():
        return None
    return True if (step > 0).all() else False if (step < 0).all() else None


@replacement(*POOLING_OPS)
def dequantize_after_max_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    if (
        producer(op.operands[0], dialects.DequantizeOp, "tensor.pad") is None
        or (pool := as_max_pool(op)) is None
    ):
        return Declined("this is not a max pooling of a dequantized tensor")
    quantized = Quantized.of(pool.source)
    if quantized is None:
        return _NOT_DEQUANTIZED
    ascending = _direction(quantized)
    if ascending is None or not quantized.is_per_tensor:
        return Declined("the codes are not known to be in the order of their values")
    codes = pool.on_codes(quantized.codes, quantized.scheme.storage, ascending=ascending)
    return [quantized.per_tensor(codes).dequantize()]


@replacement("linalg.generic")
def dequantize_after_relu(op: ir.OpView) -> list[ir.Value] | Declined:
    if not any(producer(operand, dialects.DequantizeOp) for operand in op.operands):
        return _NOT_DEQUANTIZED
    clamp = as_clamp(op)
    if clamp is None or (clamp.low, clamp.high) != (0, math.inf):
        return Declined("this is not a ReLU")
    quantized = Quantized.of(clamp.source)
    if quantized is None or not _direction(quantized) or (zero := quantized.zero_code()) is None:
        return Declined("no code divides the negative values from the positive ones")
    maximum = arith.maxsi if quantized.scheme.storage.signed else arith.maxui
    floor = zero()
    codes = builders.elementwise([quantized.codes], floor.type, lambda code: maximum(code, floor))
    return [replace(quantized, codes=codes).dequantize()]


@replacement(dialects.QuantizeOp)
def drop_round_trip(op: dialects.QuantizeOp) -> list[ir.Value] | Declined:
    before = Quantized.of(op.input)
    if before is None:
        return _NOT_DEQUANTIZED
    after = Quantized.under(op, op.output, before.dtype)
    if before.known is None or after.known is None or element_of(before.codes) != element_of(op.output):
        return Declined("the parameters are not known, or the codes change width")
    if any(a and b and a != b for a, b in zip(before.block, after.block, strict=True)):
        return Declined("the parameters are shared by different blocks")
    storage = before.scheme.storage
    low, high = (0, 2**storage.bits - 1) if storage.is_float else before.code_range()
    settings = np.broadcast_arrays(*before.known, *after.known)
    if (high - low + 1) * settings[0].size > MAX_TRIALS:
        return Declined("there are too many codes to try")
    codes = np.arange(low, high + 1).astype(storage.container)
    scale, zero_point, next_scale, next_zero_point = (array.reshape(-1, 1) for array in settings)
    values = arithmetic.dequantize(codes, scale, zero_point, before.scheme, dtype=before.dtype)
    if (
        arithmetic.quantize(values, next_scale, next_zero_point, after.scheme).view(codes.dtype) != codes
    ).any():
        return Declined("some code does not come back as itself")
    return [before.codes]


@replacement(dialects.QuantizeOp)
def quantize_before_max_pool(op: dialects.QuantizeOp) -> list[ir.Value] | Declined:
    pool = as_max_pool(producer(op.input, *POOLING_OPS))
    if pool is None or len(data_users(op.input)) != 1 or len(data_users(pool.source)) != 1:
        return Declined("the operand is not a max pooling that stands alone")
    quantized = Quantized.under(op, op.output, dtype_of(op.input))
    ascending = _direction(quantized)
    if ascending is None or shape_of(op.scale) or shape_of(op.zero_point):
        return Declined("the codes are not known to be in the order of their values")
    if not is_finite(pool.source):
        return Declined("a NaN would win the maximum, and its code would not")
    codes = dialects.quantize(pool.source, op.scale, op.zero_point, op.scheme)
    return [pool.on_codes(codes, quantized.scheme.storage, ascending=ascending)]


def _sources(value: ir.Value) -> list[ir.Value]:
    """What a view or concatenation with a single reader is made of. For any other value, nothing."""
    op = producer(value)
    if op is None or len(data_users(value)) != 1:
        return []
    if isinstance(movement := as_movement(op), Permutation | Reshape):
        return [movement.source]
    return list(op.operands) if name_of(op) == "tensor.concat" else []


@replacement(dialects.QuantizeOp)
def quantize_before_movement(op: dialects.QuantizeOp) -> list[ir.Value] | Declined:
    if shape_of(op.scale) or shape_of(op.zero_point):
        return Declined("the parameters vary over the tensor")
    if not _sources(op.input):
        return Declined("the operand is not a view or concatenation that only this op reads")
    tree, pending = [], [op.input]
    while pending:
        value = pending.pop()
        tree.append((value, sources := _sources(value)))
        pending += sources
    codes: dict[ir.Value, ir.Value] = {}
    for value, sources in reversed(tree):
        pieces = [codes[source] for source in sources]
        if not sources:
            codes[value] = dialects.quantize(value, op.scale, op.zero_point, op.scheme)
        elif (movement := as_movement(producer(value))) is not None:
            codes[value] = movement.applied_to(*pieces)
        else:
            codes[value] = concatenate(pieces, value.owner.attributes["dim"].value, shape_of(value))
    return [codes[op.input]]


def move_quantization(module: ir.Module, options: PipelineOptions) -> None:
    patterns = [
        dequantize_after_movement,
        dequantize_after_concat,
        dequantize_after_max_pool,
        dequantize_after_relu,
        drop_round_trip,
        quantize_before_movement,
        quantize_before_max_pool,
    ]
    apply_patterns(module, patterns)
    clean_up(module, options)
