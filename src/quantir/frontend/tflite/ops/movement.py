"""Ops that make, rearrange or pick elements. They copy codes as they are."""

from __future__ import annotations

from typing import Any

import numpy as np

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import OnnxBuilder
from quantir.frontend.tflite.node import Converter, Node, by_parts
from quantir.graph import Builder, Value
from quantir.graph import movement as move
from quantir.graph.casts import cast
from quantir.graph.indexing import INDEXED, Gather
from quantir.graph.quantization import quantize
from quantir.graph.selection import nonzero
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import Extent, product

_END = 2**62


def _inputs(node: Node) -> list[Value]:
    return [node[index] for index in range(len(node.inputs))]


def _axis(g: Builder, value: Value, rank: int) -> int:
    (axis,) = g.integers(value, "axis")
    return axis_in(axis, rank)


def _pairs(g: Builder, value: Value) -> tuple[list[Extent], list[Extent]]:
    """The two columns of a tensor of paddings."""
    amounts = g.extents(g.reshape(value, [value.count]))
    for amount in amounts:
        g.require_at_most(0, amount, "an amount is negative")
    return amounts[::2], amounts[1::2]


def _zero(g: Builder, node: Node) -> Value:
    return g.constant(node.result.affine.zero_point if node.result.is_quantized else 0, node[0].dtype)


def _reshape(g: OnnxBuilder, node: Node) -> Value:
    """A constant target keeps the batch that `dims` has changed, where it names the batch of the file."""
    x, given, stated = node[0], node.optional(1), node.get("newShape") or []
    is_given = given is not None and given.rank == 1 and given.dtype == np.int32
    target: list[Any] = g.extents(given) if given and is_given else [] if stated == [0] else list(stated)
    if target and x.rank and node.context.batches.get(x.shape[0]) == target[0]:
        target[0] = x.shape[0]
    return g.op("Reshape", x, g.holding(target), allowzero=1)


def _squeeze(g: Builder, node: Node) -> Value:
    x = node[0]
    return move.squeeze(g, x, node.get("squeezeDims") or [i for i, size in enumerate(x.shape) if size == 1])


def _expand_dims(g: Builder, node: Node) -> Value:
    return move.unsqueeze(g, node[0], [_axis(g, node[1], node[0].rank + 1)])


def _transpose(g: Builder, node: Node) -> Value:
    return move.transpose(g, node[0], [axis_in(axis, node[0].rank) for axis in g.integers(node[1], "order")])


def _concatenate(g: Builder, node: Node) -> Value:
    """Only uint8 codes may have other scales than the result. They are rescaled in float32."""
    pieces = _inputs(node)
    for index, piece in enumerate(pieces if node.result.is_quantized else []):
        source, target = node.tensor(index).affine, node.result.affine
        if source == target:
            continue
        if piece.dtype != np.uint8:
            raise InvalidModelError(f"its input {index} must have the scale and zero point of its output")
        ratio = source.scale * (1 / target.scale)
        steps = cast(g, piece, np.float32) * float(ratio) + float(-source.zero_point * ratio)
        parameters = g.constant(1, np.float32), g.constant(target.zero_point, np.uint8)
        pieces[index] = quantize(g, steps, *parameters, Scheme("u8", rounding="half_away"))
    return move.concatenate(g, pieces, node.get("axis", 0))


def _pack(g: Builder, node: Node) -> Value:
    node.choice("valuesCount", len(node.inputs))
    return move.stack(g, _inputs(node), node.get("axis", 0))


def _unpack(g: Builder, node: Node) -> list[Value]:
    x, count = node[0], node.choice("num", len(node.operator.outputs))
    axis = axis_in(node.get("axis", 0), x.rank)
    return [move.squeeze(g, part, [axis]) for part in move.split(g, x, axis, [1] * count)]


