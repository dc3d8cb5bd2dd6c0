"""Move `dequantize` later and `quantize` earlier, so that what is stored and moved between layers is codes.

    %real   = quantir.dequantize %codes               %pooled = quantir.pool "maximum" %codes {unsigned}
    %pooled = quantir.pool "maximum" %real      =>
    %next   = quantir.quantize %pooled

Both cross reshapes, transposes, broadcasts, concatenations and max pooling, and `dequantize` also crosses
slices, gathers, zero padding and ReLU. That brings each `dequantize` next to the contraction that reads it.
No element's value changes. A `quantize` that meets a `dequantize` is dropped only if every possible code
comes back as itself.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.dialects import build, made_by
from quantir.graph.elementwise import Elementwise
from quantir.graph.pooling import Pool
from quantir.graph.quantization import Dequantize, Quantize
from quantir.graph.reductions import Reduce
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import data_users, name_of, producer
from quantir.ir.types import dtype_of, element_of, shape_of, tensor_type
from quantir.passes.analysis import parameters
from quantir.passes.analysis.concatenation import concatenated
from quantir.passes.analysis.movement import MOVEMENTS, REARRANGEMENTS, applied_to, unmoved
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import Clamp, is_finite
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

MAX_TRIALS = 1 << 20
"""How many pairs of a code and its parameters a proof by exhaustion may try."""

_NOT_DEQUANTIZED = Declined("the operand is not dequantized")


@replacement(*MOVEMENTS)
def dequantize_after_movement(op: ir.OpView) -> list[ir.Value] | Declined:
    if (quantized := Quantized.of(op.operands[0])) is None:
        return _NOT_DEQUANTIZED
    if (moved := quantized.moved(op)) is None:
        return Declined("the result is not a grid of blocks that share parameters")
    codes = builders.cast(moved.codes, tensor_type(shape_of(op.results[0]), element_of(moved.codes)))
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


@replacement("quantir.cast")
def dequantize_into_half(op: ir.OpView) -> list[ir.Value] | Declined:
    """The op rounds to its result's type as the cast does, and then stands next to the contraction."""
    dequantize, operands = made_by(op.input, Dequantize)
    if dequantize is None or not (dequantize.scheme.storage.is_float or dequantize.scheme.table):
        return Declined("the operand is not dequantized from small floats or a table")
    if dequantize.dtype != np.float32 or dtype_of(op.output).name not in ("float16", "bfloat16"):
        return Declined("it does not narrow float32 to a half float")
    return [build(replace(dequantize, dtype=dtype_of(op.output)), *operands)]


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


def _reaches_input(axis: Any) -> bool:
    """Whether every window holds an element of the input. No code stands for one that holds only padding."""
    if not isinstance(axis.size, int):  # A window without gaps that is wider than either border cannot miss.
        return axis.low == axis.high == 0 or (axis.dilation == 1 and axis.kernel > max(axis.low, axis.high))
    taps = np.arange(axis.steps)[:, None] * axis.stride - axis.low + np.arange(axis.kernel) * axis.dilation
    return bool(((taps >= 0) & (taps < axis.size)).any(axis=1).all())


def _max_pool(value: ir.Value) -> tuple[Pool | Reduce, ir.Value] | None:
    """The op and the operand of a maximum of floats, each of which is an element of that operand."""
    op, operands = made_by(value, Pool, Reduce)
    if op is None or op.function != "maximum":
        return None
    shape: Any = shape_of(operands[0])
    is_filled = (
        all(map(_reaches_input, op.axes(shape))) if isinstance(op, Pool) else all(shape[a] for a in op.axes)
    )
    return (op, operands[0]) if is_filled else None


def _pool_codes(pool: Pool | Reduce, codes: ir.Value, quantized: Quantized, ascending: bool) -> ir.Value:
    function, unsigned = "maximum" if ascending else "minimum", not quantized.scheme.storage.signed
    return build(replace(pool, function=function, unsigned=unsigned), codes)


@replacement("quantir.pool", "quantir.reduce")
def dequantize_after_max_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    if (quantized := Quantized.of(op.input)) is None:
        return _NOT_DEQUANTIZED
    if (pool := _max_pool(op.result)) is None:
        return Declined("this is not a maximum, or a window may hold only padding")
    ascending = _direction(quantized)
    if ascending is None or not quantized.is_per_tensor:
        return Declined("the codes are not known to be in the order of their values")
    return [quantized.per_tensor(_pool_codes(pool[0], quantized.codes, quantized, ascending)).dequantize()]


@replacement("quantir.elementwise")
def dequantize_after_relu(op: ir.OpView) -> list[ir.Value] | Declined:
    if not any(producer(operand, "quantir.dequantize") for operand in op.operands):
        return _NOT_DEQUANTIZED
    clamp = Clamp.of(op.result)
    if clamp is None or (clamp.low, clamp.high) != (0, math.inf):
        return Declined("this is not a ReLU")
    quantized = Quantized.of(clamp.source)
    if quantized is None or not _direction(quantized) or (zero := quantized.zero_code()) is None:
        return Declined("no code divides the negative values from the positive ones")
    maximum = Elementwise("maximum", unsigned=not quantized.scheme.storage.signed)
    codes = build(maximum, quantized.codes, zero)
    return [replace(quantized, codes=codes).dequantize()]


@replacement("quantir.quantize")
def drop_round_trip(op: ir.OpView) -> list[ir.Value] | Declined:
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


def _quantize_like(op: ir.OpView, value: ir.Value) -> ir.Value:
    """The codes of `value` under the per-tensor parameters of a `quantize`."""
    return build(Quantize(op.scheme, (0,) * value.type.rank), value, op.scale, op.zero_point)


@replacement("quantir.quantize")
def quantize_before_max_pool(op: ir.OpView) -> list[ir.Value] | Declined:
    pool, source = _max_pool(op.input) or (None, None)
    if pool is None or len(data_users(op.input)) != 1 or len(data_users(source)) != 1:
        return Declined("the operand is not a max pooling that stands alone")
    quantized = Quantized.under(op, op.output, dtype_of(op.input))
    ascending = _direction(quantized)
    if ascending is None or shape_of(op.scale) or shape_of(op.zero_point):
        return Declined("the codes are not known to be in the order of their values")
    if not is_finite(source):
        return Declined("a NaN would win the maximum, and its code would not")
    codes = _quantize_like(op, source)
    return [_pool_codes(pool, codes, quantized, ascending)]


def _sources(value: ir.Value) -> list[ir.Value]:
    """What a view or concatenation with a single reader is made of. For any other value, nothing."""
    op = producer(value, *REARRANGEMENTS, "tensor.concat")
    if op is None or len(data_users(value)) != 1:
        return []
    return list(op.operands) if name_of(op) == "tensor.concat" else [op.operands[0]]


@replacement("quantir.quantize")
def quantize_before_movement(op: ir.OpView) -> list[ir.Value] | Declined:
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
        codes[value] = applied_to(value.owner, *pieces) if pieces else _quantize_like(op, value)
    return [codes[op.input]]


def move_quantization(module: ir.Module, options: PipelineOptions) -> None:
    patterns = [
        dequantize_after_movement,
        dequantize_after_concat,
        dequantize_into_half,
        dequantize_after_max_pool,
        dequantize_after_relu,
        drop_round_trip,
        quantize_before_movement,
        quantize_before_max_pool,
    ]
    apply_patterns(module, patterns)
    clean_up(module, options)
