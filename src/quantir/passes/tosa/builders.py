"""Builders for TOSA ops, at the current insertion point. An array stays one until an op needs a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from quantir.arithmetic import Array
from quantir.dialects.attributes import encode
from quantir.ir import types
from quantir.ir.traversal import producer

Tensor: TypeAlias = ir.Value | Array
Operand: TypeAlias = Tensor | float

INT8, INT32, FLOAT32 = np.dtype(np.int8), np.dtype(np.int32), np.dtype(np.float32)
_MOST_AXES, _MOST_OPERANDS = 6, 64
"""At the level 8K."""

_COMPARISONS = ("equal", "greater", "greater_equal")


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(x.type.shape) if isinstance(x, ir.Value) else x.shape


def dtype_of(x: Tensor) -> np.dtype[Any]:
    return types.dtype_of(x) if isinstance(x, ir.Value) else x.dtype


def _at_the_top(name: str, type_: ir.Type, values: ir.Attribute) -> ir.Value:
    with ir.InsertionPoint.at_block_begin(ir.InsertionPoint.current.block):
        return ir.Operation.create(f"tosa.{name}", [type_], [], {"values": values}).result


def value(x: Tensor) -> ir.Value:
    """A constant is dense, since TOSA's tools do not all read resources."""
    if isinstance(x, ir.Value):
        return x
    type_, data = types.tensor_type(x.shape, x.dtype), np.require(x, requirements="C")
    return _at_the_top("const", type_, ir.DenseElementsAttr.get(data.reshape(-1).view(np.uint8), type=type_))


def _shape(sizes: Sequence[int]) -> ir.Value:
    values = f"dense<{list(map(int, sizes)) or ''}> : tensor<{len(sizes)}xindex>"
    return _at_the_top("const_shape", ir.Type.parse(f"!tosa.shape<{len(sizes)}>"), ir.Attribute.parse(values))


def op(
    name: str, operands: Sequence[Tensor], shape: Sequence[int], dtype: DTypeLike, **fields: Any
) -> ir.Value:
    attributes = {
        key: each if isinstance(each, ir.Attribute) else encode(each) for key, each in fields.items()
    }
    result = types.tensor_type(list(map(int, shape)), dtype)
    return ir.Operation.create(f"tosa.{name}", [result], list(map(value, operands)), attributes).result


def one(number: float, dtype: DTypeLike) -> Array:
    """As TOSA takes a zero point or a shift."""
    return np.full(1, number, dtype)


