"""Ops that compute positions. Back ends check that each `tensor.extract` and `tensor.insert` is in bounds."""

from __future__ import annotations

from collections.abc import Sequence

from torch_mlir import ir

from quantir.graph.indexing import INDEXED, Gather, Iota, Scatter
from quantir.graph.views import Reverse
from quantir.ir import builders
from quantir.ir.scalars import convert, subtract
from quantir.ir.serial_loops import update_in_order
from quantir.ir.types import element_of, shape_of
from quantir.passes.lowering.elementwise import scalar_function


def _position(op: Gather | Scatter, at: Sequence[ir.Value], indices: Sequence[ir.Value]) -> list[ir.Value]:
    given = (convert(index, ir.IndexType.get()) for index in indices)
    return [next(given) if axis == INDEXED else at[axis] for axis in op.follows]


def lower_gather(op: Gather, result: ir.Value, source: ir.Value, *indices: ir.Value) -> ir.Value:
    loops = builders.loops(result.type.rank)
    covered = range(op.first, op.first + indices[0].type.rank)
    sizes = [
        builders.size(indices[0], axis - op.first)
        if axis in covered
        else builders.size(source, op.follows.index(axis))
        for axis in range(len(loops))
    ]

    def body(*scalars: ir.Value) -> ir.Value:
        at = [builders.loop_index(axis) for axis in range(len(loops))]
        return builders.extract(source, _position(op, at, scalars))

    inputs = [(index, loops[covered.start : covered.stop]) for index in indices]
    return builders.mapped(inputs, sizes, element_of(source), body)


def lower_scatter(
    op: Scatter, result: ir.Value, target: ir.Value, updates: ir.Value, *indices: ir.Value
) -> ir.Value:
    def update(carried: ir.Value, at: list[ir.Value]) -> tuple[ir.Value, list[ir.Value]]:
        given = [builders.extract(index, at[op.first : op.first + index.type.rank]) for index in indices]
        position, value = _position(op, at, given), builders.extract(updates, at)
        if op.function:
            value = scalar_function(op.function, op.unsigned, value)(
                builders.extract(carried, position), value
            )
        return value, position

    return update_in_order(target, builders.sizes(updates), update)


def lower_iota(op: Iota, result: ir.Value, count: ir.Value) -> ir.Value:
    (size,) = shape_of(result)
    length = convert(builders.extract(count), ir.IndexType.get()) if size is None else size
    return builders.tabulate([length], element_of(result), lambda at: convert(at, element_of(result)))


def reversed_along(x: ir.Value, axes: Sequence[int]) -> ir.Value:
    sizes = builders.sizes(x)
    last = {axis: builders.index(builders.affine_size(sizes[axis], offset=-1)) for axis in axes}

    def mirrored(*at: ir.Value) -> ir.Value:
        return builders.extract(
            x, [subtract(last[axis], i) if axis in last else i for axis, i in enumerate(at)]
        )

    return builders.tabulate(sizes, element_of(x), mirrored)


LOWERINGS = {
    Gather: lower_gather,
    Iota: lower_iota,
    Reverse: lambda op, result, x: reversed_along(x, op.axes),
    Scatter: lower_scatter,
}
