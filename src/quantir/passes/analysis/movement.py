"""Ops that only move elements, and so work as well on codes as on the floats that they stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir.arithmetic import Array
from quantir.dialects import definition_of
from quantir.graph import Op, views
from quantir.graph.op import fold
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.slices import mixed_sizes
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import Shape, dtype_of, element_of, shape_of, tensor_type

Axes = tuple[int | None, ...]
"""For each axis of a tensor, the axis of another that it becomes, or None for a unit axis that is dropped."""

RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast")


@dataclass(frozen=True)
class Movement:
    """An op each of whose result elements is an element of its first operand."""

    op: ir.OpView

    @property
    def source(self) -> ir.Value:
        return self.op.operands[0]

    @property
    def result(self) -> ir.Value:
        return self.op.results[0]

    def applied_to(self, source: ir.Value) -> ir.Value:
        """Build the same op on a tensor of the same shape and any element type."""
        source = builders.cast(source, tensor_type(shape_of(self.source), element_of(source)))
        clone = self.op.operation.clone()
        clone.operands[0] = source
        clone.result.set_type(tensor_type(shape_of(self.result), element_of(source)))
        return clone.result


class Transpose(Movement):
    @property
    def order(self) -> list[int]:
        return list(self.op.attributes["permutation"])

    @property
    def axes(self) -> Axes:
        return tuple(map(self.order.index, range(len(self.order))))

    def applied_to(self, source: ir.Value) -> ir.Value:
        return builders.transpose(source, self.order)


class Broadcast(Movement):
    @property
    def added(self) -> list[int]:
        return list(self.op.attributes["dimensions"])

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis in range(self.result.type.rank) if axis not in self.added)

    def applied_to(self, source: ir.Value) -> ir.Value:
        source = builders.cast(source, tensor_type(shape_of(self.source), element_of(source)))
        return builders.repeat(source, builders.sizes(self.op.operands[1]), self.added)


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


class Pad(Movement):
    """The source inside a border."""

    @property
    def filler(self) -> Array | None:
        """The element of the border, if it is a constant."""
        *_, terminator = self.op.regions[0].blocks[0].operations
        return uniform_value(terminator.operands[0])

    def padded(self, source: ir.Value, filler: ir.Value) -> ir.Value:
        result = self.applied_to(source)
        *_, terminator = result.owner.regions[0].blocks[0].operations
        terminator.operands[0] = filler
        return result


MOVEMENTS: dict[str, type[Movement]] = {
    **dict.fromkeys(RESHAPES, Reshape),
    "linalg.broadcast": Broadcast,
    "linalg.transpose": Transpose,
    "quantir.gather": Movement,
    "quantir.reverse": Movement,
    "tensor.extract_slice": Slice,
    "tensor.pad": Pad,
}


def as_movement(op: ir.OpView | None) -> Movement | None:
    kind = None if op is None else MOVEMENTS.get(name_of(op))
    return None if kind is None else kind(op)


def concatenate(pieces: Sequence[ir.Value], axis: int, shape: Shape) -> ir.Value:
    return tensor.ConcatOp(tensor_type(shape, element_of(pieces[0])), axis, list(pieces)).result


def unmoved(value: ir.Value) -> ir.Value:
    """The tensor that all elements of `value` come from."""
    while (movement := as_movement(producer(value))) is not None and not isinstance(movement, Pad):
        value = movement.source
    return value


def foldable(op: ir.OpView) -> tuple[Op, list[Any]] | None:
    """The record that computes an op of static sizes, and its operands. A pad's last one is an array."""
    if len(op.results) != 1 or not isinstance(op.results[0].type, ir.RankedTensorType):
        return None
    if not op.results[0].type.has_static_shape:
        return None
    if (definition := definition_of(op)) is not None:
        return (definition, list(op.operands)) if definition.evaluate else None
    name, shape, movement = name_of(op), shape_of(op.results[0]), as_movement(op)
    if name == "tensor.concat":
        return views.Concat(shape, op.attributes["dim"].value), list(op.operands)
    if isinstance(movement, Transpose):
        return views.Transpose(shape, tuple(movement.order)), [movement.source]
    if isinstance(movement, Broadcast):
        return views.Broadcast(shape, tuple(movement.added)), [movement.source]
    if isinstance(movement, Reshape):
        return views.Reshape(shape), [movement.source]
    if isinstance(movement, Pad) and len(op.operands) == 1 and (filler := movement.filler) is not None:
        return views.Pad(shape, tuple(op.static_low)), [movement.source, filler]
    if isinstance(movement, Slice) and len(op.operands) == 1 and len(op.static_sizes) == len(shape):
        return views.Slice(shape, tuple(op.static_offsets), tuple(op.static_strides)), [op.source]
    if name == "tensor.insert_slice" and len(op.operands) == 2 and op.source.type.rank == len(shape):
        return views.Insert(shape, tuple(op.static_offsets), tuple(op.static_strides)), [op.dest, op.source]
    return None


def contents(value: ir.Value, depth: int = 8) -> Array | None:
    """The elements of a constant, also behind `depth` transposes and reshapes that are not folded yet."""
    op = producer(value, *RESHAPES, "linalg.transpose") if depth else None
    if op is None or (found := foldable(op)) is None:
        return value_of(value)
    array = contents(op.operands[0], depth - 1)
    return None if array is None else fold(found[0], [array], array.dtype)


def uniform_value(value: ir.Value) -> Array | None:
    """The one element, as a 0-d array, that a constant or a view of one holds everywhere."""
    while (
        view := producer(value, *RESHAPES, "linalg.broadcast", "linalg.transpose", "linalg.fill")
    ) is not None:
        value = view.operands[0]
    if isinstance(value.type, ir.ShapedType):
        array = value_of(value)
        return None if array is None else sole_element(array)
    if (extract := producer(value, "tensor.extract")) is not None:
        return None if extract.operands[0].type.rank else uniform_value(extract.operands[0])
    scalar = producer(value, "arith.constant")
    return None if scalar is None else np.asarray(scalar.attributes["value"].value).astype(dtype_of(value))


def sole_element(array: Array) -> Array | None:
    """The element of an array whose elements all have the same bits."""
    if array.size == 1:
        return array.reshape(())
    bits = array.view(f"u{array.itemsize}") if array.itemsize <= 8 else array
    if array.size == 0 or (bits.flat[:16] != bits.flat[0]).any() or (bits != bits.flat[0]).any():
        return None
    return np.asarray(array.flat[0])
