"""One view of every linalg op, named or generic: its operands, their indices and its scalar body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from torch_mlir import ir
from torch_mlir.dialects import linalg

from quantir.arithmetic import Array
from quantir.ir import builders, scalar_ops
from quantir.ir.builders import Access, Size
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, shape_of
from quantir.passes.analysis.movement import Axes, uniform_value


class Structured:
    """A linalg op on tensors. `indices` has an expression for each axis of each input, then each init."""

    def __init__(self, op: ir.OpView) -> None:
        self.op = op
        self.operands = list(op.operands)
        split = len(self.operands) - len(op.results)
        self.inputs, self.inits = self.operands[:split], self.operands[split:]
        maps = [each.value for each in linalg.get_indexing_maps(op.operation)]
        self.indices = [list(each.results) for each in maps]
        self.loop_count: int = maps[0].n_dims
        self.body = op.regions[0].blocks[0]

    @staticmethod
    def of(op: ir.OpView) -> Structured | None:
        is_nest = name_of(op).startswith("linalg.") and op.regions and op.results
        return Structured(op) if is_nest and linalg.get_indexing_maps(op.operation) is not None else None

    @cached_property
    def reductions(self) -> list[int]:
        """The loops that do not index the result."""
        return sorted(set(range(self.loop_count)) - self.loops_of(-1))

    @cached_property
    def extents(self) -> list[int | None]:
        """The trip count of each loop, where it is known."""
        extents: list[int | None] = [None] * self.loop_count
        for loop, operand, axis in self._plain_indices():
            if extents[loop] is None:
                extents[loop] = shape_of(operand)[axis]
        return extents

    def sizes(self) -> list[Size]:
        """The trip count of each loop. Those that are not known are computed at the insertion point."""
        sizes: dict[int, Size] = {loop: n for loop, n in enumerate(self.extents) if n is not None}
        for loop, operand, axis in self._plain_indices():
            if loop not in sizes:
                sizes[loop] = builders.size(operand, axis)
        return [sizes[loop] for loop in sorted(sizes)]

    def _plain_indices(self) -> Iterator[tuple[int, ir.Value, int]]:
        """Each loop that indexes an axis by itself, with the operand and the axis."""
        for operand, indices in zip(self.operands, self.indices, strict=True):
            for axis, index in enumerate(indices):
                if isinstance(index, ir.AffineDimExpr):
                    yield index.position, operand, axis

    def loops_of(self, operand: int) -> set[int]:
        """The loops on which an operand's element depends."""
        return {loop for index in self.indices[operand] for loop in loops_in(index)}

    def renumbered(self, operand: int, order: Sequence[int]) -> Access:
        """An operand's access in a nest of only the loops in `order`, which has all that it depends on."""
        numbers = {loop: new for new, loop in enumerate(order)}
        new_loops = [ir.AffineDimExpr.get(numbers.get(loop, 0)) for loop in range(self.loop_count)]
        substitution = ir.AffineMap.get(max(len(order), 1), 0, new_loops)
        return self.operands[operand], [index.compose(substitution) for index in self.indices[operand]]

    def set_access(self, operand: int, value: ir.Value, indices: Sequence[ir.AffineExpr]) -> None:
        """Give a generic another operand. This view still describes the old one."""
        maps = list(self.op.attributes["indexing_maps"])
        maps[operand] = ir.AffineMapAttr.get(ir.AffineMap.get(self.loop_count, 0, list(indices)))
        self.op.operands[operand], self.op.attributes["indexing_maps"] = value, ir.ArrayAttr.get(maps)

    def axes(self, operand: int) -> Axes | None:
        """The loop along each axis of an operand, or None for a unit axis, unless an index has arithmetic."""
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


def blocks_of(op: ir.OpView) -> list[ir.Block]:
    return [block for region in op.regions for block in region]


def is_control_flow(op: ir.OpView) -> bool:
    return name_of(op) in ("scf.if", "scf.while")


def host_ops(parent: ir.OpView) -> list[ir.OpView]:
    """The ops of a function that are in no kernel. Those in a branch or a loop come before it."""
    ops = (op for block in blocks_of(parent) for op in block.operations)
    return [each for op in ops for each in ([*host_ops(op), op] if is_control_flow(op) else [op])]


def kernels(function: ir.OpView) -> Iterator[Structured]:
    return filter(None, map(Structured.of, host_ops(function)))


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
