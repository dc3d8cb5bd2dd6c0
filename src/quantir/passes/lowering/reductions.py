"""Reductions and pools as generics, and scans as nests of `scf.for` that update one element at a time."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.arithmetic.functions import identity_of, with_sign
from quantir.graph.pooling import Pool
from quantir.graph.reductions import Reduce, Scan
from quantir.ir import builders
from quantir.ir.builders import extract, index
from quantir.ir.error_free import add_to_pair, multiply_pair
from quantir.ir.scalars import add, compare, select, subtract
from quantir.ir.serial_loops import update_in_order
from quantir.ir.types import dtype_of, element_of
from quantir.passes.analysis.parameters import runs
from quantir.passes.lowering.elementwise import scalar_function
from quantir.shape_library.movement import placed


def _identity(op: Reduce | Pool, x: ir.Value) -> ir.Value:
    number = identity_of(op.function, with_sign(dtype_of(x), op.unsigned))
    return builders.scalar(-1 if op.unsigned and number > 1 else number, element_of(x))


def lower_reduce(op: Reduce, result: ir.Value, x: ir.Value) -> ir.Value:
    sizes, loops = builders.sizes(x), builders.loops(x.type.rank)
    kept = [axis for axis in range(len(sizes)) if axis not in op.axes]
    order = [*kept, *op.axes]
    terms, combine = (x, placed(loops, order)), scalar_function(op.function, op.unsigned, x)
    total = builders.reduced([terms], [sizes[axis] for axis in kept], _identity(op, x), combine, len(op.axes))
    groups = [[1 if axis in op.axes else sizes[axis] for axis in run] for run in runs(kept, len(sizes))]
    return builders.expand(total, groups)


def lower_pool(op: Pool, result: ir.Value, x: ir.Value) -> ir.Value:
    axes, filler = op.axes(builders.sizes(x)), _identity(op, x)
    sliding = [i for i, axis in enumerate(axes) if axis.kernel > 1] or [len(axes) - 1]
    loops = builders.loops(len(axes) + len(sliding))
    outer, taps = loops[: len(axes)], dict(zip(sliding, loops[len(axes) :], strict=True))
    at = [outer[i] * a.stride + (taps[i] * a.dilation if i in taps else 0) for i, a in enumerate(axes)]
    shape = [builders.affine_size(axis.size, 1, axis.slack, axis.stride) for axis in axes]
    # As in linalg's named pooling ops, an operand that is never read gives the window's loops their sizes.
    window = builders.empty([axes[i].kernel for i in sliding], filler.type)
    combine = scalar_function(op.function, op.unsigned, x)
    inputs = [(builders.pad(x, op.pad_low, op.pad_high, filler), at), (window, list(taps.values()))]
    return builders.reduced(
        inputs, shape, filler, lambda value, _, total: combine(total, value), len(sliding)
    )


def _with(position: Sequence[ir.Value], axis: int, at: ir.Value) -> list[ir.Value]:
    return [*position[:axis], at, *position[axis + 1 :]]


def _previous(position: Sequence[ir.Value], axis: int) -> list[ir.Value]:
    return _with(position, axis, arith.maxsi(subtract(position[axis], 1), index(0)))


def _scan_in_pairs(op: Scan, source: ir.Value) -> ir.Value:
    """Eager PyTorch carries a float64. Not every GPU has one, so this carries a pair of float32 numbers."""
    sizes = builders.sizes(source)
    step, start = (add_to_pair, 0) if op.function == "add" else (multiply_pair, 1)

    def update(carried: ir.Value, at: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        *position, part = at
        is_first, previous = compare("eq", position[op.axis], 0), _previous(position, op.axis)
        high = select(is_first, start, extract(carried, [*previous, 0]))
        low = select(is_first, 0, extract(carried, [*previous, 1]))
        return select(compare("eq", part, 0), *step(high, low, extract(source, position))), at

    zeros = builders.filled([*sizes, 2], builders.scalar(0, element_of(source)))
    pairs = update_in_order(zeros, [*sizes, 2], update)
    return builders.tabulate(sizes, element_of(source), lambda *at: extract(pairs, [*at, 0]))


def _log_add_exp(a: ir.Value, b: ir.Value) -> ir.Value:
    low, high = arith.minimumf(a, b), arith.maximumf(a, b)
    distance = select(compare("oeq", low, high), 0, subtract(low, high))  # Equal infinities are 0 apart.
    return add(high, math.log1p(math.exp(distance)))


def lower_scan(op: Scan, result: ir.Value, source: ir.Value) -> ir.Value:
    if isinstance(element_of(source), ir.F32Type) and op.function in ("add", "multiply"):
        return _scan_in_pairs(op, source)
    combine = _log_add_exp if op.function == "log_add_exp" else scalar_function(op.function, False, source)

    def update(carried: ir.Value, position: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        own, before = extract(source, position), extract(carried, _previous(position, op.axis))
        return select(compare("eq", position[op.axis], 0), own, combine(before, own)), position

    return update_in_order(source, builders.sizes(source), update)


LOWERINGS = {Pool: lower_pool, Reduce: lower_reduce, Scan: lower_scan}
