"""The cost model that picks the loop to vectorize, and how wide. It counts vector instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from quantir.loops.expr import F32, F64, Expr, Fold, Op, Reduce
from quantir.loops.index import ONE, Var, extent
from quantir.loops.nests import Nest, VectorNest
from quantir.loops.node import Node, find, walk
from quantir.loops.tensors import Load
from quantir.runtime.targets import Target

_MOST_OPS, _LARGEST_UNROLLED = 200, 600
"""Limits on code: a wide loop's ops times its vectors, and an unrolled reduction's nodes times its length."""

_SQUARE = 8

_HORIZONTAL_COST = 12
"""Combining the lanes of a vector into one number."""


def loop_lanes(target: Target) -> int:
    """The floats in one vector of a loop.

    The width decides the order of a float sum. So NEON's 32 registers serve in pairs, as AVX2's 16 do alone,
    and a norm or a softmax has the same bits on both.
    """
    return target.vector_bytes // 4 * (2 if target.has("neon") else 1)


def choose_axis(
    loops: Sequence[Var], roots: Sequence[Expr], lanes: int, place: Load | None = None
) -> tuple[Var | None, float]:
    """The best of `loops` to vectorize `roots` along, if any is, and the cost of one iteration then.

    A strided store to `place` costs more than a strided load.
    """
    roots = [place, *roots] if place else roots
    costs: dict[Var | None, float] = {None: _cost(roots, None, lanes)}
    for var in reversed(loops):
        size = max(var.size.estimate(), 1)
        scatters = place is not None and place.indices[0].stride(var) is not ONE
        costs[var] = (_cost(roots, var, lanes) + scatters * lanes / 2) * math.ceil(size / lanes) / size
    best = min(costs, key=costs.__getitem__)
    return best, costs[best]


def _cost(roots: Sequence[Expr], axis: Var | None, lanes: int) -> float:
    total = 0.0
    seen: set[Node] = set()
    pending: list[Node] = list(roots)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        varies = axis in node.vars
        if isinstance(node, Reduce) and not varies:
            inner, each = choose_axis(node.over, [node.body], lanes)
            total += extent(node.over).estimate() * (each + 1 / lanes) + (_HORIZONTAL_COST if inner else 0)
        elif isinstance(node, Reduce | Fold):
            parts = [part for part in node.parts if isinstance(part, Expr)]
            total += extent(node.over).estimate() * (_cost(parts, axis, lanes) + 1)
        else:
            pending.extend(node.parts)
            if isinstance(node, Load) and axis is not None and varies:
                stride = node.indices[0].stride(axis)
                total += 1 if stride is ONE else 4 if stride and abs(stride.estimate()) <= 4 else 1.5 * lanes
            else:
                total += isinstance(node, Load | Op)
    return total


def _gathers(expr: Expr, axis: Var) -> int:
    """How many loads of `expr` are not contiguous along `axis`. Each can take code for every lane."""
    return sum(axis in load.vars and load.indices[0].stride(axis) is not ONE for load in find(Load, expr))


def kept_as_loops(reduce: Reduce, axis: Var | None, width: int) -> tuple[Var, ...]:
    """The outer loops of `reduce`. The rest, such as a 3x3 window's, are short enough to unroll."""
    if any(isinstance(node, Reduce | Fold) for node in walk(reduce.body)):
        return reduce.over
    size = sum(1 for _ in walk(reduce.body)) + (4 * width * _gathers(reduce.body, axis) if axis else 0)
    for kept in range(len(reduce.over)):
        if 0 < (extent(reduce.over[kept:]).static or 0) * size <= _LARGEST_UNROLLED:
            return reduce.over[:kept]
    return reduce.over


def transposed_width(nest: Nest, target: Target) -> int | None:
    """If the unrolled stores of `nest` make runs, the side of the squares of lanes to transpose for them."""
    run = nest.unrolled[0].size.estimate() if nest.stores_runs else 1
    return min(_SQUARE, target.vector_bytes // 4) if run % _SQUARE == 0 else None


def nest_width(nest: VectorNest, target: Target) -> int:
    """Folds that run side by side get as many vectors each as the registers can hold."""
    if (side := transposed_width(nest, target)) and nest.axis.size.estimate() >= side:
        return side
    if find(Fold, nest.expr) and nest.axis.size.static and nest.expr.dtype == F32:
        lanes, sums = target.vector_bytes // 4, extent(nest.unrolled).estimate()
        most = min((target.vector_registers - 2) // (sums + 1), 4)
        if nest.axis.size.static % lanes == 0 and most > 1:
            return math.gcd(nest.axis.size.static, lanes << most.bit_length() - 1)
    return choose_width(nest.axis, nest.expr, loop_lanes(target), narrow_tail=True)


def choose_width(axis: Var, expr: Expr, floats: int, *, narrow_tail: bool) -> int:
    """The lanes of one, two or four vectors of `floats`, as far as the registers and the loop's size allow.

    Several vectors at once fill a register with bytes, and give a long formula or a reduction independent
    chains. A loop with a `narrow_tail` can end on a shorter vector, where a reduction would need a mask.
    """
    ops = [op for op in find(Op, expr) if axis in op.vars]
    size, lanes = axis.size.static, floats * (2 if all(op.dtype.itemsize <= 2 for op in ops) else 1)
    if size is None or find(Fold, expr):
        return lanes
    if size < lanes:
        return 1 << max(size - 1, 1).bit_length()
    if _gathers(expr, axis):
        return floats
    for count in (2,) if any(op.dtype == F64 for op in ops) else (4, 2):
        whole, rest = divmod(size, count * lanes)
        fits = rest == 0 or whole > 16 or (narrow_tail and whole and rest.bit_count() == 1)
        if fits and count * len(ops) <= _MOST_OPS:
            return count * lanes
    return lanes
