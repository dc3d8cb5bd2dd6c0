"""Reading the tensor dialect. Each op is a stage that computes nothing but where to read."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch_mlir import ir

from quantir.ir.slices import kept_axes
from quantir.loops.expr import (
    I64,
    TRUE,
    Expr,
    Fault,
    Reduce,
    at_least,
    const,
    equal,
    guard,
    index_of,
    value_of,
    within,
)
from quantir.loops.index import ONE, ZERO, Index, delinearize, index, linearize, product, total
from quantir.loops.node import Node, find, rewrite
from quantir.loops.reader.state import OpReader, Reader, scalar_type
from quantir.loops.tensors import Constant, Load, Tensor

_SHAPE_SIZED = 16
"""Tensors this small may hold shapes, so the reader follows their elements to the sizes behind them."""


def element(reader: Reader, tensor: Tensor, indices: Sequence[Index]) -> Expr:
    """`tensor[indices]`, which for a small tensor and static indices is spelled out."""
    static = [position.static for position in indices]
    if None not in static and (tensor.size.static or _SHAPE_SIZED + 1) <= _SHAPE_SIZED:
        if isinstance(tensor, Constant):
            return const(tensor.data[tuple(static)], tensor.dtype)
        if (
            tensor.dtype.kind in "ib"
            and (stage := reader.stages.get(tensor))
            and not find(Reduce, stage.expr)
        ):
            return rewrite(stage.at(indices), functools.partial(_spell_out, reader))
    return tensor[indices]


def _spell_out(reader: Reader, node: Node) -> Expr | None:
    return element(reader, node.tensor, node.indices) if isinstance(node, Load) else None


def in_bounds(tensor: Tensor, indices: Sequence[Index]) -> Expr:
    result: Expr = TRUE
    for position, size in zip(indices, tensor.shape, strict=True):
        result &= within(position, size)
    return result


def out_of_range(reader: Reader, tensor: Tensor) -> Fault:
    shape = ", ".join("?" if size.static is None else str(size) for size in tensor.shape)
    return Fault(reader.complaint(f"an index is out of range for a tensor of shape [{shape}]."), tensor.dtype)


def _extract(reader: Reader, op: ir.OpView) -> Expr:
    tensor, indices = reader.values[op.tensor], reader.indices(op.indices)
    valid = in_bounds(tensor, indices)
    if valid is TRUE:
        return element(reader, tensor, indices)
    return guard(valid, tensor[indices], out_of_range(reader, tensor))


def _dim(reader: Reader, op: ir.OpView) -> Expr:
    return value_of(reader.values[op.source].shape[reader.indices([op.index])[0].static])


def _shape(reader: Reader, type_: ir.Type, dynamic: Sequence[ir.Value]) -> list[Index]:
    return [reader.size(size) for size in reader.mixed(type_.shape, dynamic)]


def _empty(reader: Reader, op: ir.OpView) -> Tensor:
    return reader.define(
        _shape(reader, op.result.type, op.operands), lambda _: const(0, scalar_type(op.result.type))
    )


def _splat(reader: Reader, op: ir.OpView) -> Tensor:
    return reader.define(_shape(reader, op.result.type, op.dynamicSizes), lambda _: reader.values[op.input])


def _generate(reader: Reader, op: ir.OpView) -> Tensor:
    def body(at: Sequence[Index]) -> Expr:
        with reader.inside():
            value: Expr = reader.read_block(op.regions[0].blocks[0], map(value_of, at))[0]
        return value

    return reader.define(_shape(reader, op.result.type, op.operands), body)


def _from_elements(reader: Reader, op: ir.OpView) -> Tensor:
    shape, values = _shape(reader, op.result.type, ()), reader.all(op.operands)

    def choose(at: Sequence[Index]) -> Expr:
        result: Expr = const(0, scalar_type(op.result.type))
        for position, value in enumerate(values):
            result = guard(at_least(linearize(at, shape), position), value, result)
        return result

    return reader.define(shape, choose)


def _cast(reader: Reader, op: ir.OpView) -> Tensor:
    source: Tensor = reader.values[op.source]
    if not isinstance(op.result.type, ir.RankedTensorType):
        return source
    shape = [
        index(new) if new >= 0 else old for new, old in zip(op.result.type.shape, source.shape, strict=True)
    ]
    for new, old in zip(shape, source.shape, strict=True):
        reader.check(equal(new, old), f"a dimension must be {new}, and is not for inputs of these shapes.")
    return source if tuple(shape) == source.shape else reader.define(shape, source.__getitem__)


def _check_same_size(reader: Reader, first: Sequence[Index], second: Sequence[Index]) -> None:
    reader.check(equal(product(first), product(second)), "the reshape does not fit inputs of these shapes.")


def _groups(op: ir.OpView) -> list[slice]:
    return [
        slice(group[0].value, group[len(group) - 1].value + 1) for group in op.attributes["reassociation"]
    ]


def _collapse_shape(reader: Reader, op: ir.OpView) -> Tensor:
    source: Tensor = reader.values[op.src]
    sizes = [source.shape[group] for group in _groups(op)]

    def read(at: Sequence[Index]) -> Expr:
        digits = [
            digit for position, group in zip(at, sizes, strict=True) for digit in delinearize(position, group)
        ]
        return source[digits or [ZERO] * len(source.shape)]

    return reader.define([product(group) for group in sizes], read)


def _expand_shape(reader: Reader, op: ir.OpView) -> Tensor:
    source, groups = reader.values[op.src], _groups(op)
    shape = [reader.size(size) for size in reader.mixed(op.static_output_shape, op.output_shape)]
    for size, group in zip(source.shape, groups, strict=True):
        _check_same_size(reader, [size], shape[group])
    return reader.define(shape, lambda at: source[[linearize(at[group], shape[group]) for group in groups]])


def _reshape(reader: Reader, op: ir.OpView) -> Tensor:
    source, sizes = reader.all(op.operands)
    shape = [
        index(size) if size >= 0 else reader.size(index_of(element(reader, sizes, [index(axis)]).to(I64)))
        for axis, size in enumerate(op.result.type.shape)
    ]
    _check_same_size(reader, source.shape, shape)
    return reader.define(shape, lambda at: source[delinearize(linearize(at, shape), source.shape)])


def _window(reader: Reader, op: ir.OpView, whole: Tensor) -> tuple[list[Index], list[Index], list[Index]]:
    """The offsets, sizes and strides of a slice, which is checked to lie within `whole`."""
    offsets = reader.mixed(op.static_offsets, op.offsets)
    strides = reader.mixed(op.static_strides, op.strides)
    sizes = [reader.size(size) for size in reader.mixed(op.static_sizes, op.sizes)]
    for offset, size, stride, limit in zip(offsets, sizes, strides, whole.shape, strict=True):
        last = offset + (size - 1) * stride
        forward = at_least(stride, 0) & at_least(offset, 0) & at_least(limit - 1, last)
        fits = at_least(0, size) | forward | (within(offset, limit) & within(last, limit))
        reader.check(fits, "the slice does not fit inputs of these shapes.")
    return offsets, sizes, strides


def _extract_slice(reader: Reader, op: ir.OpView) -> Tensor:
    source: Tensor = reader.values[op.source]
    offsets, sizes, strides = _window(reader, op, source)
    kept = kept_axes(op, op.result)

    def read(at: Sequence[Index]) -> Expr:
        steps = dict(zip(kept, at, strict=True))
        return source[[offset + strides[axis] * steps.get(axis, ZERO) for axis, offset in enumerate(offsets)]]

    return reader.define([sizes[axis] for axis in kept], read)


def _where_inside(conditions: Sequence[Expr], inside: Expr, outside: Expr) -> Expr:
    """One guard for each axis, so that those that are the same in all lanes of a vector stay branches."""
    for condition in reversed(conditions):
        inside = guard(condition, inside, outside)
    return inside


def _insert_slice(reader: Reader, op: ir.OpView) -> Tensor:
    source, whole = reader.all([op.source, op.dest])
    offsets, sizes, strides = _window(reader, op, whole)
    kept = kept_axes(op, op.source)
    _check_same_size(reader, source.shape, sizes)

    def read(at: Sequence[Index]) -> Expr:
        moved = [position - offset for position, offset in zip(at, offsets, strict=True)]
        steps = [distance // stride for distance, stride in zip(moved, strides, strict=True)]
        conditions = [
            within(step, size) & (TRUE if stride is ONE else at_least(step * stride, distance))
            for distance, step, size, stride in zip(moved, steps, sizes, strides, strict=True)
        ]
        return _where_inside(conditions, source[[steps[axis] for axis in kept]], whole[at])

    return reader.define(whole.shape, read)


def _insert(reader: Reader, op: ir.OpView) -> Tensor:
    value, whole, target = *reader.all([op.scalar, op.dest]), reader.indices(op.indices)
    reader.check(in_bounds(whole, target), "an index is out of range.")
    return reader.define(
        whole.shape, lambda at: _where_inside(list(map(equal, at, target)), value, whole[at])
    )


def _pad(reader: Reader, op: ir.OpView) -> Tensor:
    source: Tensor = reader.values[op.source]
    low, high = reader.mixed(op.static_low, op.low), reader.mixed(op.static_high, op.high)

    def read(at: Sequence[Index]) -> Expr:
        with reader.inside():
            (filler,) = reader.read_block(op.regions[0].blocks[0], map(value_of, at))
        moved = [position - before for position, before in zip(at, low, strict=True)]
        return _where_inside(list(map(within, moved, source.shape)), source[moved], filler)

    return reader.define(
        [reader.size(total(sizes)) for sizes in zip(low, source.shape, high, strict=True)], read
    )


def _concat(reader: Reader, op: ir.OpView) -> Tensor:
    pieces: list[Tensor] = reader.all(op.operands)
    axis, shape = op.attributes["dim"].value, list(pieces[0].shape)
    for piece in pieces:
        for other in set(range(len(shape))) - {axis}:
            reader.check(equal(piece.shape[other], shape[other]), "the joined tensors differ in size.")
    shape[axis] = total(piece.shape[axis] for piece in pieces)

    def read(among: Sequence[Tensor], at: Sequence[Index]) -> Expr:
        if len(among) == 1:
            return among[0][at]
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        boundary = total(piece.shape[axis] for piece in first)
        beyond = [*at[:axis], at[axis] - boundary, *at[axis + 1 :]]
        return guard(at_least(at[axis], boundary), read(second, beyond), read(first, at))

    return reader.define(shape, lambda at: read(pieces, at))


READERS: dict[str, OpReader] = {
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse_shape,
    "tensor.concat": _concat,
    "tensor.dim": _dim,
    "tensor.empty": _empty,
    "tensor.expand_shape": _expand_shape,
    "tensor.extract": _extract,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.generate": _generate,
    "tensor.insert": _insert,
    "tensor.insert_slice": _insert_slice,
    "tensor.pad": _pad,
    "tensor.reshape": _reshape,
    "tensor.splat": _splat,
}
