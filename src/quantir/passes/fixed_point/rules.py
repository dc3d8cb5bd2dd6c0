"""Each float op as integer arithmetic. A rule takes the op's site, its record, and its operands in IR."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array
from quantir.arithmetic.functions import FUNCTIONS, with_sign
from quantir.dialects import made_by
from quantir.dialects.emitter import IrBuilder
from quantir.graph import Op, Value, views
from quantir.graph.casts import cast
from quantir.graph.composites import LayerNorm, LogSoftmax, Mean, RmsNorm, Softmax
from quantir.graph.contractions import Conv, Matmul, Rescale
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.graph.indexing import Gather
from quantir.graph.op import fold
from quantir.graph.pooling import Pool
from quantir.graph.quantization import Dequantize
from quantir.graph.reductions import Reduce
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis.bounds import Bounds, peak, product
from quantir.passes.analysis.movement import contents, uniform_value
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.fixed_point import nonlinear, reals
from quantir.passes.fixed_point.contractions import contract
from quantir.passes.fixed_point.reals import INT32, LIMIT, NoFixedPoint, Real, Term


@dataclass(frozen=True)
class Site:
    """An op that is being converted. Its result may saturate beyond `limit`.

    It `is_last` if no quantize follows, so that it may as well stay in floats.
    """

    g: IrBuilder
    op: ir.OpView
    real: Callable[[ir.Value | Array], Real]
    bounds: Bounds
    limit: float
    is_last: bool

    def codes(self, value: ir.Value, unsigned: bool = False) -> Real:
        """Unlike a mask or a position, these may fill their 32 bits."""
        if math.isfinite((x := self.integers(value, unsigned)).reach):
            return x
        if unsigned or dtype_of(value) != INT32:
            raise NoFixedPoint("its integers need more than 32 bits")
        return Real.of(x.terms[0].value, 1, (-(2**31), 2**31 - 1))

    def integers(self, value: ir.Value, unsigned: bool = False) -> Real:
        bounds = self.bounds.of(value, unsigned)
        if 2**31 <= peak(bounds) < math.inf and dtype_of(value).itemsize > 4:
            raise NoFixedPoint("its integers need more than 32 bits")
        return Real.of(
            cast(self.g, self.g.wrap(value, with_sign(dtype_of(value), unsigned)), INT32), 1, bounds
        )


Rule: TypeAlias = Callable[..., Real | Value]
"""It gives a `Value` for a result that is not float."""


def _dequantize(s: Site, op: Dequantize, codes: ir.Value, scale: ir.Value, zero_point: ir.Value) -> Real:
    quantized, storage, shape = Quantized.of(s.op.results[0]), op.scheme.storage, codes.type.shape
    if quantized is None or storage.is_float:
        raise NoFixedPoint("its codes are not integers on an even grid")
    x = s.codes(codes, not storage.signed)
    if quantized.known is None and (max(quantized.block, default=0) > 1 or op.scheme.scaling == "multiply"):
        raise NoFixedPoint("its parameters are computed at run time")
    if isinstance(quantized.zero_point, np.ndarray):
        zero = Real.constant(arithmetic.spread(quantized.zero_point, shape, quantized.block))
    elif is_float(zero_point):
        zero = s.real(zero_point)
    else:
        zero = s.integers(zero_point, not storage.signed and dtype_of(zero_point) == dtype_of(codes))
    x = reals.rounded(s.g, reals.add(s.g, x, reals.scale(s.g, zero, -1))) if zero.reach else x
    if isinstance(quantized.scale, np.ndarray):
        step = arithmetic.step_size(quantized.scale, op.scheme)
        return reals.scale(s.g, x, arithmetic.spread(step, shape, quantized.block))
    return reals.scale(s.g, nonlinear.multiply(s.g, x, s.real(scale)), 1 / op.scheme.qmax)


def _rescale(s: Site, op: Rescale, accumulator: ir.Value, *rest: ir.Value) -> Real:
    x = s.codes(accumulator)
    for factor in filter(None, (s.op.scale, s.op.second_scale)):
        x = _multiply(s, x, s.real(factor))
    for addend in filter(None, (s.op.bias, s.op.residual)):
        x = reals.add(s.g, x, s.real(addend))
    return reals.clamp(x, op.low, op.high)


def _cast(s: Site, op: Cast, x: ir.Value) -> Real | Value:
    if not is_float(x):
        return s.integers(x, op.unsigned)
    if is_float(s.op.results[0]):
        return s.real(x)
    if op.dtype.kind == "b":
        return ~reals.settle(s.g, s.real(x)).value.equals(0)
    raise NoFixedPoint("it truncates floats to integers")


def _multiply(s: Site, a: Real, b: Real) -> Real:
    if s.is_last and a.terms and b.terms:
        raise NoFixedPoint("floats multiply more precisely")
    return nonlinear.multiply(s.g, a, b)


def _divide(s: Site, a: Real, b: Real) -> Real:
    if s.is_last and b.terms:
        raise NoFixedPoint("floats divide more precisely")
    return nonlinear.divide(s.g, a, b, s.limit)


def _extreme(function: str, s: Site, a: Real, b: Real) -> Real:
    for x, bound in ((a, b), (b, a)):
        if not bound.terms and not bound.offset.ndim and x.shape == np.broadcast_shapes(a.shape, b.shape):
            end = float(bound.offset)
            return reals.clamp(x, end, math.inf) if function == "maximum" else reals.clamp(x, -math.inf, end)
    values, like = reals.aligned(s.g, [a, b])
    return reals.holding(like, s.g.map(function, *values))


def _abs(s: Site, x: Real) -> Real:
    x = reals.rounded(s.g, x)
    (term,) = x.terms
    return Real.of(abs(term.value), term.scale, (0, peak(term.bounds)), x.resolution)


def _whole(nudge: float, s: Site, x: Real) -> Real:
    """`round(x + nudge)`, with ties up."""
    x = reals.add(s.g, x, Real.constant(np.asarray(nudge)))
    low, high = (round(end) for end in x.bounds) if x.reach < LIMIT else (-LIMIT, LIMIT)
    return Real.of(reals.to_codes(s.g, x, INT32, 0, (low, high)), 1, (low, high))


_ALMOST_HALF = 0.5 - 2**-12

_FUNCTIONS: dict[str, Callable[..., Real]] = {
    "abs": _abs,
    "add": lambda s, a, b: reals.add(s.g, a, b),
    "ceil": partial(_whole, _ALMOST_HALF),
    "divide": _divide,
    "floor": partial(_whole, -_ALMOST_HALF),
    "round": partial(_whole, 0.0),
    "maximum": partial(_extreme, "maximum"),
    "minimum": partial(_extreme, "minimum"),
    "multiply": _multiply,
    "negative": lambda s, x: reals.scale(s.g, x, -1),
    "subtract": lambda s, a, b: reals.add(s.g, a, reals.scale(s.g, b, -1)),
}


def _elementwise(s: Site, op: Elementwise, *operands: ir.Value) -> Real | Value:
    given = {x: s.real(x) for x in operands}
    if op.function in _FUNCTIONS:
        return _FUNCTIONS[op.function](s, *(given[x] for x in operands))
    if not FUNCTIONS[op.function].compares:
        raise NoFixedPoint(f"there is no integer form of {op.function}")
    if len(given) == 1:  # A test for NaN.
        return s.g.broadcast(
            s.g.constant(op.evaluate(np.zeros(()), np.zeros(()))), s.op.results[0].type.shape
        )
    difference = _FUNCTIONS["subtract"](s, *given.values())
    if math.isinf(difference.reach) and len(difference.terms) == 1:
        (term,) = difference.terms  # A mask is compared as the integers that it was.
        if not term.scale.ndim and term.step and not (bound := difference.offset / abs(term.step)).any():
            return s.g.map(op.function, term.value if term.step > 0 else -term.value, int(bound))
    return s.g.map(op.function, reals.settle(s.g, difference).value, 0)


def _select(s: Site, op: Select, condition: ir.Value, *branches: ir.Value) -> Real:
    """Each term of a branch becomes 0 where the other is chosen, so a mask's huge number stays a scale."""
    g, shape = s.g, tuple(s.op.results[0].type.shape)
    if (known := uniform_value(condition)) is not None:
        return replace(s.real(branches[not known]), shape=shape)
    holds, terms, resolution = g.wrap(condition), [], 0.0
    for chosen, x in zip((holds, ~holds), map(s.real, branches), strict=True):
        x = reals.rounded(g, x) if x.is_clamped or x.offset.ndim else x
        terms += [Term(g.where(chosen, t.value, 0), t.scale, product(t.bounds, (0, 1))) for t in x.terms]
        terms += [Term(cast(g, chosen, INT32), x.offset, (0, 1))] if x.offset else []
        resolution = max(resolution, x.resolution)
    return Real(shape, tuple(terms), resolution=resolution)


