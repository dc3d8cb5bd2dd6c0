"""Sorting, searching and suppression, in forms that need no branch and so suit any target.

A sort counts how many elements precede each one, in parallel, and scatters its position to that rank. That is
stable, and takes time quadratic in the length of the sorted axis. The CPU back end has routines of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from torch_mlir import ir
from torch_mlir.dialects import arith, math, scf

from quantir.graph.detection import NonMaxSuppression
from quantir.graph.ordering import SearchSorted
from quantir.graph.reductions import Argsort
from quantir.ir import builders
from quantir.ir.builders import extract, index, scalar
from quantir.ir.scalars import add, compare, convert, is_nan, like, multiply, select, shift_right, subtract
from quantir.ir.serial_loops import MOST_TRIPS, update_in_order
from quantir.ir.types import element_of, is_float, shape_of
from quantir.passes.lowering.elementwise import scalar_function


def _integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _as_index(value: ir.Value) -> ir.Value:
    return convert(value, ir.IndexType.get())


def _repeat(
    count: builders.Size, initial: list[ir.Value], step: Callable[..., Sequence[ir.Value]]
) -> ir.OpView:
    """A loop over scalars. `step` takes the counter and the carried values."""
    loop = scf.ForOp(index(0), index(count), index(1), initial)
    with ir.InsertionPoint(loop.body):
        scf.YieldOp(list(step(loop.induction_variable, *loop.inner_iter_args)))
    return loop


def _argsort(op: Argsort, keys: ir.Value) -> ir.Value:
    sizes, i32, i64 = builders.sizes(keys), _integer(32), _integer(64)
    *outer, other = builders.loops(len(sizes) + 1)
    less = scalar_function("less", op.unsigned, keys)

    def precedes(a: ir.Value, b: ir.Value) -> ir.Value:
        a, b = (b, a) if op.descending else (a, b)
        if not is_float(a):
            return less(a, b)
        return select(is_nan(b), compare("ord", a, a), less(a, b))

    def count(key: ir.Value, other_key: ir.Value, total: ir.Value) -> ir.Value:
        earlier = compare("slt", builders.loop_index(len(sizes)), builders.loop_index(op.axis))
        ahead, behind = precedes(other_key, key), precedes(key, other_key)
        return add(total, convert(select(compare("eq", ahead, behind), earlier, ahead), i32))

    pairs = [(keys, outer), (keys, [*outer[: op.axis], other, *outer[op.axis + 1 :]])]
    ranks = builders.reduced(pairs, sizes, scalar(0, i32), count, 1)

    def update(_: ir.Value, at: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        return convert(at[op.axis], i64), [*at[: op.axis], _as_index(extract(ranks, at)), *at[op.axis + 1 :]]

    return update_in_order(builders.filled(sizes, scalar(0, i64)), sizes, update)


def _bit_length(size: builders.Size) -> builders.Size:
    if isinstance(size, int):
        return size.bit_length()
    zeros = math.ctlz(convert(size, _integer(64)))
    return _as_index(subtract(like(64, zeros), zeros))


def lower_search_sorted(op: SearchSorted, result: ir.Value, sequence: ir.Value, values: ir.Value) -> ir.Value:
    """Each search takes as many steps as the longest can, and stands still once it has ended."""
    last_axis = sequence.type.rank - 1
    size = builders.size(sequence, last_axis)
    steps, last = _bit_length(size), index(builders.affine_size(size, offset=-1))
    is_later = scalar_function("greater" if op.right else "greater_equal", op.unsigned, values)

    def search(value: ir.Value) -> ir.Value:
        row = [builders.loop_index(axis) for axis in range(last_axis)]

        def bisect(_: ir.Value, low: ir.Value, high: ir.Value) -> list[ir.Value]:
            middle = shift_right(add(low, high), 1)
            found = extract(sequence, [*row, arith.minsi(middle, last)])
            goes_left = arith.ori(is_later(found, value), compare("eq", low, high))
            return [select(goes_left, low, add(middle, 1)), select(goes_left, middle, high)]

        loop = _repeat(steps, [index(0), index(size)], bisect)
        if not isinstance(steps, int):
            loop.attributes[MOST_TRIPS] = ir.IntegerAttr.get(_integer(64), 64)
        return convert(loop.results[0], element_of(result))

    return builders.elementwise([values], element_of(result), search)


def _overlaps(a: Sequence[ir.Value], b: Sequence[ir.Value], threshold: ir.Value) -> ir.Value:
    sides = [subtract(arith.minimumf(a[i + 2], b[i + 2]), arith.maximumf(a[i], b[i])) for i in (0, 1)]
    areas = [multiply(subtract(box[2], box[0]), subtract(box[3], box[1])) for box in (a, b)]
    shared = multiply(*sides)
    is_above = compare("ogt", arith.divf(shared, subtract(add(*areas), shared)), threshold)
    return reduce(arith.andi, [compare("ogt", side, 0) for side in sides], is_above)


def lower_non_max_suppression(
    op: NonMaxSuppression,
    result: ir.Value,
    boxes: ir.Value,
    scores: ir.Value,
    count: ir.Value,
    overlap: ir.Value,
    floor: ir.Value | None = None,
) -> ir.Value:
    """Number the chosen boxes from 1 in the order of their scores, and then find the box of each number."""
    sizes, i32 = builders.sizes(scores), element_of(result)
    order = _argsort(Argsort(2, descending=True), scores)

    def update(numbers: ir.Value, at: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        image, kind, rank = at

        def box_at(rank: ir.Value) -> ir.Value:
            return _as_index(extract(order, [image, kind, rank]))

        def corners(box: ir.Value) -> list[ir.Value]:
            return [extract(boxes, [image, box, corner]) for corner in range(4)]

        box, threshold = box_at(rank), extract(overlap)
        own = corners(box)

        def visit(other: ir.Value, latest: ir.Value, is_out: ir.Value) -> list[ir.Value]:
            number = extract(numbers, [image, kind, other])
            hides = arith.andi(compare("sgt", number, 0), _overlaps(own, corners(box_at(other)), threshold))
            return [arith.maxsi(latest, number), arith.ori(is_out, hides)]

        is_out = scalar(0, _integer(1))
        if floor is not None:
            is_out = compare("ule", extract(scores, [image, kind, box]), extract(floor))
        latest, is_out = _repeat(sizes[2], [scalar(0, i32), is_out], visit).results
        return select(is_out, 0, add(latest, 1)), at

    def find(number: ir.Value, box: ir.Value, found: ir.Value) -> ir.Value:
        wanted = add(convert(builders.loop_index(2), i32), 1)
        return select(compare("eq", number, wanted), convert(box, i32), found)

    numbers = update_in_order(builders.filled(sizes, scalar(0, i32)), sizes, update)
    image, kind, _, rank = builders.loops(4)
    most = _as_index(extract(count)) if shape_of(result)[2] is None else op.shape[2]
    inputs = [(numbers, [image, kind, rank]), (order, [image, kind, rank])]
    return builders.reduced(inputs, [*sizes[:2], most], scalar(-1, i32), find, 1)


LOWERINGS = {
    Argsort: lambda op, result, keys: _argsort(op, keys),
    NonMaxSuppression: lower_non_max_suppression,
    SearchSorted: lower_search_sorted,
}
