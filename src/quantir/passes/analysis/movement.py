"""Ops that only move elements, and so work as well on codes as on the floats that they stand for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.dialects import definition_of
from quantir.graph import Op, Value, views
from quantir.graph.contractions import Matmul
from quantir.graph.op import fold
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.traversal import name_of, producer, terminator
from quantir.ir.types import dtype_of, element_of, shape_of, tensor_type

Axes = tuple[int | None, ...]
"""For each axis of a tensor, the axis of another that it becomes, or None for a unit axis that is dropped."""

RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast")

REARRANGEMENTS = (*RESHAPES, "linalg.broadcast", "linalg.transpose")
"""These keep every element of their first operand."""

SELECTIONS = (*REARRANGEMENTS, "quantir.gather", "quantir.reverse", "tensor.extract_slice")
"""Each element of the result is an element of the first operand."""

MOVEMENTS = (*SELECTIONS, "tensor.pad")

_DEEPEST_EVALUATION, _LARGEST_EVALUATION = 128, 1 << 30


def applied_to(op: ir.OpView, *xs: ir.Value) -> ir.Value:
    """Build the same movement or concatenation on tensors of the same shapes and any element type."""
    if name_of(op) == "linalg.transpose":
        return builders.transpose(xs[0], list(op.permutation))
    element = element_of(xs[0])
    operands = [builders.cast(x, tensor_type(shape_of(op.operands[i]), element)) for i, x in enumerate(xs)]
    if name_of(op) == "linalg.broadcast":
        return builders.repeat(operands[0], builders.sizes(op.init), list(op.dimensions))
    clone = op.operation.clone()
    for position, operand in enumerate(operands):
        clone.operands[position] = operand
    clone.result.set_type(tensor_type(shape_of(clone.result), element))
    return clone.result


def axes_of(op: ir.OpView) -> Axes:
    """Where a transpose or a broadcast puts the axes of its operand."""
    axes = range(op.init.type.rank)
    if name_of(op) == "linalg.transpose":
        return tuple(map(list(op.permutation).index, axes))
    return tuple(axis for axis in axes if axis not in list(op.dimensions))


def groups_of(op: ir.OpView) -> list[list[int]]:
    """For `collapse_shape` and `expand_shape`, the axes that make up each axis of the lower rank."""
    return [[axis.value for axis in group] for group in op.reassociation]


def filler_of(pad: ir.OpView) -> Array | None:
    """The element of a pad's border, if it is a constant."""
    return uniform_value(terminator(pad).operands[0])


def unmoved(value: ir.Value) -> ir.Value:
    """The tensor that all elements of `value` come from."""
    while (op := producer(value, *SELECTIONS)) is not None:
        value = op.operands[0]
    return value


def foldable(op: ir.OpView) -> tuple[Op, list[Any]] | None:
    """The record that computes an op of static sizes, and its operands. A pad's last one is an array."""
    if len(op.results) != 1 or not isinstance(op.results[0].type, ir.RankedTensorType):
        return None
    if not op.results[0].type.has_static_shape:
        return None
    if (definition := definition_of(op)) is not None:
        return (definition, list(op.operands)) if definition.evaluate else None
    shape, operands = shape_of(op.results[0]), list(op.operands)
    match name_of(op):
        case "tensor.concat":
            return views.Concat(shape, op.dim.value), operands
        case "linalg.transpose":
            return views.Transpose(shape, tuple(op.permutation)), operands[:1]
        case "linalg.broadcast":
            return views.Broadcast(shape, tuple(op.dimensions)), operands[:1]
        case name if name in RESHAPES:
            return views.Reshape(shape), operands[:1]
        case "tensor.pad" if len(operands) == 1 and (filler := filler_of(op)) is not None:
            return views.Pad(shape, tuple(op.static_low)), [op.source, filler]
        case "tensor.extract_slice" if len(operands) == 1 and len(op.static_sizes) == len(shape):
            return views.Slice(shape, tuple(op.static_offsets), tuple(op.static_strides)), operands
        case "tensor.insert_slice" if len(operands) == 2 and op.source.type.rank == len(shape):
            return views.Insert(shape, tuple(op.static_offsets), tuple(op.static_strides)), operands[::-1]
    return None


def contents(value: ir.Value, depth: int = 8) -> Array | None:
    """The elements of a constant, also behind `depth` transposes and reshapes that are not folded yet."""
    op = producer(value, *RESHAPES, "linalg.transpose") if depth else None
    if op is None or (found := foldable(op)) is None:
        return value_of(value)
    array = contents(op.operands[0], depth - 1)
    return None if array is None else fold(found[0], [array], array.dtype)


def evaluated(value: ir.Value, varying: set[ir.Value] | None = None) -> Array | None:
    """The elements of a value that depends on no input and no matmul, which are computed for the asking.

    `varying` remembers from call to call the values that cannot be computed.
    """
    varying = set() if varying is None else varying
    plans: dict[ir.Value, tuple[Op, list[Any]]] = {}

    def plan(x: ir.Value | Array, depth: int) -> bool:
        if not isinstance(x, ir.Value) or x in plans or producer(x, "arith.constant") is not None:
            return True
        found = foldable(op) if depth and x not in varying and (op := producer(x)) is not None else None
        if found is None or isinstance(found[0], Matmul) or math.prod(x.type.shape) > _LARGEST_EVALUATION:
            return False
        if is_constant := all(plan(operand, depth - 1) for operand in found[1]):
            plans[x] = found
        else:
            varying.add(x)
        return is_constant

    if not plan(value, _DEEPEST_EVALUATION):
        return None
    known: dict[ir.Value, Array] = {}

    def read(x: ir.Value | Array) -> Any:
        return x if not isinstance(x, ir.Value) else known[x] if x in known else value_of(x)

    for result, (definition, operands) in plans.items():
        arrays = list(map(read, operands))
        if any(array is None for array in arrays) or definition.fails(*map(Value.of, arrays)):
            return None
        known[result] = fold(definition, arrays, dtype_of(result))
    return read(value)


def uniform_value(value: ir.Value) -> Array | None:
    """The one element, as a 0-d array, that a constant or a view of one holds everywhere."""
    while (view := producer(value, *REARRANGEMENTS, "tensor.extract_slice", "linalg.fill")) is not None:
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