def _move(s: Site, op: Op, source: ir.Value) -> Real:
    """Terms are moved one by one, since a mask among them must not be rounded with the rest."""
    x, shape = s.real(source), tuple(s.op.results[0].type.shape)
    if x.reach < reals.EXTREME or any(term.scale.ndim for term in x.terms):
        x = reals.rounded(s.g, x)
    terms = tuple(replace(t, value=s.g.apply(op, s.g.broadcast(t.value, x.shape))) for t in x.terms)
    moved = fold(op, [np.broadcast_to(x.offset, x.shape)], x.offset.dtype) if x.offset.ndim else x.offset
    return replace(x, shape=shape, terms=terms, offset=reals.compact(moved))


def _join(s: Site, op: Op, *operands: ir.Value | Array) -> Real:
    values, like = reals.aligned(s.g, list(map(s.real, operands)))
    return reals.holding(like, s.g.apply(op, *values))


def _gather(s: Site, op: Gather, source: ir.Value, *indices: ir.Value) -> Real:
    x = reals.rounded(s.g, s.real(source))
    places = (
        s.g.wrap(each) if (known := contents(each)) is None else s.g.constant(known) for each in indices
    )
    return reals.holding(x, s.g.apply(op, x.terms[0].value, *places))


def _combine(s: Site, op: Reduce | Pool, source: ir.Value) -> Real:
    if op.function == "multiply":
        raise NoFixedPoint("there is no integer form of a product along an axis")
    if op.function != "add":
        x = reals.rounded(s.g, s.real(source))
        return reals.holding(x, s.g.apply(op, x.terms[0].value))
    if isinstance(op, Reduce):
        return nonlinear.total(s.g, s.real(source), op.axes)
    x = reals.rounded(s.g, s.real(source), LIMIT / (taps := math.prod(op.kernel)))
    (term,) = x.terms
    return Real.of(s.g.apply(op, term.value), term.scale, product(term.bounds, (0, taps)), x.resolution)


