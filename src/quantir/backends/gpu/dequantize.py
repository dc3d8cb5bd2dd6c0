"""Dequantizing a weight inside the matmul that reads it, so that no buffer holds it in floats.

    weight = generic (n, k) { sitofp(codes[n, k]) * scales[n, k floordiv 32] }
    result = generic (m, n, k) { total + x[m, k] * weight[n, k] }

becomes

    result = generic (m, n, g, k) { total + x[m, g, k] * (sitofp(codes[n, g, k]) * scales[n, g]) }

This applies to an operand that elementwise ops and views compute from constants alone, some of which are
narrower than it. The scalar ops are copied as they are and get their fences later, so the weight keeps its
bits. The sum is split at the groups, in its own order, so that each group's scale is read once.

A convolution is left as it is. It gets a thread for each result, so it would dequantize for every pixel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import affine

from quantir.backends.gpu.dispatches import drop_broadcast_axes
from quantir.backends.gpu.nests import captured, view_chain
from quantir.backends.gpu.scalars import DEQUANTIZES
from quantir.backends.gpu.structured import Structured, kernels
from quantir.ir import builders
from quantir.ir.builders import Access
from quantir.ir.rewriting import replace_op
from quantir.ir.slices import kept_axes
from quantir.ir.traversal import has_uses, name_of, producer, terminator
from quantir.ir.types import element_of, is_float
from quantir.passes.analysis.movement import groups_of
from quantir.passes.lowering import CONTRACTION

_DEEPEST = 12
"""How many ops may lie between a constant and the matmul."""

Position = Sequence[ir.AffineExpr]
"""Expressions of the matmul's loops."""


@dataclass(frozen=True, eq=False)
class _Read:
    """The element of a tensor that is in memory."""

    tensor: ir.Value
    at: Position


@dataclass(frozen=True)
class _Computed:
    """What the body of `kernel` yields for these values of its loops and arguments."""

    kernel: Structured
    loops: Position
    arguments: Sequence[_Read | _Computed]


def _reads(element: _Read | _Computed) -> Iterator[_Read]:
    if isinstance(element, _Read):
        yield element
    else:
        for argument in element.arguments:
            yield from _reads(argument)


def _substituted(indices: Position, loops: Position, count: int) -> Position:
    """`indices`, with `loops` for their variables. Only a map's results have the class of their kind."""
    substitution = ir.AffineMap.get(count, 0, list(loops))
    return list(ir.AffineMap.get(count, 0, [index.compose(substitution) for index in indices]).results)


def _is_constant(value: ir.Value) -> bool:
    return producer(view_chain(value)[-1], "arith.constant") is not None


def _behind_view(view: ir.OpView, at: Position) -> Position:
    """Where the source of a static view has the element that the view has `at`."""
    zero, source, result = ir.AffineConstantExpr.get(0), view.operands[0].type.shape, view.result.type.shape
    position = [zero] * len(source)
    if name_of(view) == "tensor.extract_slice":
        for axis, index in zip(kept_axes(view, view.result), at, strict=True):
            position[axis] = index * view.static_strides[axis]
        return [index + offset for index, offset in zip(position, view.static_offsets, strict=True)]
    for merged, group in enumerate(groups_of(view)):
        is_split = name_of(view) == "tensor.expand_shape"
        shape = result if is_split else source
        axes = [axis for axis in group if shape[axis] != 1]
        for axis in axes:
            stride = math.prod(shape[axis + 1 : group[-1] + 1])
            if is_split:
                position[merged] = position[merged] + at[axis] * stride
            else:
                index = ir.AffineExpr.get_floor_div(at[merged], stride)
                position[axis] = index if axis == axes[0] else index % shape[axis]
    return position


def _traced(value: ir.Value, at: Position, count: int, depth: int = _DEEPEST) -> _Read | _Computed | None:
    """How constants alone give an element of `value`, in a matmul of `count` loops."""
    op = producer(value)
    if op is None or not depth or not value.type.has_static_shape:
        return None
    if _is_constant(value):
        return _Read(value, at)
    if name_of(op) in ("tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice"):
        is_static = len(op.operands) == 1 and op.operands[0].type.has_static_shape
        return _traced(op.operands[0], _behind_view(op, at), count, depth - 1) if is_static else None
    kernel = Structured.of(op)
    if kernel is None or kernel.reductions or len(op.results) != 1 or (axes := kernel.axes(-1)) is None:
        return None
    has_loops = any(len(inner.regions) for inner in kernel.body.operations)
    if has_loops or has_uses(kernel.body.arguments[-1]) or not all(map(_is_constant, captured(op))):
        return None
    loops = [at[axes.index(loop)] for loop in range(kernel.loop_count)]
    arguments = []
    for operand, indices in zip(kernel.inputs, kernel.indices, strict=False):
        if not isinstance(operand.type, ir.RankedTensorType):
            return None
        argument = _traced(operand, _substituted(indices, loops, count), count, depth - 1)
        if argument is None:
            return None
        arguments.append(argument)
    return _Computed(kernel, loops, arguments)


