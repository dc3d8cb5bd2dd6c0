"""One view of every linalg op, named or generic: its operands, their indices and its scalar body."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from torch_mlir import ir
from torch_mlir.dialects import linalg

from quantir.arithmetic import Array
from quantir.ir import scalar_ops
from quantir.ir.traversal import has_uses, name_of, producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis.movement import uniform_value

Axes = tuple[int | None, ...]
"""For each axis of an operand, the loop that runs over it, or None for a unit axis that is read at 0."""


class Structured:
    """A linalg op on tensors. `indices` has an expression for each axis of each input, then each init."""

    def __init__(self, op: ir.OpView, maps: Sequence[ir.AffineMap]) -> None:
        self.op = op
        self.operands = list(op.operands)
        split = len(self.operands) - len(op.results)
        self.inputs, self.inits = self.operands[:split], self.operands[split:]
        self.maps = list(maps)
        self.indices = [list(each.results) for each in maps]
        self.loop_count: int = maps[0].n_dims
        self.body = op.regions[0].blocks[0]

    @staticmethod
    def of(op: ir.OpView | None) -> Structured | None:
        if op is None or not name_of(op).startswith("linalg.") or not op.regions or not op.results:
            return None
        maps = linalg.get_indexing_maps(op.operation)
        return None if maps is None else Structured(op, [each.value for each in maps])

    @cached_property
    def statements(self) -> list[ir.OpView]:
        """The ops of the body, without the yield."""
        return list(self.body.operations)[:-1]

    @cached_property
    def yielded(self) -> list[ir.Value]:
        operations = self.body.operations
        return list(operations[len(operations) - 1].operands)

    @cached_property
    def reductions(self) -> list[int]:
        """The loops that do not index the result."""
        written = {loop for index in self.indices[-1] for loop in loops_in(index)}
        return [loop for loop in range(self.loop_count) if loop not in written]

    @cached_property
    def extents(self) -> list[int | None]:
        """The trip count of each loop, where it is known."""
        extents: list[int | None] = [None] * self.loop_count
        for operand, indices in zip(self.operands, self.indices, strict=True):
            for axis, index in enumerate(indices):
                if isinstance(index, ir.AffineDimExpr) and extents[index.position] is None:
                    extents[index.position] = shape_of(operand)[axis]
        return extents

    def reads(self, operand: int) -> bool:
        """Whether the body uses the elements of an operand, and not only its shape."""
        return operand < len(self.body.arguments) and has_uses(self.body.arguments[operand])

    def axes(self, operand: int) -> Axes | None:
        """How an operand is indexed, unless that involves arithmetic."""
        axes: list[int | None] = []
        for axis, index in enumerate(self.indices[operand]):
            if isinstance(index, ir.AffineDimExpr):
                axes.append(index.position)
            elif isinstance(index, ir.AffineConstantExpr) and shape_of(self.operands[operand])[axis] == 1:
                axes.append(None)
            else:
                return None
        loops = [loop for loop in axes if loop is not None]
        return tuple(axes) if len(set(loops)) == len(loops) else None

    def position(self, scalar: ir.Value) -> int | None:
        """The operand that `scalar` is an element of, if it is an argument of the body."""
        if isinstance(scalar, ir.BlockArgument) and scalar.owner == self.body:
            return int(scalar.arg_number)
        return None


def loops_in(index: ir.AffineExpr) -> set[int]:
    if isinstance(index, ir.AffineDimExpr):
        return {index.position}
    return loops_in(index.lhs) | loops_in(index.rhs) if isinstance(index, ir.AffineBinaryExpr) else set()


def scalar_constant(scalar: ir.Value) -> Array | None:
    """The value of a scalar constant or of a chain of casts of one."""
    op = producer(scalar)
    if op is None or len(op.operands) != 1 or not scalar_ops.can_evaluate(name_of(op)):
        return uniform_value(scalar)
    operand = scalar_constant(op.operands[0])
    return None if operand is None else scalar_ops.evaluate(name_of(op), [operand], dtype_of(scalar))
