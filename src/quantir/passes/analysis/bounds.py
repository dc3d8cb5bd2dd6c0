"""The least and greatest element of each integer tensor of a function, by interval arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch_mlir import ir

from quantir.arithmetic.functions import with_sign
from quantir.dialects import definition_of
from quantir.graph.contractions import IntConv, IntMatmul
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.graph.fixed_point import Requantize, Table, TopBit
from quantir.graph.indexing import Iota
from quantir.graph.pooling import Pool
from quantir.graph.quantization import Quantize
from quantir.graph.reductions import Reduce, Scan
from quantir.ir.constants import value_of
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis.movement import SELECTIONS, contents, filler_of

Interval: TypeAlias = tuple[float, float]

UNKNOWN = -math.inf, math.inf
"""Of an input of 32 bits or more, such as a token, and of what is computed from one."""


def peak(interval: Interval) -> float:
    return max(-interval[0], interval[1])


def hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _powers(counts: Interval, sign: int) -> Interval:
    low, high = (2.0 ** (sign * min(max(count, 0), 64)) for count in counts)
    return hull((low, low), (high, high))


def _whole(interval: Interval) -> Interval:
    return float(np.floor(interval[0])), float(np.ceil(interval[1]))


_FUNCTIONS: dict[str, Callable[..., Interval]] = {
    "abs": lambda a: (0, peak(a)),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "and": lambda a, b: (0, min(x[1] for x in (a, b) if x[0] >= 0)) if max(a[0], b[0]) >= 0 else UNKNOWN,
    "divide": lambda a, b: hull(a, (0, 0)) if b[0] >= 0 else (-peak(a), peak(a)),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "modulo": lambda a, b: hull(b, (0, 0)),
    "multiply": product,
    "negative": lambda a: (-a[1], -a[0]),
    "remainder": lambda a, b: (-peak(b), peak(b)),
    "shift_left": lambda a, b: hull(product(a, _powers(b, 1)), (0, 0)),
    "shift_right": lambda a, b: _whole(hull(product(a, _powers(b, -1)), (0, 0))),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
}


class Bounds:
    """Each tensor is looked at once, so no op may be erased while this is in use."""

    def __init__(self) -> None:
        self._found: dict[ir.Value, Interval] = {}

    def of(self, value: ir.Value, unsigned: bool = False) -> Interval:
        """IR's integers have no sign, so the caller says how it reads them."""
        waiting = [value]
        while waiting:
            if (x := waiting[-1]) in self._found:
                waiting.pop()
            elif needed := [each for each in _sources(x) if each not in self._found]:
                waiting += needed
            else:
                self._found[x] = self._derive(x)
        (low, high), dtype = self._found[value], with_sign(dtype_of(value), unsigned)
        if dtype.kind == "b":
            return 0, 1
        limits = np.iinfo(dtype)
        if limits.min <= low and high <= limits.max:
            return low, high
        return UNKNOWN if dtype.itemsize >= 4 and math.isinf(high - low) else (limits.min, limits.max)

    def _derive(self, value: ir.Value) -> Interval:
        if (array := value_of(value)) is not None:
            return (int(array.min()), int(array.max())) if array.size else (0, 0)
        if (op := producer(value)) is None:
            return UNKNOWN
        name, operands = name_of(op), list(op.operands)
        if name in SELECTIONS:
            return self._found[operands[0]]
        if name in ("tensor.concat", "tensor.insert_slice"):
            return hull(*(self._found[x] for x in _sources(value)))
        if name == "tensor.pad" and (filler := filler_of(op)) is not None:
            return hull(self._found[operands[0]], (int(filler), int(filler)))
        return self._of_record(definition_of(op), operands, value)

    def _of_record(self, op: Any, operands: Sequence[ir.Value], result: ir.Value) -> Interval:
        match op:
            case Elementwise(function, unsigned) if function in _FUNCTIONS:
                return _FUNCTIONS[function](*(self.of(x, unsigned) for x in operands))
            case Select():
                return hull(*(self._found[x] for x in operands[1:]))
            case Cast(unsigned=unsigned) if not is_float(operands[0]):
                return self.of(operands[0], unsigned)
            case Reduce() | Pool() | Scan() if op.function != "multiply":
                each = self.of(operands[0], getattr(op, "unsigned", False))
                return product(each, (0, _terms(op, operands[0]))) if op.function == "add" else each
            case IntMatmul() | IntConv():
                return self._of_sum(op, *operands)
            case Requantize():
                return self._of_requantize(op, *operands)
            case Quantize(scheme):
                return scheme.quant_min, scheme.quant_max
            case Table():
                return product(self.of(operands[1]), (1, 1) if dtype_of(result).itemsize == 1 else (128, 128))
            case TopBit():
                return 0, 8 * dtype_of(result).itemsize - 2
            case Iota():
                return 0, result.type.shape[0]
        return UNKNOWN

    def _of_sum(self, op: IntMatmul | IntConv, *operands: ir.Value) -> Interval:
        is_matmul, rank = isinstance(op, IntMatmul), operands[1].type.rank
        signs = (
            (op.lhs_signed, op.rhs_signed)
            if isinstance(op, IntMatmul)
            else (op.input_signed, op.weight_signed)
        )
        peaks = [
            peak(_FUNCTIONS["subtract"](self.of(x, not signed), self.of(zero, _is_unsigned(zero, x, signed))))
            for x, zero, signed in zip(operands[:2], operands[2:], signs, strict=True)
        ]
        last = getattr(op, "transpose_rhs", False) or rank == 1
        axes = (rank - (1 if last else 2),) if is_matmul else tuple(range(1, rank))
        weight, zero = contents(operands[1]), contents(operands[3])
        if weight is None or zero is None or weight.itemsize > 2:
            most = peaks[0] * peaks[1] * math.prod(operands[1].type.shape[axis] for axis in axes)
        else:
            codes = weight.view(with_sign(weight.dtype, not signs[1])).astype(np.int32)
            codes = codes - zero.view(with_sign(zero.dtype, _is_unsigned(operands[3], operands[1], signs[1])))
            most = peaks[0] * int(np.abs(codes).sum(axes, np.int64).max(initial=0))
        return -most, most

    def _of_requantize(self, op: Requantize, x: ir.Value, *factors: ir.Value) -> Interval:
        if op.dtype.itemsize < 4 or len(factors) == 1:
            return op.low, op.high
        ratios = product(self.of(factors[0]), (0, 2.0 ** (min(self.of(factors[1])[1], 31) - 31)))
        low, high = _whole(product(self.of(x), ratios))
        return max(low + op.zero_point, op.low), min(high + op.zero_point, op.high)


def _is_unsigned(zero_point: ir.Value, codes: ir.Value, signed: bool) -> bool:
    return not signed and dtype_of(zero_point) == dtype_of(codes)


def _terms(op: Reduce | Pool | Scan, x: ir.Value) -> int:
    if isinstance(op, Pool):
        return math.prod(op.kernel)
    return math.prod(x.type.shape[axis] for axis in (op.axes if isinstance(op, Reduce) else [op.axis]))


def _sources(value: ir.Value) -> list[ir.Value]:
    """The search ends at each layer's codes, whose op states their bounds."""
    op = producer(value)
    is_stated = op is not None and name_of(op) == "quantir.requantize" and dtype_of(value).itemsize < 4
    operands = [] if op is None or is_stated else op.operands
    return [x for x in operands if isinstance(x.type, ir.RankedTensorType) and not is_float(x)]
