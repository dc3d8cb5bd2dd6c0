"""torch-mlir's own scatter op, as a nest of `scf.for` that updates one tensor an element at a time."""

from __future__ import annotations

from torch_mlir import ir

from quantir.ir import builders
from quantir.ir.builders import extract, index
from quantir.ir.rewriting import replacement
from quantir.ir.scalars import add, convert
from quantir.ir.serial_loops import update_in_order


def _call_body(op: ir.OpView, *arguments: ir.Value) -> ir.Value:
    """Copy the op's body to the insertion point, with these arguments, and return what it yields."""
    block = op.regions[0].blocks[0]
    values = dict(zip(block.arguments, arguments, strict=True))
    *body, terminator = block.operations
    for original in body:
        builders.copy_op(original, values)
    return values.get(terminator.operands[0], terminator.operands[0])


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
