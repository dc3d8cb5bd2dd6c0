"""One view of every linalg op, named or generic: its operands, their indices and its scalar body."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import linalg

from quantir.arithmetic import Array
from quantir.ir import scalar_ops
from quantir.ir.constants import value_of
from quantir.ir.traversal import has_uses, name_of, producer
from quantir.ir.types import dtype_of, shape_of

Axes = tuple[int | None, ...]
"""For each axis of an operand, the loop that runs over it, or None for a unit axis that is read at 0."""

EXACT_CASTS = ("arith.extsi", "arith.extui", "arith.extf", "arith.sitofp", "arith.uitofp")


@dataclass(frozen=True)
class Term:
    """An operand of a scalar op: an element of the tensor `value`, perhaps widened by the op `cast`."""

    value: ir.Value
    axes: Axes
    cast: str | None = None

    def spans(self, shape: Sequence[int | None]) -> bool:
        """Whether this is a tensor of the result's shape, read at the result's own indices."""
        in_place = all(loop in (axis, None) for axis, loop in enumerate(self.axes))
        return in_place and shape_of(self.value) == tuple(shape)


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

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether loop i runs over axis i of a single result, whose init is not read."""
        overwrites = len(self.inits) == 1 and not self.reads(len(self.inputs))
        return overwrites and self.axes(len(self.inputs)) == tuple(range(self.loop_count))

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

    def constant(self, scalar: ir.Value) -> Array | None:
        """The value of a scalar of the body, if it is known and the same in every iteration."""
        if (position := self.position(scalar)) is not None:
            return uniform_value(self.inputs[position]) if position < len(self.inputs) else None
        return scalar_constant(scalar, self)

    def term(self, scalar: ir.Value) -> Term | Array | None:
        """A scalar of the body as a constant, or as an element of one input."""
        known = self.constant(scalar)
        return self.element(scalar) if known is None else known

    def element(self, scalar: ir.Value) -> Term | None:
        cast = producer(scalar, *EXACT_CASTS)
        position = self.position(scalar if cast is None else cast.operands[0])
        if position is None or position >= len(self.inputs) or (axes := self.axes(position)) is None:
            return None
        return Term(self.inputs[position], axes, None if cast is None else name_of(cast))

    def binary(self) -> tuple[str, Term | Array, Term | Array] | None:
        """The name and operands of the one binary op that an elementwise op applies."""
        root = producer(self.yielded[0])
        if not self.is_elementwise or root is None or len(root.operands) != 2 or self.has_checks:
            return None
        left, right = map(self.term, root.operands)
        return None if left is None or right is None else (name_of(root), left, right)

    @property
    def has_checks(self) -> bool:
        return any(not statement.results for statement in self.statements)


def loops_in(index: ir.AffineExpr) -> set[int]:
    if isinstance(index, ir.AffineDimExpr):
        return {index.position}
    return loops_in(index.lhs) | loops_in(index.rhs) if isinstance(index, ir.AffineBinaryExpr) else set()


def predicate_of(op: ir.OpView) -> int | None:
    return int(op.attributes["predicate"].value) if "predicate" in op.attributes else None


def scalar_constant(scalar: ir.Value, within: Structured | None = None) -> Array | None:
    """The value of a scalar constant or of a chain of casts of one."""
    op = producer(scalar)
    if op is None:
        return None
    name = name_of(op)
    if name == "arith.constant":
        return np.asarray(op.attributes["value"].value).astype(dtype_of(scalar))
    if name == "tensor.extract":
        return uniform_value(op.operands[0]) if len(op.operands) == 1 else None
    if len(op.operands) != 1 or not scalar_ops.can_evaluate(name):
        return None
    operand = scalar_constant(op.operands[0]) if within is None else within.constant(op.operands[0])
    return None if operand is None else scalar_ops.evaluate(name, [operand], dtype_of(scalar))


def uniform_value(tensor: ir.Value) -> Array | None:
    """The one value, as a 0-d array, that a constant or filled tensor holds everywhere."""
    if (fill := producer(tensor, "linalg.fill")) is not None:
        return scalar_constant(fill.operands[0])
    array = value_of(tensor)
    return None if array is None else sole_element(array)


def sole_element(array: Array) -> Array | None:
    """The element of an array whose elements all have the same bits."""
    bits = array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array
    if array.size == 0 or (bits.flat[:16] != bits.flat[0]).any() or (bits != bits.flat[0]).any():
        return None
    return np.asarray(array.flat[0])


def captured_values(op: ir.OpView) -> list[ir.Value]:
    """The values from outside that the single block of an op such as `linalg.generic` uses."""
    block = op.regions[0].blocks[0]
    inside, captured = set(block.arguments), []
    for statement in block.operations:
        captured += [operand for operand in statement.operands if operand not in inside]
        inside.update(statement.results)
    return captured


def data_users(value: ir.Value) -> list[ir.OpView]:
    """The ops that need the elements of a tensor, and not just its shape."""
    return [use.owner.operation.opview for use in value.uses if use.owner.operation.name != "tensor.dim"]
