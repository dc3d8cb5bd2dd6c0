"""Builders for linalg and tensor ops, at the current insertion point and location."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith, cf, linalg, tensor

from quantir.ir.constants import constant, value_of
from quantir.ir.traversal import walk
from quantir.ir.types import element_of, shape_of, tensor_type

Size: TypeAlias = int | ir.Value
"""A size that is known now, or an `index` computed at run time."""

Index: TypeAlias = ir.AffineExpr | int
Access: TypeAlias = tuple[ir.Value, Sequence[Index]]
"""A tensor and, for each of its axes, an expression of the loops."""


def scalar(value: float, type_: ir.Type) -> ir.Value:
    """An integer, index or float constant."""
    if isinstance(type_, ir.FloatType):
        return arith.ConstantOp(type_, ir.FloatAttr.get(type_, float(value))).result
    return arith.ConstantOp(type_, ir.IntegerAttr.get(type_, int(value))).result


def index(size: Size) -> ir.Value:
    return scalar(size, ir.IndexType.get()) if isinstance(size, int) else size


def loops(count: int) -> list[ir.AffineExpr]:
    """The variables of `count` loops, for use in accesses."""
    return [ir.AffineDimExpr.get(position) for position in range(count)]


def loop_index(loop: int) -> ir.Value:
    """Inside a generic, the current value of one of its loops."""
    return linalg.IndexOp(loop).result


def size(value: ir.Value, axis: int) -> Size:
    known = shape_of(value)[axis]
    return tensor.dim(value, index(axis)) if known is None else known


def sizes(value: ir.Value) -> list[Size]:
    return [size(value, axis) for axis in range(value.type.rank)]


def affine_size(size: Size, factor: int = 1, offset: int = 0, divisor: int = 1) -> Size:
    """`(size * factor + offset) // divisor`, for a numerator that is not negative."""
    if isinstance(size, int):
        return (size * factor + offset) // divisor
    if factor != 1:
        size = arith.muli(size, index(factor))
    if offset != 0:
        size = arith.addi(size, index(offset))
    return size if divisor == 1 else arith.divsi(size, index(divisor))


def product(sizes: Sequence[Size]) -> Size:
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if not isinstance(size, int)]
    return affine_size(reduce(arith.muli, unknown), known) if unknown else known


def require_equal(first: Size, second: Size, message: str) -> None:
    """Check at run time that two sizes agree, unless both are known and so were checked by a verifier."""
    if not (isinstance(first, int) and isinstance(second, int)):
        cf.AssertOp(arith.cmpi(arith.CmpIPredicate.eq, index(first), index(second)), message)


def empty(shape: Sequence[Size], element: ir.Type) -> ir.Value:
    return tensor.EmptyOp(list(shape), element).result


def filled(shape: Sequence[Size], value: ir.Value) -> ir.Value:
    """A tensor with the scalar `value` everywhere."""
    init = empty(shape, value.type)
    op = linalg.FillOp([init.type], [value], [init])
    linalg.fill_builtin_region(op.operation)
    return op.result


def cast(value: ir.Value, type_: ir.Type) -> ir.Value:
    """`value` as a tensor type that knows more or fewer of its sizes."""
    return value if value.type == type_ else tensor.cast(type_, value)


def generic(
    inputs: Sequence[Access],
    outputs: Sequence[Access],
    body: Callable[..., ir.Value | Sequence[ir.Value]],
    *,
    parallel: int,
    reductions: int = 0,
) -> ir.OpView:
    """A `linalg.generic`, parallel loops first. `body` takes a scalar of each input, then of each output."""
    operands = [*inputs, *outputs]
    maps = [
        ir.AffineMap.get(
            parallel + reductions,
            0,
            [ir.AffineConstantExpr.get(i) if isinstance(i, int) else i for i in indices],
        )
        for _, indices in operands
    ]
    kinds = [linalg.IteratorType.parallel] * parallel + [linalg.IteratorType.reduction] * reductions
    inits = [value for value, _ in outputs]
    op = linalg.GenericOp([init.type for init in inits], [value for value, _ in inputs], inits, maps, kinds)
    block = op.regions[0].blocks.append(*(element_of(value) for value, _ in operands))
    with ir.InsertionPoint(block):
        results = body(*block.arguments)
        linalg.YieldOp([results] if isinstance(results, ir.Value) else list(results))
    return op


def broadcast(value: ir.Value, indices: Sequence[Index]) -> Access:
    """Read `value` as NumPy broadcasts it: aligned with the last of `indices`, and at 0 on its unit axes."""
    shape = shape_of(value)
    trailing = indices[len(indices) - len(shape) :]
    return value, [0 if extent == 1 else i for extent, i in zip(shape, trailing, strict=True)]


def mapped(
    inputs: Sequence[Access], shape: Sequence[Size], element: ir.Type, body: Callable[..., ir.Value]
) -> ir.Value:
    """A tensor with a loop for each axis of `shape`. `body` takes a scalar of each input."""
    output = (empty(shape, element), loops(len(shape)))
    return generic(inputs, [output], lambda *scalars: body(*scalars[:-1]), parallel=len(shape)).result


def reduced(
    inputs: Sequence[Access],
    shape: Sequence[Size],
    start: ir.Value,
    step: Callable[..., ir.Value],
    count: int,
) -> ir.Value:
    """As `mapped`, with `count` more loops. Along those, `step` also takes its last result, or `start`."""
    output = (filled(shape, start), loops(len(shape)))
    return generic(inputs, [output], step, parallel=len(shape), reductions=count).result


def elementwise(inputs: Sequence[ir.Value], element: ir.Type, body: Callable[..., ir.Value]) -> ir.Value:
    """Map `body` over tensors. The first gives the shape, and the others broadcast to it."""
    first, *others = inputs
    indices = loops(first.type.rank)
    return mapped([(first, indices), *(broadcast(x, indices) for x in others)], sizes(first), element, body)


def transpose(value: ir.Value, permutation: Sequence[int]) -> ir.Value:
    """`value` with its axis `permutation[i]` as axis i."""
    if list(permutation) == sorted(permutation):
        return value
    init = empty([size(value, axis) for axis in permutation], element_of(value))
    return linalg.transpose(value, outs=[init], permutation=list(permutation)).results[0]


def repeat(value: ir.Value, shape: Sequence[Size], added: Sequence[int]) -> ir.Value:
    """`value`, repeated along the `added` axes of `shape`."""
    return linalg.broadcast(value, outs=[empty(shape, element_of(value))], dimensions=list(added)).results[0]


def expand(value: ir.Value, groups: Sequence[Sequence[Size]]) -> ir.Value:
    """Split each axis of `value` into the sizes of its group. Constants are reshaped at once."""
    shape = [extent for group in groups for extent in group]
    if len(shape) == value.type.rank:
        return value
    if (array := value_of(value)) is not None and all(isinstance(extent, int) for extent in shape):
        return constant(array.reshape(shape))
    axes = iter(range(len(shape)))
    reassociation = [[next(axes) for _ in group] for group in groups] if value.type.rank else []
    type_ = tensor_type(shape, element_of(value))
    dynamic = [extent for extent in shape if not isinstance(extent, int)]
    return tensor.ExpandShapeOp(type_, value, reassociation, dynamic, type_.shape).result


def collapse(value: ir.Value, groups: Sequence[Sequence[int]]) -> ir.Value:
    """Merge each group of neighbouring axes into one. With no groups, a single element becomes 0-d."""
    if len(groups) == value.type.rank:
        return value
    shape = shape_of(value)
    merged = [[shape[axis] for axis in group] for group in groups]
    result = [None if None in group else math.prod(e for e in group if e is not None) for group in merged]
    return tensor.CollapseShapeOp(tensor_type(result, element_of(value)), value, [*map(list, groups)]).result


def pad(value: ir.Value, low: Sequence[int], high: Sequence[int], filler: ir.Value) -> ir.Value:
    """Surround `value` with the scalar `filler`. A negative amount crops."""
    if min((*low, *high), default=0) < 0:
        cropped = [
            affine_size(s, offset=min(a, 0) + min(b, 0))
            for s, a, b in zip(sizes(value), low, high, strict=True)
        ]
        value = extract_slice(value, [max(-a, 0) for a in low], cropped)
        low, high = [max(a, 0) for a in low], [max(b, 0) for b in high]
    if not any((*low, *high)):
        return value
    shape = [None if s is None else s + a + b for s, a, b in zip(shape_of(value), low, high, strict=True)]
    op = tensor.PadOp(tensor_type(shape, element_of(value)), value, [], [], list(low), list(high))
    with ir.InsertionPoint(op.regions[0].blocks.append(*[ir.IndexType.get()] * len(shape))):
        tensor.YieldOp(filler)
    return op.result


def _mixed(*lists: Sequence[Size]) -> list[list[Size]]:
    """Offsets, sizes and strides as slice ops take them: the run-time values of each, then the known ones."""
    unknown = ir.ShapedType.get_dynamic_size()
    dynamic = [[item for item in items if not isinstance(item, int)] for items in lists]
    return dynamic + [[item if isinstance(item, int) else unknown for item in items] for items in lists]


def extract_slice(
    value: ir.Value, offsets: Sequence[Size], shape: Sequence[Size], strides: Sequence[Size] | None = None
) -> ir.Value:
    type_ = tensor_type(shape, element_of(value))
    return tensor.ExtractSliceOp(type_, value, *_mixed(offsets, shape, strides or [1] * len(shape))).result


def insert_slice(
    value: ir.Value, into: ir.Value, offsets: Sequence[Size], strides: Sequence[Size] | None = None
) -> ir.Value:
    return tensor.InsertSliceOp(
        value, into, *_mixed(offsets, sizes(value), strides or [1] * len(offsets))
    ).result


def tabulate(shape: Sequence[Size], element: ir.Type, body: Callable[..., ir.Value]) -> ir.Value:
    """The tensor whose element at each position is `body` of that position's indices."""
    return mapped([], shape, element, lambda: body(*map(loop_index, range(len(shape)))))


def extract(value: ir.Value, indices: Sequence[Size] = ()) -> ir.Value:
    return tensor.extract(value, [index(position) for position in indices])


def copy_op(op: ir.OpView, values: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Copy an op to the insertion point, mapping its operands by `values`, and add its results to them."""
    copy = op.operation.clone()
    for inner in walk(copy) if len(copy.regions) else [copy]:
        for position, operand in enumerate(inner.operands):
            if operand in values:
                inner.operands[position] = values[operand]
    values.update(zip(op.results, copy.results, strict=True))
    return copy
