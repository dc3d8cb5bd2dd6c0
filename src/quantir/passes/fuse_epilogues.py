"""Gather what follows an integer contraction into its `rescale`, and drop clamps that requantization repeats.

    %real   = quantir.rescale %sum, %scale
    %biased = linalg.generic ins(%real, %bias)              %y = quantir.rescale %sum, %scale, %bias, %skip
    %joined = linalg.generic ins(%biased, %skip)      =>    %codes = quantir.quantize %y
    %y      = linalg.generic ins(%joined)    // ReLU
    %codes  = quantir.quantize %y

The float operations and their order stay the same, so no bit changes. A ReLU or hardtanh becomes the op's
bounds, and a bound is removed where the `quantize` after it gives the same code to everything beyond that
bound.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from quantir import arithmetic, dialects
from quantir.arithmetic import Array
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.clamps import Clamp, as_clamp
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import is_finite
from quantir.passes.analysis.structured import Structured, Term, data_users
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
        op = producer(value, dialects.RescaleOp)
        if op is None or dtype_of(value) != np.float32 or len(data_users(value)) != 1:
            return None
        return _Epilogue(op.accumulator, tuple(op.scales), op.bias, op.residual, op.low, op.high)

    @staticmethod
    def behind(term: Term | Array | None, result: ir.Value) -> _Epilogue | None:
        """As `of`, for an operand of an elementwise op. A cast of an integer sum is an empty epilogue."""
        if not isinstance(term, Term) or not term.spans(shape_of(result)) or dtype_of(result) != np.float32:
            return None
        if term.cast == "arith.sitofp" and producer(term.value, dialects.IntMatmulOp, dialects.IntConvOp):
            return _Epilogue(term.value)
        return None if term.cast else _Epilogue.of(term.value)

    @property
    def clamps(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def build(self) -> ir.Value:
        addends = {"bias": self.bias, "residual": self.residual}
        return dialects.rescale(self.accumulator, *self.scales, **addends, low=self.low, high=self.high)


def _may_follow_epilogue(op: ir.OpView) -> bool:
    kinds = dialects.RescaleOp, dialects.IntMatmulOp, dialects.IntConvOp
    return len(op.results) == 1 and any(producer(operand, *kinds) for operand in op.operands)


@replacement("linalg.generic")
def fuse_arithmetic(op: ir.OpView) -> list[ir.Value] | Declined:
    structured = Structured.of(op) if _may_follow_epilogue(op) else None
    if structured is None or not structured.is_elementwise or structured.has_checks:
        return _NOT_AN_EPILOGUE
    if (cast := _Epilogue.behind(structured.element(structured.yielded[0]), op.result)) is not None:
        return [cast.build()]
    if (binary := structured.binary()) is None or binary[0] not in ("arith.mulf", "arith.addf"):
        return Declined("this is not a multiplication or an addition")
    name, left, right = binary
    choices = [
        (e, other)
        for term, other in ((left, right), (right, left))
        if (e := _Epilogue.behind(term, op.result))
    ]
    choices = [(e, other) for e, other in choices if not e.clamps and e.residual is None]
    if not choices:
        return _NOT_AN_EPILOGUE
    if len(choices) == 2 and _runs_before(choices[0][0].accumulator, choices[1][0].accumulator):
        choices.reverse()  # The other sum has to be finished by the time that the kernel adds it.
    epilogue, term = choices[0]
    if isinstance(term, Term) and (term.cast or not _is_in_order(term)):
        return Declined("the other operand is cast or transposed")
    if name == "arith.mulf" and (epilogue.bias is not None or len(epilogue.scales) == 2):
        return Declined("the bias is already added, or there are two scales already")
    other = parameters.from_term(term, op.result.type.rank)
    if name == "arith.mulf":
        epilogue = replace(epilogue, scales=(*epilogue.scales, other))
    elif epilogue.bias is None and (isinstance(other, np.ndarray) or shape_of(other) != shape_of(op.result)):
        epilogue = replace(epilogue, bias=other)
    else:
        epilogue = replace(epilogue, residual=other)
    return [epilogue.build()]


def _runs_before(first: ir.Value, second: ir.Value) -> bool:
    ops = [op.operation for value in (first, second) if (op := producer(value)) is not None]
    return len(ops) == 2 and ops[0].block == ops[1].block and bool(ops[0].is_before_in_block(ops[1]))


def _is_in_order(term: Term) -> bool:
    loops = [loop for loop, size in zip(term.axes, shape_of(term.value), strict=True) if size != 1]
    return loops == sorted(loop or 0 for loop in loops)


@replacement("linalg.generic")
def fuse_clamp(op: ir.OpView) -> list[ir.Value] | Declined:
    clamp = as_clamp(op) if _may_follow_epilogue(op) else None
    epilogue = None if clamp is None else _Epilogue.of(clamp.source)
    if clamp is None or epilogue is None:
        return _NOT_AN_EPILOGUE
    if not clamp.keeps_nan and not is_finite(clamp.source):
        return Declined("the clamp turns NaN into a bound, and the sum may be NaN")
    low, high = (min(max(end, clamp.low), clamp.high) for end in (epilogue.low, epilogue.high))
    return [replace(epilogue, low=low, high=high).build()]


def _bounds_that_matter(op: dialects.QuantizeOp, low: float, high: float) -> tuple[float, float]:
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
    return -math.inf if (codes[0] == codes[1]).all() else low, math.inf if (
        codes[2] == codes[3]
    ).all() else high


@replacement(dialects.QuantizeOp)
def drop_repeated_clamp(op: dialects.QuantizeOp) -> list[ir.Value] | Declined:
    source = op.input
    while (clamp := as_clamp(producer(source))) is not None and _is_repeated(clamp, op):
        source = clamp.source
    if (epilogue := _Epilogue.of(op.input)) is not None and epilogue.clamps:
        low, high = _bounds_that_matter(op, epilogue.low, epilogue.high)
        if (low, high) != (epilogue.low, epilogue.high):
            source = replace(epilogue, low=low, high=high).build()
    if source == op.input:
        return Declined("there is no clamp, or it changes some code")
    return [dialects.quantize(source, op.scale, op.zero_point, op.scheme, block=op.block)]


def _is_repeated(clamp: Clamp, op: dialects.QuantizeOp) -> bool:
    harmless = _bounds_that_matter(op, clamp.low, clamp.high) == (-math.inf, math.inf)
    return harmless and (clamp.keeps_nan or is_finite(clamp.source))


def fuse_epilogues(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [fuse_arithmetic, fuse_clamp, drop_repeated_clamp])
    clean_up(module, options)