def _step(kernel: Structured, side: int) -> _Computed | None:
    """One step of a matmul's sum, if its operand on this side is widened from constants.

    The weight's own loops come just before the sum, since threads are spread along the last of them.
    """
    count, own = kernel.loop_count, kernel.loops_of(side) - kernel.loops_of(1 - side)
    order = [*sorted(range(count - 1), key=own.__contains__), count - 1]
    loops = [ir.AffineDimExpr.get(order.index(loop)) for loop in range(count)]
    positions = [_substituted(indices, loops, count) for indices in kernel.indices]
    weight, width = (
        _traced(kernel.inputs[side], positions[side], count),
        element_of(kernel.inputs[side]).width,
    )
    if not isinstance(weight, _Computed):
        return None
    if all(getattr(element_of(read.tensor), "width", width) >= width for read in _reads(weight) if read.at):
        return None
    arguments: list[_Read | _Computed] = [*map(_Read, kernel.operands, positions)]
    arguments[side] = weight
    return _Computed(kernel, loops, arguments)


@dataclass(frozen=True)
class _Loops:
    """The new loops. With a `group`, the last of the `count` old ones is split into runs of that length."""

    count: int
    group: int | None

    @staticmethod
    def of(kernel: Structured, reads: Sequence[_Read]) -> _Loops:
        k, extent = builders.loops(kernel.loop_count)[-1], kernel.extents[-1] or 0
        groups = [
            index.rhs.value
            for read in reads
            for index in read.at
            if isinstance(index, ir.AffineFloorDivExpr) and index.lhs == k
        ]
        group = math.gcd(*groups)
        return _Loops(kernel.loop_count, group if 1 < group < extent and extent % group == 0 else None)

    @property
    def new_count(self) -> int:
        return self.count + bool(self.group)

    def index(self, old: ir.AffineExpr) -> ir.AffineExpr:
        if self.group is None:
            return old
        *others, k, within = builders.loops(self.new_count)
        if old == ir.AffineExpr.get_floor_div(k, self.group):
            return k
        if old == k % self.group:
            return within
        return _substituted([old], [*others, k * self.group + within], self.new_count)[0]

    def access(self, read: _Read) -> Access:
        """An axis that the split loop indexes is split too."""
        if self.group is None:
            return read.tensor, read.at
        *_, k, within = builders.loops(self.new_count)
        sizes, indices = [], []
        for index, size in zip(read.at, builders.sizes(read.tensor), strict=True):
            sizes.append(
                [builders.affine_size(size, divisor=self.group), self.group] if index == k else [size]
            )
            indices += [k, within] if index == k else [self.index(index)]
        return builders.expand(read.tensor, sizes), indices

    def value(self, index: ir.AffineExpr) -> ir.Value:
        """Inside the new body, the value of an expression of the new loops."""
        counters = [*map(builders.loop_index, range(self.new_count))]
        return affine.apply(ir.AffineMap.get(self.new_count, 0, [index]), counters)


def _is_plain(access: Access) -> bool:
    return not any(isinstance(index, ir.AffineBinaryExpr) for index in access[1])


def _evaluated(element: _Read | _Computed, loaded: dict[_Read, ir.Value], loops: _Loops) -> ir.Value:
    if isinstance(element, _Read):
        return loaded[element]
    arguments = [_evaluated(argument, loaded, loops) for argument in element.arguments]
    values = dict(zip(element.kernel.body.arguments, arguments, strict=False))
    for inner in list(element.kernel.body.operations)[:-1]:
        if name_of(inner) == "linalg.index":
            values[inner.result] = loops.value(loops.index(element.loops[inner.attributes["dim"].value]))
        else:
            builders.copy_op(inner, values)
    result = terminator(element.kernel.op).operands[0]
    return values.get(result, result)


def _is_float_matmul(kernel: Structured) -> bool:
    """Whether the last loop alone is summed, over two operands that have no windows."""
    if CONTRACTION not in kernel.op.attributes or not is_float(kernel.op.result) or 0 in kernel.extents:
        return False
    k = kernel.loop_count - 1
    return (
        kernel.reductions == [k]
        and len(kernel.inputs) == 2
        and all(k in (kernel.axes(side) or ()) for side in (0, 1))
    )


def _fused(op: ir.OpView) -> list[ir.Value] | None:
    kernel = Structured(op)
    if (step := _step(kernel, 1) or _step(kernel, 0)) is None:
        return None
    *reads, total = _reads(step)
    loops = _Loops.of(kernel, reads)
    accesses = {read: loops.access(read) for read in reads}
    inputs = {read: access for read, access in accesses.items() if _is_plain(access)}

    def body(*arguments: ir.Value) -> ir.Value:
        loaded = dict(zip([*inputs, total], arguments, strict=True))
        for read, (tensor, indices) in accesses.items():
            if read not in inputs:
                loaded[read] = builders.extract(tensor, [*map(loops.value, indices)])
        return _evaluated(step, loaded, loops)

    parallel, outputs = kernel.loop_count - 1, [(total.tensor, total.at)]
    fused = builders.generic(
        [*inputs.values()], outputs, body, parallel=parallel, reductions=loops.new_count - parallel
    )
    fused.attributes[CONTRACTION] = op.attributes[CONTRACTION]
    fused.attributes[DEQUANTIZES] = ir.UnitAttr.get()
    drop_broadcast_axes(Structured(fused))
    return [fused.result]


def dequantize_in_matmuls(function: ir.OpView) -> None:
    """The ops that widened each weight are left for dead code elimination."""
    for kernel in filter(_is_float_matmul, kernels(function)):
        replace_op(kernel.op, _fused)
