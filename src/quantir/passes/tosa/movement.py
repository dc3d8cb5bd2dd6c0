"""Views and gathers, which move bytes in whichever form their readers want."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.graph import Op, views
from quantir.graph.indexing import INDEXED, Gather, Iota
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa.builders import INT8, INT32, Tensor, shape_of
from quantir.passes.tosa.tensors import Converter, Held, Tensors


def _moving(move: Callable[..., Tensor]) -> Converter:
    def convert(t: Tensors, op: Op, result: ir.Value, *operands: Any) -> Held:
        is_flipped = t.wants_flipped(result)
        tensors = [
            t.get(x, is_flipped) if isinstance(x, ir.Value) else x ^ np.int8(-128) if is_flipped else x
            for x in operands
        ]
        return Held(move(op, *tensors), is_flipped)

    return convert


def _slice(op: views.Slice, x: Tensor) -> Tensor:
    for axis, cut in enumerate(zip(op.starts, op.shape, op.strides, strict=True)):
        x = tosa.narrow(x, axis, *cut)
    return x


def _after(shape: tuple[int, ...], low: tuple[int, ...], x: Tensor) -> list[int]:
    return [whole - before - size for whole, before, size in zip(shape, low, shape_of(x), strict=True)]


def _insert(op: views.Insert, x: Tensor, part: Tensor) -> Tensor:
    def placed(piece: Tensor) -> Tensor:
        for axis, stride in enumerate(op.strides):
            piece = tosa.spread(piece, axis, stride)
        return tosa.pad(piece, op.starts, _after(op.shape, op.starts, piece), 0)

    return tosa.apply("select", placed(tosa.broadcast(np.ones((), bool), shape_of(part))), placed(part), x)


def _reverse(op: views.Reverse, x: Tensor) -> Tensor:
    for axis in op.axes:
        x = tosa.apply("reverse", x, axis=tosa.axis_attribute(axis))
    return x


def _gather(t: Tensors, op: Gather, result: ir.Value, source: ir.Value, *indices: ir.Value) -> Held:
    """TOSA's picks rows of a matrix. A row's number is made of all the axes that the indices decide."""
    covered, sizes = range(op.first, op.first + indices[0].type.rank), source.type.shape
    picked = [axis for axis, follows in enumerate(op.follows) if follows == INDEXED or follows in covered]
    kept = [axis for axis in range(len(sizes)) if axis not in picked]
    given, along = map(t.wide, indices), np.indices(indices[0].type.shape, INT32, sparse=True)
    terms = []
    for at, axis in enumerate(picked):
        index = next(given) if op.follows[axis] == INDEXED else along[op.follows[axis] - op.first]
        stride = math.prod(sizes[each] for each in picked[at + 1 :])
        terms.append(index if stride == 1 else tosa.apply("mul", index, stride))
    places = tosa.reshape(functools.reduce(functools.partial(tosa.apply, "add"), terms), [1, -1])
    table, width = (
        t.get(source, is_flipped := t.wants_flipped(result)),
        math.prod(sizes[axis] for axis in kept),
    )
    dtype = tosa.dtype_of(table)
    rows = tosa.reshape(
        tosa.transpose(tosa.cast(table, INT8 if dtype.kind == "b" else dtype), picked + kept), [1, -1, width]
    )
    found = tosa.cast(
        tosa.op("gather", [rows, places], [*shape_of(places), width], tosa.dtype_of(rows)), dtype
    )
    order = [*covered, *(op.follows[axis] for axis in kept)]
    unfolded = tosa.reshape(found, [result.type.shape[axis] for axis in order])
    return Held(tosa.transpose(unfolded, np.argsort(order).tolist()), is_flipped)


def _broadcast(op: views.Broadcast, x: Tensor) -> Tensor:
    return tosa.broadcast(
        tosa.reshape(x, [1 if i in op.added else size for i, size in enumerate(op.shape)]), op.shape
    )


CONVERTERS: dict[type, Converter] = {
    Gather: _gather,
    Iota: lambda t, op, result, count: np.arange(*result.type.shape, dtype=INT32),
    views.Broadcast: _moving(_broadcast),
    views.Concat: _moving(lambda op, *parts: tosa.concatenate(parts, op.axis)),
    views.Insert: _moving(_insert),
    views.Pad: _moving(lambda op, x, filler: tosa.pad(x, op.low, _after(op.shape, op.low, x), filler)),
    views.Reshape: _moving(lambda op, x: tosa.reshape(x, op.shape)),
    views.Reverse: _moving(_reverse),
    views.Slice: _moving(_slice),
    views.Transpose: _moving(lambda op, x: tosa.transpose(x, op.order)),
}
