"""Turn a quantizer that is spelled in ordinary arithmetic into `quantize` and `dequantize`.

    %scaled  = quantir.elementwise "divide" %x, %scale
    %rounded = quantir.elementwise "round" %scaled                  %codes = quantir.quantize %x, %scale
    %clamped = the maximum and minimum of %rounded, -127, 127  =>   %y = quantir.dequantize %codes, %scale
    %y       = quantir.elementwise "multiply" %clamped, %scale

That is valid when what is scaled is proved to hold whole numbers of at most 16 bits, and those are the codes.
Two things change. A NaN gets the least code, where the arithmetic would pass it on. And a straight-through
estimator, `x + (y - x)`, becomes `y`, which it misses by a rounding error of `x` where `x` was clamped. So
only the quantizers that lead to a contraction are raised, and those of constant tables.

A contraction whose quantizer has no codes gets the reason as its `why`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Scheme, Storage
from quantir.arithmetic.storage import storage_for_range, storage_of
from quantir.dialects import build, made_by
from quantir.graph.elementwise import Elementwise
from quantir.graph.pooling import Pool
from quantir.graph.quantization import Dequantize, Quantize
from quantir.graph.reductions import Reduce
from quantir.ir import builders
from quantir.ir.rewriting import Declined
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import MOVEMENTS, evaluated
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantizers import Blockwise, Decoding, Encoding, applications, common_block
from quantir.passes.analysis.ranges import Clamp
from quantir.passes.analysis.spellings import call_of, estimated, uncast
from quantir.passes.analysis.whole_numbers import interval, is_codes, is_rounded
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions

_DEPTH = 16
"""How many ops may stand between a quantizer and its contraction."""

_FARTHEST_ZERO = 2.0**30
_ONE = np.ones((), np.float32)

_QUANTIZED = ("quantir.dequantize", "quantir.fake_quantize", "quantir.fake_quantize_cachemask")
_ROLES = {
    "quantir.matmul": ("input", "weight"),
    "quantir.conv": ("input", "weight"),
    "quantir.attention": ("query", "key", "value"),
    "quantir.gather": ("table",),
    "quantir.embedding_bag": ("table",),
}


class Source(enum.IntEnum):
    """What a tensor comes from."""

    FLOATS = 0
    CODES = 1
    RAISED_CODES = 2


Outcome = Source | Declined
"""`Declined` is for a tensor that comes from a quantizer, and says why that has no codes."""


def _map(function: str, first: Parameter, *others: Parameter | float) -> Parameter:
    dtype = np.promote_types(parameters.dtype(first), np.float32)
    operands = [np.asarray(x) if isinstance(x, float) else x for x in (first, *others)]
    return parameters.applied(Elementwise(function), *(parameters.converted(x, dtype) for x in operands))


def _as_code(zero_point: Blockwise | None, storage: Storage) -> Parameter | None:
    """A zero point in the type of the codes, if it fits that. Kernels rely on the bound."""
    own, zero = storage_of(storage.container), np.zeros((), storage.container)
    if zero_point is None:
        return zero
    if not (span := interval(zero_point.entries)).is_whole or not span.within(own.min, own.max):
        return None
    numbers = zero_point.parameter()
    return parameters.applied(
        Quantize(Scheme(own), (0,) * len(parameters.shape(numbers))), numbers, _ONE, zero
    )


def _quantize(decoding: Decoding, storage: Storage) -> ir.Value:
    parts, low, high = Encoding.of(decoding.codes), int(decoding.range.low), int(decoding.range.high)
    scheme = Scheme(storage, low, high, parts.scaling, zero_point_first=parts.zero_point_first)
    block: Any = common_block(decoding.codes, parts.scale, parts.zero_point)
    zero_point = _as_code(parts.zero_point, storage)
    if zero_point is None and parts.zero_point is not None:
        zero_point = parts.zero_point.parameter()
    return build(
        Quantize(scheme, block), parts.source, parts.scale.parameter() if parts.scale else _ONE, zero_point
    )


def _dequantize(parts: Decoding, dtype: np.dtype[Any]) -> ir.Value:
    storage = storage_for_range(int(parts.range.low), int(parts.range.high))
    scale, zero_point = parts.scale.parameter() if parts.scale else _ONE, _as_code(parts.zero_point, storage)
    if zero_point is None and parts.zero_point is not None:
        span, numbers = interval(parts.zero_point.entries), parts.zero_point.parameter()
        if not span.within(-_FARTHEST_ZERO, _FARTHEST_ZERO):
            # Beside such a zero point float32 loses the codes, so the scale can take what int32 cannot.
            excess = _map("maximum", _map("divide", _map("abs", numbers), _FARTHEST_ZERO), 1.0)
            scale = _map("divide" if parts.scaling == "multiply" else "multiply", scale, excess)
        low, high = max(span.low, -_FARTHEST_ZERO), min(span.high, _FARTHEST_ZERO)
        zero_point = parameters.converted(_map("minimum", _map("maximum", numbers, low), high), np.int32)
    block: Any = common_block(parts.codes, parts.scale, parts.zero_point)
    op = Dequantize(Scheme(storage, scaling=parts.scaling, precision=parts.precision), block, dtype)
    return build(op, _quantize(parts, storage), scale, zero_point)


def _carried(value: ir.Value) -> list[ir.Value]:
    """The operands whose codes later passes can carry past the op that makes `value`."""
    if (op := producer(value, *MOVEMENTS, "tensor.concat")) is not None:
        return list(op.operands) if name_of(op) == "tensor.concat" else [op.operands[0]]
    if (clamp := Clamp.of(value)) is not None:
        return [clamp.source]
    pool, operands = made_by(value, Pool, Reduce)
    if pool is not None:
        return operands if pool.function == "maximum" else []
    function, operands = call_of(value)
    return operands if function == "cast" else [x for _, x, _ in applications(value, "multiply", "divide")]


class _Raiser:
    """Walks back from the operands of contractions, and visits each value once."""

    def __init__(self) -> None:
        self.outcomes: dict[ir.Value, Outcome] = {}
        self.replacements: dict[ir.Value, ir.Value] = {}

    def visit(self, value: ir.Value, depth: int = _DEPTH) -> Outcome:
        if value not in self.outcomes:
            self.outcomes[value] = self._raise(uncast(value), depth - 1) if depth else Source.FLOATS
        return self.outcomes[value]

    def _raise(self, value: ir.Value, depth: int) -> Outcome:
        if is_codes(value) or producer(value, *_QUANTIZED) is not None:
            return Source.CODES
        if isinstance(decoding := Decoding.of(value), Decoding):
            return self._replace(value, lambda: _dequantize(decoding, dtype_of(value)))
        if (inner := estimated(value)) is not None:
            return decoding or self._drop_estimator(value, inner, depth)
        outcomes = [self.visit(operand, depth) for operand in _carried(value)]
        if sources := [outcome for outcome in outcomes if outcome and isinstance(outcome, Source)]:
            return max(sources)
        return decoding or next(filter(None, outcomes), None) or self._explain(value, depth)

    def _drop_estimator(self, value: ir.Value, inner: ir.Value, depth: int) -> Outcome:
        if not (outcome := self.visit(inner, depth)) or isinstance(outcome, Declined):
            return outcome
        inner = self.replacements.get(inner, inner)
        if dtype_of(value).itemsize < 4:
            actual, meant = evaluated(value), evaluated(inner)
            if actual is None or meant is None or not np.array_equal(actual, meant):
                return Declined(f"its straight-through estimator rounds to {dtype_of(value).name}")
        return self._replace(value, lambda: inner)

    def _explain(self, value: ir.Value, depth: int) -> Outcome:
        """What lies before an offset is still raised, so that a weight is kept as codes."""
        for _, x, _ in applications(value, "add", "subtract"):
            if (outcome := self.visit(x, depth)) is Source.RAISED_CODES:
                return Declined("an offset is added after scaling")
            if isinstance(outcome, Declined):
                return outcome
        function, operands = call_of(value)
        if function in ("multiply", "divide") and any(map(is_rounded, operands)):
            return Declined("it has a scale for each element")
        return Source.FLOATS

    def _replace(self, value: ir.Value, make: Callable[[], ir.Value]) -> Source:
        with ir.InsertionPoint(value.owner), value.owner.location:
            self.replacements[value] = builders.cast(make(), value.type)
        value.replace_all_uses_with(self.replacements[value])
        self.outcomes[self.replacements[value]] = Source.RAISED_CODES
        return Source.RAISED_CODES


def raise_quantizers(module: ir.Module, options: PipelineOptions) -> None:
    raiser = _Raiser()
    for op in walk(module, *_ROLES):
        roles = _ROLES[name_of(op)]
        if not is_float(op.operands[0]) or (len(roles) == 1 and evaluated(op.operands[0]) is None):
            continue
        for position, role in enumerate(roles):
            outcome = raiser.visit(op.operands[position])
            if isinstance(outcome, Declined) and "why" in op.attributes:
                op.attributes["why"] = ir.StringAttr.get(
                    f"the {role} is quantized by hand, but {outcome.reason}"
                )
    if raiser.replacements:
        clean_up(module, options)