def _mean(s: Site, op: Mean, source: ir.Value) -> Real:
    count = math.prod(source.type.shape[axis] for axis in op.axes)
    return reals.scale(s.g, nonlinear.total(s.g, s.real(source), op.axes), 1 / count)


def _normalize(s: Site, op: RmsNorm, x: ir.Value) -> Real:
    return nonlinear.normalize(s.g, s.real(x), op.axes, op.epsilon, isinstance(op, LayerNorm))


def _contract(s: Site, op: Any, lhs: ir.Value, rhs: ir.Value) -> Real:
    select, branches = made_by(lhs, Select)  # Attention zeroes the rows that see no key.
    softmax, _ = made_by(branches[2] if select and uniform_value(branches[1]) == 0 else lhs, Softmax)
    averages = isinstance(op, Matmul) and softmax == Softmax((lhs.type.rank - 1,))
    return contract(s.g, op, s.real(lhs), s.real(rhs), s.limit, averages)


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((views.Broadcast, views.Reshape, views.Reverse, views.Slice, views.Transpose), _move),
    **dict.fromkeys((views.Concat, views.Insert, views.Pad), _join),
    **dict.fromkeys((Conv, Matmul), _contract),
    **dict.fromkeys((LayerNorm, RmsNorm), _normalize),
    **dict.fromkeys((Pool, Reduce), _combine),
    Cast: _cast,
    Dequantize: _dequantize,
    Elementwise: _elementwise,
    Gather: _gather,
    LogSoftmax: lambda s, op, x: nonlinear.log_softmax(s.g, s.real(x), op.axes),
    Mean: _mean,
    Rescale: _rescale,
    Select: _select,
    Softmax: lambda s, op, x: nonlinear.softmax(s.g, s.real(x), op.axes),
}
