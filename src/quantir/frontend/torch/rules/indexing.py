"""Reading and writing at positions that tensors hold. A position out of bounds is an error at run time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.rules.creation import full
from quantir.frontend.torch.rules.selection import flat_nonzero
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, same
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import movement
from quantir.graph.indexing import INDEXED, OUT_OF_BOUNDS
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Indexing")

_MASKS = (torch.bool, torch.uint8)


@rules("aten.embedding")
def embedding(t: Tracer, table: Tensor, positions: Tensor, *_training_options: Any) -> Tensor:
    return table.index_select(0, positions.reshape(-1)).reshape(*positions.shape, *table.shape[1:])


@rules("aten.index_select")
def index_select(t: Tracer, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    if not x.ndim:
        return x.reshape(1).index_select(0, positions).reshape(())
    axis, positions = axis % x.ndim, positions.reshape(-1).long()
    result = t.build(
        [*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]], movement.take, x, positions, axis
    )
    return _checked(t, result, x, axis, positions, trailing=x.ndim - 1 - axis)


@rules("aten.gather")
def gather(t: Tracer, x: Tensor, axis: int, positions: Tensor, _sparse_gradient: bool) -> Tensor:
    if not x.ndim or not positions.ndim or same(positions.numel(), 0):
        return x.reshape(-1).index_select(0, positions.reshape(-1)).reshape(positions.shape)
    positions = positions.long()
    return _checked(
        t, t.build(positions.shape, movement.take_along, x, positions, axis % x.ndim), x, axis, positions
    )


def _checked(t: Tracer, result: Tensor, x: Tensor, axis: int, positions: Tensor, trailing: int = 0) -> Tensor:
    """MLIR folds a read from a tensor of equal elements, bounds check and all. So another read checks it."""
    if (fill := t.fill(x)) is None or t.fill(positions) == 0:
        return result
    inside = asserted(t, (positions >= 0) & (positions < x.shape[axis]))
    return result.masked_fill(~inside.reshape((*positions.shape, *[1] * trailing)), not fill)


def asserted(t: Tracer, condition: Tensor) -> Tensor:
    """`condition`, read in such a way that a false element is an index out of bounds."""
    probes = torch.where(condition, 0, OUT_OF_BOUNDS)
    return t.constant([True, False]).index_select(0, probes.reshape(-1)).reshape(condition.shape)


@rules.each("index_add index_copy max_unpool2d max_unpool3d")
def without_negative_positions(op: OpOverload, t: Tracer, *arguments: Any) -> Tensor:
    """Their decompositions would count a negative position from the end, where eager mode rejects it."""
    at = 1 if "unpool" in op.name() else 2
    positions = torch.where(arguments[at] < 0, OUT_OF_BOUNDS, arguments[at].long())
    return t.decompose(op, [*arguments[:at], positions, *arguments[at + 1 :]])


@rules("aten.index_fill.int_Scalar", "aten.index_fill.int_Tensor")
def index_fill(t: Tracer, x: Tensor, axis: int, positions: Tensor, value: Any) -> Tensor:
    indices = [*[None] * (axis % max(x.ndim, 1)), positions]
    return index_put(t, torch.atleast_1d(x), indices, full(t, [], value, x.dtype), False).reshape(x.shape)


def _positions(t: Tracer, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices with each mask replaced by the positions that it selects."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            result.append(index if index is None else index.long())
        elif t.data(index) is None:
            result += index.nonzero().unbind(1)
        else:
            with t.folding():
                result += index.nonzero().unbind(1)
    return result


def _flat_index(t: Tracer, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, list[int], int]:
    """Several index tensors as one, into the indexed axes merged in order.

    Also gives those axes, and where NumPy's rule puts the index's axes in the result. A position that is
    out of bounds on any axis comes out negative, so that it stays out of bounds.
    """
    *skipped, mask = indices
    if (
        all(index is None for index in skipped)
        and mask is not None
        and mask.dtype in _MASKS
        and t.data(mask) is None
    ):
        return flat_nonzero(t, mask), [len(skipped) + axis for axis in range(mask.ndim)], len(skipped)
    present = {axis: index for axis, index in enumerate(_positions(t, indices)) if index is not None}
    flat, inside = torch.zeros((), dtype=torch.int64), torch.ones((), dtype=torch.bool)
    for axis, index in present.items():
        size = x.shape[axis]
        index = torch.where(index < 0, index + size, index)
        if len(present) == 1:
            return index, [axis], axis
        flat, inside = flat * size + index, inside & (index >= 0) & (index < size)
    axes = list(present)
    return torch.where(inside, flat, OUT_OF_BOUNDS), axes, axes[0] if axes[-1] - axes[0] < len(axes) else 0


def _order(x: Tensor, axes: list[int], place: int) -> list[int]:
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return [*others[:place], *axes, *others[place:]]


@rules("aten.index.Tensor", "aten._unsafe_index.Tensor")
def index(t: Tracer, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    flat, axes, place = _flat_index(t, x, indices)
    merged = x.permute(_order(x, axes, place)).flatten(place, place + len(axes) - 1)
    picked = merged.index_select(place, flat.reshape(-1))
    return picked.reshape((*merged.shape[:place], *flat.shape, *merged.shape[place + 1 :]))


def _put_on_several_axes(t: Tracer, x: Tensor, indices: dict[int, Tensor], values: Tensor) -> Tensor:
    """For indices whose axes come first in `values`. `x` is not transposed, so it may be updated in place."""
    wrapped = [torch.where(at < 0, at.long() + x.shape[axis], at.long()) for axis, at in indices.items()]
    positions = torch.broadcast_tensors(*wrapped)
    whole, rank = [axis for axis in range(x.ndim) if axis not in indices], positions[0].ndim
    shape = (*positions[0].shape, *(x.shape[axis] for axis in whole))
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    follows = [INDEXED if axis in indices else rank + whole.index(axis) for axis in range(x.ndim)]
    return t.build(x.shape, movement.scatter, x, values, positions, follows, "")


@rules("aten.index_put", "aten._unsafe_index_put")
def index_put(t: Tracer, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    values, mask = values.to(x.dtype), indices[-1]
    if (
        mask is not None
        and mask.dtype in _MASKS
        and all(i is None for i in indices[:-1])
        and same(values.numel(), 1)
    ):
        mask = mask.bool().reshape(*mask.shape, *[1] * (x.ndim - len(indices) + 1 - mask.ndim))
        return torch.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    is_in_front = 0 in given or len(given) <= max(given) - min(given)
    if (
        len(given) > 1
        and is_in_front
        and not accumulate
        and all(i.dtype not in _MASKS for i in given.values())
    ):
        return _put_on_several_axes(t, x, given, values)
    flat, axes, place = _flat_index(t, x, indices)
    order = _order(x, axes, place)
    moved = x.permute(order)
    merged = moved.flatten(place, place + len(axes) - 1)
    before, after = merged.shape[:place], merged.shape[place + 1 :]
    shape = (*before, *flat.shape, *after)
    values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    values = values.reshape(*before, flat.numel(), *after)
    positions = flat.reshape(-1, *[1] * len(after)).expand(values.shape)
    written = (
        merged.scatter_add(place, positions, values)
        if accumulate
        else merged.scatter(place, positions, values)
    )
    return written.reshape(moved.shape).permute([order.index(axis) for axis in range(x.ndim)])


@rules("aten.one_hot")
def one_hot(t: Tracer, positions: Tensor, count: Size) -> Tensor:
    classes = torch.arange(t.size(positions.max() + 1, "classes") if same(count, -1) else count)
    checked = classes.index_select(0, positions.reshape(-1)).reshape(positions.shape)
    return (checked[..., None] == classes).long()


@rules("aten.masked_scatter")
def masked_scatter(t: Tracer, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    padded = torch.cat([source.new_zeros(1), source.reshape(-1)])
    return torch.where(mask, padded.index_select(0, mask.reshape(-1).cumsum(0)).reshape(x.shape), x)


@rules("aten.take")
def take(t: Tracer, x: Tensor, positions: Tensor) -> Tensor:
    return index(t, x.reshape(-1), [positions])


@rules("aten.put")
def put(t: Tracer, x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return index_put(t, x.reshape(-1), [positions.reshape(-1)], source.reshape(-1), accumulate).reshape(
        x.shape
    )


@rules("aten.diagonal_scatter")
def diagonal_scatter(t: Tracer, x: Tensor, source: Tensor, *diagonal: int) -> Tensor:
    positions = torch.arange(x.numel()).reshape(x.shape).diagonal(*diagonal)
    return index_put(t, x.reshape(-1), [positions], source, False).reshape(x.shape)
