"""Reshapes and broadcasts. torch-mlir gets some dynamic reshapes wrong, and hides others behind arithmetic.

A reshape becomes a `tensor.collapse_shape` and a `tensor.expand_shape`, which touch as few axes as the known
sizes allow. A broadcast becomes a `linalg.generic` that copies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.ir import builders
from quantir.ir.bridge import UNKNOWN, to_builtin, torch_constant, unpack
from quantir.ir.builders import Size
from quantir.ir.rewriting import Declined, replacement
from quantir.ir.scalars import convert
from quantir.ir.traversal import producer
from quantir.ir.types import Shape, element_of, shape_of, tensor_type


def _size(value: ir.Value) -> Size:
    if (known := torch_constant(value)) is not UNKNOWN:
        return int(known)
    integer = ir.Operation.create("torch_c.to_i64", [ir.IntegerType.get_signless(64)], [value]).result
    return convert(integer, ir.IndexType.get())


def _requested_sizes(op: ir.OpView) -> list[Size] | None:
    """The result's sizes, with -1 where neither its type nor the op's list of sizes gives one."""
    result, listed = unpack(op.result.type), producer(op.operands[1], "torch.prim.ListConstruct")
    if result is None or listed is None or unpack(op.operands[0].type) is None:
        return None
    return [
        _size(value) if known is None else known
        for known, value in zip(result[0], listed.operands, strict=True)
    ]


def _boundaries(shape: Sequence[int | None]) -> dict[int, int]:
    """For each count of elements that some first axes are known to span, how many axes those are."""
    found: dict[int, int] = {}
    count = 1
    for axes, size in enumerate(shape, 1):
        if size is None:
            break
        count *= size
        if size != 1 and any(later != 1 for later in shape[axes:]):
            found[count] = axes
    return found


def common_cuts(source: Shape, target: Shape) -> list[tuple[int, int]]:
    """Pairs (i, j), in order, such that `source[:i]` and `target[:j]` span the same elements."""
    left, right = _boundaries(source), _boundaries(target)
    found = {(left[count], right[count]) for count in left.keys() & right.keys()}
    left, right = _boundaries(source[::-1]), _boundaries(target[::-1])
    if None in source and None in target:
        found |= {
            (len(source) - left[count], len(target) - right[count]) for count in left.keys() & right.keys()
        }
    return [(0, 0), *sorted(found), (len(source), len(target))]


def reshape(value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    """`value` with these sizes, of which one may be -1."""
    source, element = shape_of(value), element_of(value)
    target = tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
    if 0 in target and -1 not in sizes:
        return builders.empty(sizes, element)
    if not source or not target:
        single = builders.collapse(builders.cast(value, tensor_type([1] * len(source), element)), [])
        return builders.expand(single, [[1] * len(target)])
    cuts = list(pairwise(common_cuts(source, target)))
    merged = builders.collapse(value, [range(i, end) for (i, _), (end, _) in cuts])
    groups = [list(sizes[j:end]) for (_, j), (_, end) in cuts]
    for axis, group in enumerate(groups):
        if -1 in group:
            total, others = (
                builders.size(merged, axis),
                builders.product([size for size in group if size != -1]),
            )
            if isinstance(others, int):
                group[group.index(-1)] = builders.affine_size(total, divisor=others)
            else:
                group[group.index(-1)] = arith.divsi(
                    builders.index(total), arith.maxsi(others, builders.index(1))
                )
    spans = [math.prod(group) if all(isinstance(size, int) for size in group) else None for group in groups]
    return builders.expand(builders.cast(merged, tensor_type(spans, element)), groups)


@replacement("torch.aten.view", "torch.aten.reshape", "torch.aten._unsafe_view")
def lower_view(op: ir.OpView) -> list[ir.Value] | Declined:
    if (sizes := _requested_sizes(op)) is None:
        return Declined("a rank or the list of sizes is unknown")
    return [reshape(to_builtin(op.operands[0]), sizes)]


@replacement("torch.aten.broadcast_to", "torch.aten.expand")
def lower_broadcast(op: ir.OpView) -> list[ir.Value] | Declined:
    if (sizes := _requested_sizes(op)) is None:
        return Declined("a rank or the list of sizes is unknown")
    value = to_builtin(op.operands[0])
    added = len(sizes) - value.type.rank
    stretched = added > 0
    for axis, size in enumerate(shape_of(value)):
        if size != 1 or sizes[added + axis] in (1, -1):
            sizes[added + axis] = builders.size(value, axis)
        else:
            stretched = True
    if not stretched:
        return [value]
    loops = builders.loops(len(sizes))
    output = (builders.empty(sizes, element_of(value)), loops)
    return [
        builders.generic(
            [builders.broadcast(value, loops)], [output], lambda x, _: x, parallel=len(sizes)
        ).result
    ]


PATTERNS = (lower_view, lower_broadcast)