def _split(g: Builder, node: Node) -> list[Value]:
    x, count = node[1], node.choice("numSplits", len(node.operator.outputs))
    axis = _axis(g, node[0], x.rank)
    return move.split(g, x, axis, [x.shape[axis] // count] * count)


def _split_by_sizes(g: Builder, node: Node) -> list[Value]:
    node.choice("numSplits", len(node.operator.outputs))
    x, sizes = node[0], g.extents(node[1])
    axis = _axis(g, node[2], x.rank)
    return move.split(g, x, axis, [x.shape[axis] - 1 - sum(sizes) if size == -1 else size for size in sizes])


def _pad(g: Builder, node: Node) -> Value:
    return move.extend(g, node[0], *_pairs(g, node[1]), node.optional(2) or _zero(g, node))


def _mirror_pad(g: Builder, node: Node) -> Value:
    """Mode 0 does not repeat the edge, and mode 1 does."""
    x, skipped = node[0], 1 - node.choice("mode", 0, 1)
    for axis, (size, before, after) in enumerate(zip(x.shape, *_pairs(g, node[1]), strict=True)):
        for amount in (before, after):
            g.require_at_most(amount + skipped * (amount != 0), size, "it pads by more than it can mirror")
        ends = [
            move.narrow(g, x, axis, *part, -1)
            for part in ((before + skipped - 1, before), (size - 1 - skipped, after))
        ]
        x = move.concatenate(g, [ends[0], x, ends[1]], axis)
    return x


def _slice(g: Builder, node: Node) -> Value:
    x = node[0]
    for axis, (size, start, length) in enumerate(
        zip(x.shape, *map(g.extents, (node[1], node[2])), strict=True)
    ):
        length = size - start if length == -1 else length
        for low, high in ((0, start), (0, length), (start + length, size)):
            g.require_at_most(low, high, f"its slice lies outside axis {axis}")
        x = move.narrow(g, x, axis, start, length)
    return x


def _strided_slice(g: OnnxBuilder, node: Node) -> Value:
    """As Python's indexing. Bit i of each mask is about entry i of the begins, ends and strides."""
    x, axis = node[0], 0
    entries = list(zip(g.extents(node[1]), g.extents(node[2]), g.integers(node[3], "strides"), strict=True))
    masks = [node.get(f"{name}Mask", 0) for name in ("ellipsis", "newAxis", "shrinkAxis", "begin", "end")]
    is_length = node.get("offset")
    for i, (begin, end, stride) in enumerate(entries):
        is_ellipsis, is_new, shrinks, from_start, to_end = (mask >> i & 1 for mask in masks)
        if is_ellipsis:
            axis = x.rank - sum(not masks[1] >> later & 1 for later in range(i + 1, len(entries)))
        elif is_new:
            x, axis = move.unsqueeze(g, x, [axis]), axis + 1
        elif shrinks:
            x = g.op("Gather", x, g.holding(0 if from_start else begin), axis=axis)
        else:
            far = _END if stride > 0 else -_END
            bounds = -far if from_start else begin, far if to_end else begin + end if is_length else end
            x, axis = g.op("Slice", x, *(g.holding([n]) for n in (*bounds, axis, stride))), axis + 1
    return x


def _gather(g: Builder, node: Node) -> Value:
    x, indices = node[0], node[1]
    axis, batch = axis_in(node.get("axis", 0), x.rank), node.get("batchDims", 0)
    batch += indices.rank * (batch < 0)
    if not 0 <= batch <= min(axis, indices.rank):
        raise ShapeError(f"it cannot have {batch} batch axes before the axis {axis}")
    if not batch:
        return move.take(g, x, indices, axis)
    indices = move.unsqueeze(g, indices, range(batch, axis))
    indices = g.broadcast(indices, (*x.shape[:axis], *indices.shape[axis:]))
    after = range(indices.rank, indices.rank + x.rank - axis - 1)
    return g.apply(Gather((*range(axis), INDEXED, *after), 0), x, indices)


def _blocks_to_depth(g: Builder, node: Node) -> Value:
    (batch, height, width, channels), n = node[0].shape, node.need("blockSize")
    blocks = g.reshape(node[0], [batch, height // n, n, width // n, n * channels])
    return g.reshape(move.move_axis(g, blocks, 2, 3), [batch, height // n, width // n, n * n * channels])


def _space_to_batch(g: Builder, node: Node) -> Value:
    block, (low, high) = g.integers(node[1], "block"), _pairs(g, node[2])
    batch, *sizes, channels = (
        x := move.extend(g, node[0], [0, *low, 0], [0, *high, 0], _zero(g, node))
    ).shape
    x = g.reshape(
        x, [batch, *(m for size, n in zip(sizes, block, strict=True) for m in (size // n, n)), channels]
    )
    x = move.transpose(g, x, [*range(2, x.rank - 1, 2), 0, *range(1, x.rank, 2)])
    return g.reshape(x, [product([*block, batch]), *x.shape[len(block) + 1 :]])


def _batch_to_space(g: Builder, node: Node) -> Value:
    block, (batch, *sizes, channels) = g.integers(node[1], "block"), node[0].shape
    rank, batch = len(block), batch // product([*block])
    x = g.reshape(node[0], [*block, batch, *sizes, channels])
    x = move.transpose(g, x, [rank, *(axis for i in range(rank) for axis in (rank + 1 + i, i)), x.rank - 1])
    x = g.reshape(x, [batch, *(size * n for size, n in zip(sizes, block, strict=True)), channels])
    for axis, (before, after) in enumerate(zip(*_pairs(g, node[2]), strict=True), 1):
        g.require_at_most(before + after, x.shape[axis], f"it crops more than all of {show(x.shape)}")
        x = move.narrow(g, x, axis, before, x.shape[axis] - before - after)
    return x


def _sizes(g: Builder, value: Value) -> list[Extent]:
    sizes = g.extents(value)
    for size in sizes:
        g.require_at_most(0, size, "a size is negative")
    return sizes


def _one_hot(g: Builder, node: Node) -> Value:
    (depth,), axis = _sizes(g, node[1]), axis_in(node.get("axis", 0), node[0].rank + 1)
    classes = move.along(g, cast(g, g.iota(depth), node[0].dtype), axis, node[0].rank + 1)
    return g.where(
        move.unsqueeze(g, node[0], [axis]).equals(classes), *(g.reshape(node[i], []) for i in (2, 3))
    )


def _shape(g: Builder, node: Node) -> Value:
    node.ignore("outType")  # The tensor says it.
    return g.holding(node[0].shape, node.result.dtype)


CONVERTERS: dict[str, Converter] = {
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "BROADCAST_ARGS": lambda g, node: g.holding(
        g.common_shape(*(tuple(_sizes(g, x)) for x in _inputs(node))), node[0].dtype
    ),
    "BROADCAST_TO": lambda g, node: g.broadcast(node[0], _sizes(g, node[1])),
    "CONCATENATION": _concatenate,
    "DEPTH_TO_SPACE": lambda g, node: move.move_axis(
        g, g.op("DepthToSpace", move.move_axis(g, node[0], 3, 1), blocksize=node.need("blockSize")), 1, 3
    ),
    "EXPAND_DIMS": by_parts(_expand_dims),
    "FILL": lambda g, node: g.broadcast(g.reshape(node[1], []), _sizes(g, node[0])),
    "GATHER": _gather,
    "GATHER_ND": lambda g, node: g.op("GatherND", node[0], cast(g, node[1], np.int64)),
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": _one_hot,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": lambda g, node: g.op("Range", *_inputs(node)),
    "RANK": lambda g, node: g.constant(node[0].rank, np.int32),
    "RESHAPE": by_parts(_reshape),
    "REVERSE_V2": lambda g, node: move.reverse(g, node[0], g.integers(node[1], "axes")),
    "SHAPE": _shape,
    "SLICE": by_parts(_slice),
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": _blocks_to_depth,
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": by_parts(_squeeze),
    "STRIDED_SLICE": by_parts(_strided_slice),
    "TILE": lambda g, node: move.tile(g, node[0], g.extents(node[1])),
    "TRANSPOSE": by_parts(_transpose),
    "UNPACK": _unpack,
    "WHERE": lambda g, node: move.move_axis(g, nonzero(g, node[0]), 0, 1),
    "ZEROS_LIKE": lambda g, node: g.broadcast(g.constant(0, node[0].dtype), node[0].shape),
}
