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
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic, dialects
from quantir.graph.elementwise import Cast
from quantir.graph.quantization import Quantize
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import data_users, producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import Clamp
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

_NOT_AN_EPILOGUE = Declined("no operand is a float32 rescale that only this op reads")


@dataclass(frozen=True, eq=False)
class _Epilogue:
    """The operands of a `rescale`."""

    accumulator: ir.Value
    scales: tuple[Parameter, ...] = ()
    bias: Parameter | None = None
    residual: Parameter | None = None
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(value: ir.Value) -> _Epilogue | None:
        """The epilogue that produces `value`, if it can be extended without being computed twice."""
        op = producer(value, "quantir.rescale")
        if op is None or dtype_of(value) != np.float32 or len(data_users(value)) != 1:
            return None
        return _Epilogue(op.accumulator, tuple(op.scales), op.bias, op.residual, op.low, op.high)

    @property
    def clamps(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def build(self) -> ir.Value:
        addends: dict[str, Any] = {"bias": self.bias, "residual": self.residual}
        return dialects.rescale(self.accumulator, *self.scales, **addends, low=self.low, high=self.high)


@replacement("quantir.cast")
def start_epilogue(op: ir.OpView) -> list[ir.Value] | Declined:
    is_sum = producer(op.input, "quantir.int_matmul", "quantir.int_conv") is not None
    if not is_sum or dialects.definition_of(op) != Cast(np.dtype(np.float32)):
        return Declined("it does not turn an integer sum into float32")
    return [_Epilogue(op.input).build()]


@replacement("quantir.elementwise")
def fuse_arithmetic(op: ir.OpView) -> list[ir.Value] | Declined:
    if op.function not in ("multiply", "add"):
        return Declined("this is not a multiplication or an addition")
    left, right = op.operands
    choices = [
        (e, other)
        for own, other in ((left, right), (right, left))
        if own.type == op.result.type and (e := _Epilogue.of(own)) and not e.clamps and e.residual is None
    ]
    if not choices:
        return _NOT_AN_EPILOGUE
    if len(choices) == 2 and _runs_before(choices[0][0].accumulator, choices[1][0].accumulator):
        choices.reverse()  # The other sum has to be finished by the time that the kernel adds it.
    epilogue, other = choices[0][0], parameters.parameter(choices[0][1])
    if op.function == "multiply":
        if epilogue.bias is not None or len(epilogue.scales) == 2:
            return Declined("the bias is already added, or there are two scales already")
        epilogue = replace(epilogue, scales=(*epilogue.scales, other))
    elif epilogue.bias is None and (isinstance(other, np.ndarray) or shape_of(other) != shape_of(op.result)):
        epilogue = replace(epilogue, bias=other)
    else:
        epilogue = replace(epilogue, residual=other)
    return [epilogue.build()]


def _runs_before(first: ir.Value, second: ir.Value) -> bool:
    ops = [op.operation for value in (first, second) if (op := producer(value)) is not None]
    return len(ops) == 2 and ops[0].block == ops[1].block and bool(ops[0].is_before_in_block(ops[1]))


@replacement("quantir.elementwise")
def fuse_clamp(op: ir.OpView) -> list[ir.Value] | Declined:
    clamp = Clamp.of(op.result) if op.function in ("maximum", "minimum") else None
    epilogue = None if clamp is None else _Epilogue.of(clamp.source)
    if clamp is None or epilogue is None:
        return _NOT_AN_EPILOGUE
    low, high = clamp.limited(epilogue.low, epilogue.high)
    return [replace(epilogue, low=low, high=high).build()]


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
    while (clamp := Clamp.of(source)) is not None and _is_repeated(clamp, op):
        source = clamp.source
    if (epilogue := _Epilogue.of(op.input)) is not None and epilogue.clamps:
        low, high = _bounds_that_matter(op, epilogue.low, epilogue.high)
        if (low, high) != (epilogue.low, epilogue.high):
            source = replace(epilogue, low=low, high=high).build()
    if source == op.input:
        return Declined("there is no clamp, or it changes some code")
    return [dialects.build(Quantize(op.scheme, op.block), source, op.scale, op.zero_point)]


def _is_repeated(clamp: Clamp, op: ir.OpView) -> bool:
    return _bounds_that_matter(op, clamp.low, clamp.high) == (-math.inf, math.inf)


def fuse_epilogues(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [start_epilogue, fuse_arithmetic, fuse_clamp, drop_repeated_clamp])
    clean_up(module, options)
