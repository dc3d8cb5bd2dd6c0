"""Keep activations channels-last from one convolution to the next.

    %a = quantir.conv %x, %w                         %a = quantir.conv %x, %w
    %nchw = linalg.transpose %a                      %b = quantir.pool %a
    %b = quantir.pool %nchw                  =>      %c = quantir.conv %b, %v
    %nhwc = linalg.transpose %b
    %c = quantir.conv %nhwc, %v

One walk over the function carries each convolution's outgoing transpose past the ops that read it, until it
cancels against the next one's or meets an op that needs the model's own layout. A quantir op says itself how
its attributes follow a change of layout. Pads, slices, concatenations and most reshapes are crossed too. No
value changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import tensor

from quantir import dialects
from quantir.graph.indexing import Gather
from quantir.ir import builders
from quantir.ir.constants import constant
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.slices import mixed_sizes, slice_bounds
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import element_of, shape_of, tensor_type
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import axes_of, contents, filler_of, groups_of
from quantir.passes.clean_up import clean_up
from quantir.passes.options import PipelineOptions
from quantir.shape_library.movement import placed

T = TypeVar("T")

_CONVOLUTIONS = ("quantir.conv", "quantir.int_conv")
_FORGET_LAYOUT = ("quantir.matmul", "quantir.int_matmul", "quantir.attention", "tensor.dim")


@dataclass(frozen=True)
class _Transposed:
    """A value of the model as `transpose(source, order)`, where `source` is in the layout to be kept."""

    source: ir.Value
    order: Sequence[int]

    def stored(self, items: Sequence[T]) -> list[T]:
        """Something that has an item for each axis, from the model's order of axes into the source's."""
        return list(placed(items, self.order))


class _Propagator:
    def __init__(self) -> None:
        self.channels_last: set[ir.Value] = set()
        self.pending: dict[ir.Value, _Transposed] = {}

    def visit(self, op: ir.OpView) -> None:
        if (name := name_of(op)) in _CONVOLUTIONS:
            self.channels_last.add(op.output)
            return
        if name == "quantir.int_matmul":
            self._reorder_features(op)
        reads = list(op.operands) if len(op.results) == 1 else []
        transposed = [self.pending[value] for value in reads if value in self.pending]
        if not transposed and self.channels_last.isdisjoint(reads):
            return
        with ir.InsertionPoint(op), op.location:
            if name == "linalg.transpose":
                self._visit_transpose(op.results[0], op.input, list(op.permutation))
            elif transposed:
                largest = max(transposed, key=lambda each: sum(size != 1 for size in each.source.type.shape))
                if (crossed := self._cross(op, largest)) is not None:
                    self._replace(op.results[0], crossed)
            elif name not in _FORGET_LAYOUT:
                self.channels_last.add(op.results[0])

    def _reorder_features(self, op: ir.OpView) -> None:
        """A layer that reads a flattened feature map takes it as it is stored, with its weight reordered."""
        flatten = producer(op.lhs, "tensor.collapse_shape")
        if flatten is None or (layout := self.pending.get(flatten.src)) is None:
            return
        *outer, features = groups_of(flatten)
        sizes, summed = shape_of(flatten.src)[features[0] :], int(op.transpose_rhs)
        weight = contents(op.rhs)
        if weight is None or weight.ndim != 2 or None in sizes:
            return
        zeros = [(1, 1, *shape_of(zero))[-2:] for zero in (op.lhs_zero_point, op.rhs_zero_point)]
        zeros_vary = zeros[0][1] != 1 or zeros[1][summed] != 1
        if zeros_vary or any(layout.order[i] != i for i in range(features[0])):
            return
        order = [axis - features[0] for axis in layout.stored(range(len(layout.order)))[features[0] :]]
        positions = np.arange(weight.shape[summed]).reshape(flatten.src.type.shape[features[0] :])
        with ir.InsertionPoint(op), op.location:
            op.operands[0] = builders.collapse(layout.source, [*outer, features])
            op.operands[1] = constant(weight.take(positions.transpose(order).ravel(), summed))

    def _visit_transpose(self, result: ir.Value, source: ir.Value, order: list[int]) -> None:
        if (inner := self.pending.get(source)) is not None:
            self._replace(result, _Transposed(inner.source, [inner.order[axis] for axis in order]))
        elif source in self.channels_last:
            self.pending[result] = _Transposed(source, order)

    def _replace(self, old: ir.Value, new: _Transposed) -> None:
        value = builders.cast(builders.transpose(new.source, new.order), old.type)
        old.replace_all_uses_with(value)
        self.channels_last.add(new.source)
        if list(new.order) != sorted(new.order):
            self.pending[value] = new

    def _in_layout(self, value: ir.Value, layout: _Transposed) -> ir.Value:
        """`value` with its axes in the order of the layout's source."""
        axes = layout.stored(range(len(layout.order)))
        if (inner := self.pending.get(value)) is not None:
            return builders.transpose(inner.source, [inner.order[axis] for axis in axes])
        return builders.transpose(value, axes)

    def _cross(self, op: ir.OpView, layout: _Transposed) -> _Transposed | None:
        """Rebuild `op` on the sources of its operands, if it can be."""
        if name_of(op) == "tensor.concat":
            pieces = [self._in_layout(operand, layout) for operand in op.operands]
            type_ = tensor_type(layout.stored(shape_of(op.result)), element_of(op.result))
            return _Transposed(tensor.concat(type_, layout.order[op.dim.value], pieces), layout.order)
        if (definition := dialects.definition_of(op)) is None:
            cross, first = _CROSS_VIEW.get(name_of(op)), self.pending.get(op.operands[0])
            return cross(op, first) if cross and first else None
        rank, (first, *others) = len(layout.order), op.operands
        if isinstance(definition, Gather) and (
            first not in self.pending or any(x.type.rank != 1 for x in others)
        ):
            return None
        if op.results[0].type.rank != rank or (relaid := definition.relaid(layout.order)) is None:
            return None
        operands = [self._in_layout(x, layout) if x.type.rank == rank else x for x in op.operands]
        return _Transposed(dialects.build(relaid, *operands), layout.order)


