"""Gather what follows an integer contraction into its `rescale`, and drop clamps that requantization repeats.

    %real   = quantir.rescale %sum, %scale
    %biased = quantir.elementwise "add" %real, %bias          %y = quantir.rescale %sum, %scale, %bias, %skip
    %joined = quantir.elementwise "add" %biased, %skip    =>  %codes = quantir.quantize %y
    %y      = quantir.elementwise "maximum" %joined, 0.0
    %codes  = quantir.quantize %y

The float operations and their order stay the same, so no bit changes. A ReLU or hardtanh becomes the op's
bounds, and a bound is removed where the `quantize` after it gives the same code to everything beyond that
bound.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic, dialects
from quantir.graph.contractions import Rescale
from quantir.graph.elementwise import Cast
from quantir.graph.quantization import Quantize
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import data_users, producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import Clamp
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

_FLOAT32, _UNBOUNDED = np.dtype(np.float32), (-math.inf, math.inf)
_NOT_AN_EPILOGUE = Declined("no operand is a float32 rescale that only this op reads")


def _epilogue(value: ir.Value) -> ir.OpView | None:
    """The `rescale` that produces `value`, if it can be extended without being computed twice."""
    op = producer(value, "quantir.rescale")
    return op if op is not None and dtype_of(value) == np.float32 and len(data_users(value)) == 1 else None


def _changed(op: ir.OpView, **changes: Any) -> ir.Value:
    """A new `rescale`, with other operands or bounds than `op` has."""
    names = ("low", "high", "accumulator", "scale", "second_scale", "bias", "residual")
    low, high, *operands = (changes.get(name, getattr(op, name)) for name in names)
    return dialects.build(Rescale(_FLOAT32, low, high), *operands)


@replacement("quantir.cast")
def start_epilogue(op: ir.OpView) -> list[ir.Value] | Declined:
    is_sum = producer(op.input, "quantir.int_matmul", "quantir.int_conv") is not None
    if not is_sum or dialects.definition_of(op) != Cast(_FLOAT32):
        return Declined("it does not turn an integer sum into float32")
    return [dialects.build(Rescale(_FLOAT32), op.input)]


@replacement("quantir.elementwise")
def fuse_arithmetic(op: ir.OpView) -> list[ir.Value] | Declined:
    if op.function not in ("multiply", "add"):
        return Declined("this is not a multiplication or an addition")
    left, right = op.operands
    choices = [
        (e, other)
        for own, other in ((left, right), (right, left))
        if own.type == op.result.type and (e := _epilogue(own)) is not None
        if (e.low, e.high) == _UNBOUNDED and e.residual is None
    ]
    if not choices:
        return _NOT_AN_EPILOGUE
    if len(choices) == 2 and _runs_before(choices[0][0].accumulator, choices[1][0].accumulator):
        choices.reverse()  # The other sum has to be finished by the time that the kernel adds it.
    epilogue, other = choices[0][0], parameters.parameter(choices[0][1])
    if op.function == "multiply":
        if epilogue.bias is not None or epilogue.second_scale is not None:
            return Declined("the bias is already added, or there are two scales already")
        role = "scale" if epilogue.scale is None else "second_scale"
    elif epilogue.bias is None and (isinstance(other, np.ndarray) or shape_of(other) != shape_of(op.result)):
        role = "bias"
    else:
        role = "residual"
    return [_changed(epilogue, **{role: other})]


def _runs_before(first: ir.Value, second: ir.Value) -> bool:
    ops = [op.operation for value in (first, second) if (op := producer(value)) is not None]
    return len(ops) == 2 and ops[0].block == ops[1].block and bool(ops[0].is_before_in_block(ops[1]))


@replacement("quantir.elementwise")
def fuse_clamp(op: ir.OpView) -> list[ir.Value] | Declined:
    clamp = Clamp.of(op.result) if op.function in ("maximum", "minimum") else None
    epilogue = None if clamp is None else _epilogue(clamp.source)
    if clamp is None or epilogue is None:
        return _NOT_AN_EPILOGUE
    low, high = clamp.limited(epilogue.low, epilogue.high)
    return [_changed(epilogue, low=low, high=high)]


def _bounds_that_matter(op: ir.OpView, low: float, high: float) -> tuple[float, float]:
    """Quantizing is monotonic, so a bound with the same code as the infinity beyond it changes nothing."""
    quantized = Quantized.under(op, op.output, dtype_of(op.input))
    if quantized.known is None or quantized.scheme.storage.is_float:
        return low, high
    scale, zero_point = (array.reshape(-1, 1) for array in np.broadcast_arrays(*quantized.known))
    factor = arithmetic.quantize_factor(scale, quantized.scheme)
    if not np.isfinite(factor).all() or not factor.all():
        return low, high
    points = np.broadcast_to(np.array([low, -math.inf, high, math.inf], quantized.dtype), (len(scale), 4))
    codes = arithmetic.quantize(points, scale, zero_point, quantized.scheme).T
    below, above = (codes[0] == codes[1]).all(), (codes[2] == codes[3]).all()
    return -math.inf if below else low, math.inf if above else high


@replacement("quantir.quantize")
def drop_repeated_clamp(op: ir.OpView) -> list[ir.Value] | Declined:
    source = op.input
    while (clamp := Clamp.of(source)) and _bounds_that_matter(op, clamp.low, clamp.high) == _UNBOUNDED:
        source = clamp.source
    if (epilogue := _epilogue(op.input)) is not None and (epilogue.low, epilogue.high) != _UNBOUNDED:
        low, high = _bounds_that_matter(op, epilogue.low, epilogue.high)
        if (low, high) != (epilogue.low, epilogue.high):
            source = _changed(epilogue, low=low, high=high)
    if source == op.input:
        return Declined("there is no clamp, or it changes some code")
    return [dialects.build(Quantize(op.scheme, op.block), source, op.scale, op.zero_point)]


def fuse_epilogues(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [start_epilogue, fuse_arithmetic, fuse_clamp, drop_repeated_clamp])
    clean_up(module, options)
