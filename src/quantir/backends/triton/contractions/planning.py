"""Choosing the types in which matrix instructions take each contraction's operands.

| Operands                            | Taken as                                          |
| integers that fit a byte if shifted | int8, summed in int32                             |
| 16-bit integers                     | an int8 contraction for each of their bytes       |
| float8 codes with outer scales      | float8, or float16 if the target lacks their type |
| two halves of one type              | that type, summed in float32                      |
| other floats                        | themselves                                        |
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quantir.backends.triton.contractions.dot import Dot
from quantir.backends.triton.contractions.float8 import find_float8
from quantir.backends.triton.contractions.packing import pack_weight
from quantir.loops.contractions import Contraction, shift_into, split_zero_point
from quantir.loops.evaluate import is_evaluable
from quantir.loops.expr import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Const,
    DType,
    Expr,
    Op,
    apply,
    at_least,
    guard,
    is_float,
)
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import ONE, Var, extent, substitute, unflatten
from quantir.loops.ranges import Range
from quantir.loops.reindex import split_loops
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.planning import Planner, Report, plan_each, suits_tiles
from quantir.loops.transforms.staging import join_run
from quantir.runtime.triton.targets import TritonTarget

_VECTOR = 16
"""Bytes are padded along K to a multiple of this, which one instruction copies to shared memory."""

_UNSATURATED_K = 2**17 - 1
"""NVIDIA's integer instructions saturate, which a sum of this many products of bytes cannot reach."""

_SHORTEST_GROUP = 16
"""The least K of a matrix instruction. The scales of shorter groups are loaded for each element."""


def plan_contractions(graph: Graph, target: TritonTarget, report: Report) -> Graph:
    return plan_each(graph, partial(_Planner, target), report)


def _as_byte(stored: Expr) -> Expr:
    """A shift of the codes is made in bytes, where it wraps to the same result."""
    match stored:
        case Op(name="arith.addi", operands=(codes, Const() as shift)):
            return codes.to(I8) + shift.to(I8)
    return stored.to(I8)


def _bytes_of(side: Expr, k: Sequence[Var]) -> list[Expr]:
    """A side of 16-bit codes as `256 * high + low`, or else nothing."""
    codes, zero_point = split_zero_point(side, k)
    match codes:
        case Op(name="arith.extsi" | "arith.extui", operands=(word,)) if word.dtype == I16:
            high = apply(codes.name, (word >> 8).to(I8), dtype=side.dtype)
            return [high, word.to(I8).cast("extui", side.dtype) - zero_point]
    return []


class _Planner(Planner):
    untiled = "loops"

    def __init__(self, target: TritonTarget) -> None:
        super().__init__()
        self._target = target

    def contract(self, contraction: Contraction) -> tuple[Expr, str]:
        dtype, found = contraction.lhs.dtype, None
        if suits_tiles(contraction) and is_float(dtype):
            found = self._of_float8(contraction) or self._of_floats(contraction)
        elif suits_tiles(contraction) and dtype in (I32, I64):
            found = self._of_bytes(contraction) or self._of_words(contraction)
        return found or (self._in_loops(contraction), self.untiled)

    def _of_bytes(self, contraction: Contraction) -> tuple[Expr, str] | None:
        left, right = (shift_into(x, contraction.k, Range.of(I8)) for x in (contraction.lhs, contraction.rhs))
        if not left or not right:
            return None
        (lhs, lhs_offset, _), (rhs, rhs_offset, _) = left, right
        terms, dtype = extent(contraction.k).static, contraction.lhs.dtype
        sums = I32 if terms is not None and terms <= _UNSATURATED_K else I64
        stored = replace(contraction, lhs=_as_byte(lhs), rhs=_as_byte(rhs))
        total, staged, name = self._as_dot(stored, sums, _VECTOR)
        total = total.to(dtype)
        if lhs_offset is not None:
            total -= self._correction(contraction, lhs_offset, contraction.rhs)
        if rhs_offset is not None:
            total -= self._correction(contraction, rhs_offset, staged.to(dtype))
        return total, name

    def _of_words(self, contraction: Contraction) -> tuple[Expr, str] | None:
        parts = [replace(contraction, lhs=byte) for byte in _bytes_of(contraction.lhs, contraction.k)]
        parts = parts or [replace(contraction, rhs=x) for x in _bytes_of(contraction.rhs, contraction.k)]
        if not parts:
            return None
        (high, name), (low, _) = map(self.contract, parts)
        return high * 256 + low, name.removesuffix(", by bytes") + ", by bytes"

    def _of_float8(self, contraction: Contraction) -> tuple[Expr, str] | None:
        rhs = find_float8(contraction.rhs, contraction.k, self.stages)
        if not rhs or not (lhs := find_float8(contraction.lhs, contraction.k, self.stages)):
            return None
        self._add(*lhs.stages, *rhs.stages)
        if (a := lhs.among(self._target.float8)) and (b := rhs.among(self._target.float8)):
            codes = replace(contraction, lhs=a.codes, rhs=b.codes)
            total, _, name = self._as_dot(codes, F32, float8=(a.type, b.type))
            return total * a.scale * b.scale, name
        halves = replace(contraction, lhs=lhs.decoded.to(F16), rhs=rhs.decoded.to(F16))
        total, _, name = self._as_dot(halves, F32)
        return total * lhs.scale * rhs.scale, name

    def _of_floats(self, contraction: Contraction) -> tuple[Expr, str]:
        dtype = contraction.lhs.dtype
        match contraction.lhs, contraction.rhs:
            case Op(name="arith.extf", operands=(a,)), Op(name="arith.extf", operands=(b,)) if (
                a.dtype == b.dtype and dtype == F32
            ):
                contraction = replace(contraction, lhs=a, rhs=b)
        total, _, name = self._as_dot(contraction, dtype)
        return total, name

    def _as_dot(
        self, contraction: Contraction, dtype: DType, group: int = 1, float8: tuple[str, ...] = ()
    ) -> tuple[Expr, Load, str]:
        """The sum in `dtype`, where the left side is staged, and the kernel's name."""
        staged, count = self._stage(contraction.lhs, contraction, group)
        joined, values, lhs = join_run(contraction, staged, count)
        rhs, (*taps, run) = substitute(contraction.rhs, values), joined.k
        padded = Var(run.size.ceil_div(group) * group)
        rhs = guard(at_least(run.size - 1, padded), substitute(rhs, {run: padded}), rhs.like(0))
        inner, values = split_loops([padded], [rhs])  # So that a tile lies within one scale's group.
        if not inner or inner[-1].size.estimate() % _SHORTEST_GROUP:
            inner, values = [padded], {}

        groups = (contraction.batch, contraction.rows, contraction.columns)
        batch, row, column = (Var(extent(each)) for each in groups)
        at = unflatten(batch, groups[0]) | unflatten(row, groups[1]) | unflatten(column, groups[2])
        lhs, rhs = substitute(substitute(lhs, {run: padded}), at | values), substitute(rhs, at | values)
        grid = [batch, column, *taps, *inner]
        if is_evaluable(rhs) and extent(grid).static is not None:
            rhs = contraction.stack.picked(pack_weight(rhs, [*contraction.stack.axes, *grid]))
        else:
            self._add(packed := Stage.of(grid, rhs, contraction.node, stored=True))
            rhs = packed[grid]
        sums = Tensor((batch.size, row.size, column.size), dtype, contraction.node)
        dot = Dot(sums, batch, row, column, (*taps, *inner), lhs, rhs, float8)
        name = f"{lhs.dtype.name} one row" if row.size is ONE and not float8 else dot.explain()
        return self._sums(contraction, dot), staged, name
