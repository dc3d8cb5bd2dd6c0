"""torch-mlir's own scan, scatter and sort ops, in upstream dialects.

Scan and scatter become nests of `scf.for` that update one tensor, an element at a time. Sort counts how many
elements precede each one, in parallel, and scatters it to that rank. Counting is stable and has no
data-dependent control flow, and it takes time quadratic in the length of the sorted axis.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir import builders
from quantir.ir.builders import extract, index
from quantir.ir.error_free import add_to_pair, multiply_pair
from quantir.ir.rewriting import Declined, replacement
from quantir.ir.scalars import add, compare, convert, is_nan, select, subtract
from quantir.ir.serial_loops import update_in_order
from quantir.ir.traversal import name_of
from quantir.ir.types import element_of, is_float


def _call_body(op: ir.OpView, *arguments: ir.Value) -> ir.Value:
    """Copy the op's body to the insertion point, with these arguments, and return what it yields."""
    block = op.regions[0].blocks[0]
    values = dict(zip(block.arguments, arguments, strict=True))
    *body, terminator = block.operations
    for original in body:
        builders.copy_op(original, values)
    return values.get(terminator.operands[0], terminator.operands[0])


def _with(position: Sequence[ir.Value], axis: int, at: ir.Value) -> list[ir.Value]:
    return [*position[:axis], at, *position[axis + 1 :]]


def _previous(position: Sequence[ir.Value], axis: int) -> list[ir.Value]:
    return _with(position, axis, arith.maxsi(subtract(position[axis], 1), index(0)))


_PAIR_STEPS = {"arith.addf": (add_to_pair, 0), "arith.mulf": (multiply_pair, 1)}
"""For each combiner of a scan that rounds, its step on a pair of floats and its starting value."""


def _scan_in_pairs(source: ir.Value, axis: int, combiner: str) -> ir.Value:
    """Eager PyTorch carries a float64. Not every GPU has one, so this carries a pair of float32 numbers."""
    sizes, (step, start) = builders.sizes(source), _PAIR_STEPS[combiner]

    def update(carried: ir.Value, at: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        *position, part = at
        is_first, previous = compare("eq", position[axis], 0), _previous(position, axis)
        high = select(is_first, start, extract(carried, [*previous, 0]))
        low = select(is_first, 0, extract(carried, [*previous, 1]))
        return select(compare("eq", part, 0), *step(high, low, extract(source, position))), at

    zeros = builders.filled([*sizes, 2], builders.scalar(0, element_of(source)))
    pairs = update_in_order(zeros, [*sizes, 2], update)
    return builders.tabulate(sizes, element_of(source), lambda *at: extract(pairs, [*at, 0]))


@replacement("tm_tensor.scan")
def lower_scan(op: ir.OpView) -> list[ir.Value] | Declined:
    if not op.attributes["inclusive"].value:
        return Declined("the scan is exclusive")
    source, _, accumulator = op.operands
    axis = op.attributes["dimension"].value

    def update(carried: ir.Value, position: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        own, before = extract(source, position), extract(carried, _previous(position, axis))
        return select(compare("eq", position[axis], 0), own, _call_body(op, before, own)), position

    combiner, *_ = op.regions[0].blocks[0].operations
    if name_of(combiner) in _PAIR_STEPS and isinstance(element_of(source), ir.F32Type):
        scanned = _scan_in_pairs(source, axis, name_of(combiner))
    else:
        scanned = update_in_order(source, builders.sizes(source), update)
    last = index(builders.affine_size(builders.size(source, axis), offset=-1))
    totals = builders.tabulate(
        builders.sizes(accumulator),
        element_of(source),
        lambda *at: extract(scanned, [*at[:axis], last, *at[axis:]]),
    )
    return [scanned, totals]


@replacement("tm_tensor.scatter")
def lower_scatter(op: ir.OpView) -> list[ir.Value]:
    updates, indices, original = op.operands
    axes = list(op.attributes["dimension_map"])

    def update(carried: ir.Value, position: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        row, *within = position
        at = [index(0)] * (original.type.rank - len(within)) + within
        for column, axis in enumerate(axes):
            at[axis] = add(at[axis], convert(extract(indices, [row, column]), ir.IndexType.get()))
        return _call_body(op, extract(updates, position), extract(carried, at)), at

    return [update_in_order(original, builders.sizes(updates), update)]


def _precedes(op: ir.OpView, a: ir.Value, b: ir.Value, a_is_earlier: ir.Value) -> ir.Value:
    """Whether key `a` is sorted before key `b`. NaN is larger than every number, as in PyTorch."""
    unused = [builders.scalar(0, element_of(operand)) for operand in list(op.operands)[1:] for _ in "ab"]
    forward, backward = _call_body(op, a, b, *unused), _call_body(op, b, a, *unused)
    result = select(compare("eq", forward, backward), a_is_earlier, forward)
    if not is_float(a):
        return result
    descending = _call_body(op, builders.scalar(1, a.type), builders.scalar(0, a.type), *unused)
    return select(compare("eq", is_nan(a), is_nan(b)), result, compare("eq", is_nan(a), descending))


@replacement("tm_tensor.sort")
def lower_sort(op: ir.OpView) -> list[ir.Value]:
    keys, axis = op.operands[0], op.attributes["dimension"].value
    sizes, i32 = builders.sizes(keys), ir.IntegerType.get_signless(32)
    *outer, other = builders.loops(len(sizes) + 1)

    def count(key: ir.Value, other_key: ir.Value, total: ir.Value) -> ir.Value:
        earlier = compare("slt", builders.loop_index(len(sizes)), builders.loop_index(axis))
        return add(total, convert(_precedes(op, other_key, key, earlier), i32))

    ranks = builders.generic(
        [(keys, outer), (keys, _with(outer, axis, other))],
        [(builders.filled(sizes, builders.scalar(0, i32)), outer)],
        count,
        parallel=len(sizes),
        reductions=1,
    ).result

    def permuted(values: ir.Value) -> ir.Value:
        def update(_: ir.Value, position: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
            return extract(values, position), _with(
                position, axis, convert(extract(ranks, position), ir.IndexType.get())
            )

        return update_in_order(values, sizes, update)

    return [permuted(operand) for operand in op.operands]


@replacement("torch.operator")
def drop_stable_flag(op: ir.OpView) -> list[ir.Value] | Declined:
    """torch-mlir does not know the overloads that ask for a stable sort, which `lower_sort` always is."""
    name = op.attributes["name"].value
    if name not in ("torch.aten.sort.stable", "torch.aten.argsort.stable"):
        return Declined("it is not a stable sort")
    keys, _, axis, descending = op.operands
    return list(
        ir.Operation.create(name.removesuffix(".stable"), op.results.types, [keys, axis, descending]).results
    )


PATTERNS = (lower_scan, lower_scatter, lower_sort)
