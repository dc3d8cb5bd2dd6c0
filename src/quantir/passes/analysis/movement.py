"""Ops that only move elements, and so work as well on codes as on the floats that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir.arithmetic import Array
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import Shape, element_of, shape_of, tensor_type
from quantir.passes.analysis.structured import Axes, Structured, data_users, scalar_constant

RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast")
SINGLE_SOURCE_OPS = (
    *RESHAPES,
    "tensor.extract_slice",
    "tensor.pad",
    "linalg.transpose",
    "linalg.broadcast",
    "linalg.generic",
)


@dataclass(frozen=True)
class Movement:
    """An op each of whose result elements is an element of `source`."""

    op: ir.OpView
    source: ir.Value

    @property
    def result(self) -> ir.Value:
        return self.op.results[0]

    def applied_to(self, source: ir.Value) -> ir.Value:
        """Build the same op on a tensor of the same shape and any element type."""
        return self._clone(source).results[0]

    def _clone(self, source: ir.Value) -> ir.OpView:
        element = element_of(source)
        source = builders.cast(source, tensor_type(shape_of(self.source), element))
        structured = Structured.of(self.op)
        init = None if structured is None else builders.empty(builders.sizes(structured.inits[0]), element)
        clone = self.op.operation.clone()
        clone.operation.replace_uses_of_with(self.source, source)
        clone.results[0].set_type(tensor_type(shape_of(self.result), element))
        if (structured := Structured.of(clone)) is not None:
            clone.operands[len(structured.inputs)] = init
            for argument, operand in zip(structured.body.arguments, clone.operands, strict=True):
                argument.set_type(element_of(operand))
            if (extract := producer(structured.yielded[0], "tensor.extract")) is not None:
                extract.operands[0] = source
                extract.result.set_type(element)
        return clone


@dataclass(frozen=True)
class Permutation(Movement):
    """A transpose or a broadcast. `axes` gives the result axis that each axis of the source becomes."""

    axes: Axes

    @property
    def order(self) -> list[int] | None:
        """For a plain transpose, the source axis behind each result axis."""
        if None in self.axes or len(self.axes) != self.result.type.rank:
            return None
        return [self.axes.index(axis) for axis in range(len(self.axes))]

    def applied_to(self, source: ir.Value) -> ir.Value:
        return super().applied_to(source) if self.order is None else builders.transpose(source, self.order)


class Reshape(Movement):
    """The same elements in the same order."""

    @property
    def groups(self) -> list[list[int]]:
        """For `collapse_shape` and `expand_shape`, the axes that make up each axis of the lower rank."""
        return [[axis.value for axis in group] for group in self.op.attributes["reassociation"]]


class Slice(Movement):
    """Every stride-th element of a box."""

    def bounds(self, name: str) -> list[builders.Size]:
        """The "offsets", "sizes" or "strides"."""
        return mixed_sizes(self.op, name)


class Gather(Movement):
    """Elements at indices that are computed at run time."""


@dataclass(frozen=True)
class Pad(Movement):
    """The source inside a border of the constant `filler`."""

    filler: Array

    def padded(self, source: ir.Value, filler: ir.Value) -> ir.Value:
        clone = self._clone(source)
        *_, terminator = clone.regions[0].blocks[0].operations
        terminator.operands[0] = filler
        return clone.result

    def applied_to(self, source: ir.Value) -> ir.Value:
        raise TypeError("a pad needs a filler of the new element type")


def mixed_sizes(op: ir.OpView, name: str) -> list[builders.Size]:
    """A list that an op keeps partly in the attribute `static_<name>` and partly in the operands `<name>`."""
    dynamic = iter(getattr(op, name))
    unknown = ir.ShapedType.get_dynamic_size()
    return [next(dynamic) if size == unknown else size for size in op.attributes[f"static_{name}"]]


def concatenate(pieces: Sequence[ir.Value], axis: int, shape: Shape) -> ir.Value:
    return tensor.ConcatOp(tensor_type(shape, element_of(pieces[0])), axis, list(pieces)).result


def as_movement(op: ir.OpView | None) -> Movement | None:
    if op is None or (name := name_of(op)) not in SINGLE_SOURCE_OPS:
        return None
    if name in RESHAPES:
        return Reshape(op, op.operands[0])
    if name == "tensor.extract_slice":
        return Slice(op, op.operands[0])
    if name == "tensor.pad":
        *_, terminator = op.regions[0].blocks[0].operations
        filler = scalar_constant(terminator.operands[0])
        return None if filler is None else Pad(op, op.operands[0], filler)
    if len(op.results) != 1:
        return None
    *_, terminator = op.regions[0].blocks[0].operations
    yielded = terminator.operands[0]
    if isinstance(yielded, ir.OpResult) and yielded.owner.name != "tensor.extract":
        return None
    structured = Structured.of(op)
    return None if structured is None else _structured_movement(structured, yielded)


def _structured_movement(structured: Structured, yielded: ir.Value) -> Movement | None:
    written = structured.axes(len(structured.inputs))
    if written is None or structured.reductions or structured.reads(len(structured.inputs)):
        return None
    if len(data_users(yielded)) != 1:
        return None
    if (extract := producer(yielded)) is not None:
        source = extract.operands[0]
        inside = extract.operation.block == structured.body
        is_read = any(value == source and structured.reads(i) for i, value in enumerate(structured.inputs))
        return Gather(structured.op, source) if inside and not is_read else None
    if len(structured.inputs) != 1 or structured.statements or structured.position(yielded) != 0:
        return None
    if (read := structured.axes(0)) is None:
        return None
    axes = tuple(None if loop is None else written.index(loop) for loop in read)
    return Permutation(structured.op, structured.inputs[0], axes)


def as_transpose(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """The source and permutation of a value that is a transpose, however that is spelled."""
    movement = as_movement(producer(value, "linalg.transpose", "linalg.generic"))
    if isinstance(movement, Permutation) and (order := movement.order) is not None:
        return movement.source, order
    return None


def unmoved(value: ir.Value) -> ir.Value:
    """The tensor that all elements of `value` come from."""
    while (movement := as_movement(producer(value))) is not None and not isinstance(movement, Pad):
        value = movement.source
    return value


def contents(value: ir.Value, depth: int = 8) -> Array | None:
    """The elements of a constant, also behind `depth` transposes and reshapes that are not folded yet."""
    if depth and (transpose := as_transpose(value)) is not None:
        array = contents(transpose[0], depth - 1)
        return None if array is None else array.transpose(transpose[1])
    if depth and (reshape := producer(value, *RESHAPES)) is not None and None not in shape_of(value):
        array = contents(reshape.operands[0], depth - 1)
        return None if array is None else array.reshape(value.type.shape)
    return value_of(value)


def kept_axes(op: ir.OpView, part: ir.Value) -> list[int]:
    """The axes of a slice op that remain in the type of `part`, which may leave out axes of size 1."""
    kept: list[int] = []
    for axis, size in enumerate(op.static_sizes):
        if len(kept) < part.type.rank and (size != 1 or part.type.shape[len(kept)] == 1):
            kept.append(axis)
    return kept