def axis_attribute(axis: int) -> ir.Attribute:
    return ir.IntegerAttr.get(types.element_type(INT32), axis)


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if not isinstance(x, ir.Value):
        return x.reshape(shape)
    shape = np.empty(shape_of(x), np.dtype([])).reshape(shape).shape  # It resolves a size of -1.
    x = earlier.operands[0] if (earlier := producer(x, "tosa.reshape")) else x
    return x if shape == shape_of(x) else op("reshape", [x, _shape(shape)], shape, dtype_of(x))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if not isinstance(x, ir.Value):
        return x.transpose(order)
    shape, moved = [shape_of(x)[axis] for axis in order], [axis for axis in order if shape_of(x)[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if len(order) > _MOST_AXES:  # Axes that stay neighbours become one.
        place = {axis: at for at, axis in enumerate(sorted(moved))}
        firsts = [moved[0], *(b for a, b in pairwise(moved) if place[b] != place[a] + 1)]
        if len(firsts) < len(order):
            starts = sorted(firsts)
            merged = [math.prod(shape_of(x)[a:b]) for a, b in pairwise([*starts, len(order)])]
            return reshape(transpose(reshape(x, merged), list(map(starts.index, firsts))), shape)
    return op("transpose", [x], shape, dtype_of(x), perms=ir.DenseI32ArrayAttr.get(list(map(int, order))))


def at_rank(x: Tensor, rank: int) -> Tensor:
    return reshape(x, (1,) * (rank - len(shape_of(x))) + shape_of(x))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = at_rank(x, len(shape))
    if shape_of(x) == tuple(shape):
        return x
    if len(shape) > _MOST_AXES:
        for axis, (own, size) in enumerate(zip(shape_of(x), shape, strict=True)):
            rows = reshape(x, [math.prod(shape[:axis]), own, -1])
            x = broadcast(rows, [shape_of(rows)[0], size, shape_of(rows)[2]])
        return reshape(x, shape)
    return op("tile", [x, _shape(np.floor_divide(shape, shape_of(x)).tolist())], shape, dtype_of(x))


def pad(x: Tensor, low: Sequence[int], high: Sequence[int], filler: float) -> Tensor:
    if not any((*low, *high)):
        return x
    if not isinstance(x, ir.Value):
        return np.pad(x, list(zip(low, high, strict=True)), constant_values=filler)
    amounts = _shape([amount for pair in zip(low, high, strict=True) for amount in pair])
    shape = np.sum([shape_of(x), low, high], 0).tolist()
    return op("pad", [x, amounts, one(filler, dtype_of(x))], shape, dtype_of(x))


def narrow(x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """TOSA's slice has no stride, so a strided axis is folded in two."""
    shape = shape_of(x)
    before, after = shape[:axis], shape[axis + 1 :]
    if not isinstance(x, ir.Value):
        return x.take(range(start, start + length * step, step), axis)
    if step > 1 and length > 1:
        rows = reshape(x, [math.prod(before), shape[axis], -1])
        rows = pad(rows, [0] * 3, [0, max(start + length * step - shape[axis], 0), 0], 0)
        folded = reshape(narrow(rows, 1, start, length * step), [shape_of(rows)[0], length, step, -1])
        return reshape(narrow(folded, 2, 0, 1), (*before, length, *after))
    if (sizes := (*before, length, *after)) == shape:
        return x
    starts = [start * (each == axis) for each in range(len(shape))]
    return op("slice", [x, _shape(starts), _shape(sizes)], sizes, dtype_of(x))


def spread(x: Tensor, axis: int, step: int, filler: float = 0) -> Tensor:
    """`x` with `step - 1` of `filler` between each two elements of an axis."""
    shape = shape_of(x)
    rows = pad(reshape(x, [math.prod(shape[: axis + 1]), 1, -1]), [0] * 3, [0, step - 1, 0], filler)
    spaced = reshape(rows, [*shape[:axis], -1, *shape[axis + 1 :]])
    return narrow(spaced, axis, 0, (shape[axis] - 1) * step + 1)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) > (most := _MOST_OPERANDS):
        return concatenate([concatenate(parts[i : i + most], axis) for i in range(0, len(parts), most)], axis)
    if len(parts) == 1:
        return parts[0]
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(shape_of(part)[axis] for part in parts)
    return op("concat", parts, shape, dtype_of(parts[0]), axis=axis_attribute(axis))


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Integers are signed. A float is rounded to the nearest integer."""
    dtype, own = np.dtype(dtype), dtype_of(x)
    if own == dtype:
        return x
    if not isinstance(x, ir.Value) and not (own.kind == "f" and dtype.kind == "i"):
        return x.astype(dtype)
    if "b" in (own.kind, dtype.kind) and not {own.kind, dtype.kind} <= {"b", "i"}:
        return cast(cast(x, INT8), dtype) if own.kind == "b" else apply("logical_not", apply("equal", x, 0))
    return op("cast", [x], shape_of(x), dtype)


def apply(name: str, *operands: Operand, **fields: Any) -> ir.Value:
    """An elementwise op, whose operands broadcast. A number takes the dtype of the last tensor."""
    dtype = next(dtype_of(x) for x in reversed(operands) if isinstance(x, ir.Value | np.ndarray))
    tensors = [x if isinstance(x, ir.Value | np.ndarray) else np.asarray(x).astype(dtype) for x in operands]
    shape = np.broadcast_shapes(*map(shape_of, tensors))
    tensors = [at_rank(x, len(shape)) for x in tensors]
    tensors += (
        [one(fields.pop("shift", 0), INT8)] if name == "mul" else [one(0, dtype)] * 2 * (name == "negate")
    )
    return op(name, tensors, shape, bool if name in _COMPARISONS else dtype, **fields)


def clip(x: Tensor, low: Operand, high: Operand, **fields: Any) -> ir.Value:
    return apply("minimum", apply("maximum", x, low, **fields), high)


def shift_right(x: Operand, count: Operand, rounding: bool = False) -> ir.Value:
    return apply("arithmetic_right_shift", x, count, round=rounding)


def look_up(table: Tensor, places: Tensor) -> Tensor:
    """The elements of a vector at int32 places."""
    flat = reshape(places, [1, -1])
    rows = op("gather", [reshape(table, [1, -1, 1]), flat], [*shape_of(flat), 1], dtype_of(table))
    return reshape(rows, shape_of(places))