def _cross_pad(pad: ir.OpView, layout: _Transposed) -> _Transposed | None:
    low, high = (layout.stored(mixed_sizes(pad, side)) for side in ("low", "high"))
    amounts = [[amount for amount in side if isinstance(amount, int)] for side in (low, high)]
    if amounts != [low, high] or (number := filler_of(pad)) is None:
        return None
    filler = builders.scalar(number.item(), element_of(layout.source))
    return _Transposed(builders.pad(layout.source, amounts[0], amounts[1], filler), layout.order)


def _cross_slice(cut: ir.OpView, layout: _Transposed) -> _Transposed | None:
    if cut.result.type.rank != len(layout.order):
        return None
    offsets, sizes, strides = map(layout.stored, slice_bounds(cut))
    return _Transposed(builders.extract_slice(layout.source, offsets, sizes, strides), layout.order)


def _cross_cast(cast: ir.OpView, layout: _Transposed) -> _Transposed:
    type_ = tensor_type(layout.stored(shape_of(cast.result)), element_of(layout.source))
    return _Transposed(builders.cast(layout.source, type_), layout.order)


def _cross_expand(expand: ir.OpView, layout: _Transposed) -> _Transposed:
    sizes, groups = mixed_sizes(expand, "output_shape"), layout.stored(groups_of(expand))
    axes = [axis for group in groups for axis in group]
    expanded = builders.expand(layout.source, [[sizes[axis] for axis in group] for group in groups])
    return _Transposed(expanded, [axes.index(axis) for axis in range(len(axes))])


def _cross_collapse(collapse: ir.OpView, layout: _Transposed) -> _Transposed | None:
    """Axes can be merged where they are stored side by side and in order. Unit axes may be anywhere."""
    shape, groups = shape_of(layout.source), groups_of(collapse)
    merged = [[layout.order[axis] for axis in group] for group in groups]
    real = [[axis for axis in group if shape[axis] != 1] or group[:1] for group in merged]
    in_order = sorted(real)
    kept = [axis for group in in_order for axis in group]
    if not groups or kept != sorted(kept):
        return None
    collapsed = builders.collapse(
        layout.source, parameters.runs([group[0] for group in in_order], len(shape))
    )
    return _Transposed(collapsed, [in_order.index(group) for group in real])


_CROSS_VIEW = {
    "tensor.cast": _cross_cast,
    "tensor.collapse_shape": _cross_collapse,
    "tensor.expand_shape": _cross_expand,
    "tensor.extract_slice": _cross_slice,
    "tensor.pad": _cross_pad,
}


@replacement("linalg.transpose")
def reshape_for_transpose(op: ir.OpView) -> list[ir.Value] | Declined:
    """The two layouts of a 1x1 feature map, or of one with a single channel, are the same in memory."""
    source, order = op.operands[0], list(op.attributes["permutation"])
    moved = [axis for axis in order if shape_of(source)[axis] != 1]
    if not moved or moved != sorted(moved):
        return Declined("the elements change places")
    return [parameters.arranged(source, axes_of(op), len(order))]


def propagate_layout(module: ir.Module, options: PipelineOptions) -> None:
    if not walk(module, *_CONVOLUTIONS):
        return
    propagator = _Propagator()
    for op in walk(module):
        propagator.visit(op)
    apply_patterns(module, [reshape_for_transpose])
    clean_up(module, options)
