"""Ops that rearrange elements. They come down to view, permute, expand, slice, cat and pad."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantir.errors import UnsupportedError
from quantir.frontend.torch.dtypes import as_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size, depends_on_values, is_negative, same, same_shape
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Builder, movement
from quantir.shape_library.symbolic import maximum

aten = torch.ops.aten
rules = Rules("Data movement")

_PADDING_MODES = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


@rules("aten.alias", "aten.clone", "aten.contiguous", "aten.detach", "aten.detach_", "aten.lift_fresh")
@rules("aten.lift_fresh_copy", "aten.resolve_conj", "aten.resolve_neg", "prims.view_of")
def identity(t: Tracer, x: Tensor, *_: Any) -> Tensor:
    return x


@rules("aten.copy")
def copy(t: Tracer, target: Tensor, source: Tensor, _non_blocking: bool) -> Tensor:
    return source.to(target.dtype).expand(target.shape)


@rules("aten.view", "aten.reshape", "aten._unsafe_view", "aten._reshape_alias")
def reshape(t: Tracer, x: Tensor, shape: list[Size], *_: Any) -> Tensor:
    if any(same(size, -1) for size in shape):
        rest = math.prod(size for size in shape if not same(size, -1))
        shape = [x.numel() // rest if same(size, -1) else size for size in shape]
    if same_shape(x.shape, shape):
        return x
    if same(x.numel(), 0):
        return x.new_zeros(shape)
    t.symbols.require(x.numel() == math.prod(shape))
    return t.build(shape, Builder.reshape, x, shape)


@rules("aten.flatten.using_ints")
def flatten(t: Tracer, x: Tensor, first: int, last: int) -> Tensor:
    first, last = (axis % max(x.ndim, 1) for axis in (first, last))
    return x.reshape(*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :])


@rules("aten.unflatten.int")
def unflatten(t: Tracer, x: Tensor, axis: int, sizes: list[Size]) -> Tensor:
    rest = math.prod(size for size in sizes if not same(size, -1))
    sizes = [x.shape[axis] // rest if same(size, -1) else size for size in sizes]
    return x.reshape(*x.shape[: axis % x.ndim], *sizes, *x.shape[axis % x.ndim + 1 :])


@rules("aten.unsqueeze")
def unsqueeze(t: Tracer, x: Tensor, axis: int) -> Tensor:
    axis %= x.ndim + 1
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


@rules("aten.squeeze", "aten.squeeze.dim", "aten.squeeze.dims", "prims.squeeze")
def squeeze(t: Tracer, x: Tensor, axes: int | list[int] | None = None) -> Tensor:
    """A dynamic axis stays, so it must not turn out to have size 1."""
    chosen = range(x.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = [axis % x.ndim for axis in chosen if x.ndim]
    for axis in chosen:
        if not same(x.shape[axis], 1):
            t.symbols.require(x.shape[axis] != 1)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in chosen or not same(size, 1)])


@rules("aten.permute", "prims.transpose")
def permute(t: Tracer, x: Tensor, order: list[int]) -> Tensor:
    order = [axis % x.ndim for axis in order]
    if order == sorted(order):
        return x
    return t.build([x.shape[axis] for axis in order], movement.transpose, x, order)


@rules("aten.transpose.int", "aten.t")
def transpose(t: Tracer, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@rules("aten.expand")
def expand(t: Tracer, x: Tensor, shape: list[Size], _implicit: bool) -> Tensor:
    """Only an axis whose size is 1 in every call is stretched."""
    x = x.reshape(*[1] * (len(shape) - x.ndim), *x.shape) if len(shape) > x.ndim else x
    stretched = [
        same(have, 1) and not same(want, -1) and not same(want, 1)
        for have, want in zip(x.shape, shape, strict=True)
    ]
    for have, want in zip(x.shape, shape, strict=True):
        if not same(have, 1) and not same(want, -1):
            t.symbols.require(have == want)
    if not any(stretched):
        return x
    shape = [want if grows else have for have, want, grows in zip(x.shape, shape, stretched, strict=True)]
    return t.build(shape, Builder.broadcast, x, shape)


@rules("prims.broadcast_in_dim")
def broadcast_in_dim(t: Tracer, x: Tensor, shape: list[Size], axes: list[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@rules("aten.repeat")
def repeat(t: Tracer, x: Tensor, counts: list[Size]) -> Tensor:
    pairs = list(zip(counts, (*[1] * (len(counts) - x.ndim), *x.shape), strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([count * size for count, size in pairs])


def _from_start(size: Size, index: Size) -> Size:
    """An index that counts from the end if it is negative."""
    return index + size * is_negative(index)


def first_index(size: Size, start: Size | None) -> Size:
    """A slice's start as Python clamps it to an axis of `size`."""
    if start is None or statically_known_true(start == 0):
        return 0
    negative, start = is_negative(start), _from_start(size, start)
    if not (same(negative, 0) or statically_known_true(start >= 0)):
        start = torch.sym_max(start, 0)
    return start if same(negative, 1) or statically_known_true(start <= size) else torch.sym_min(start, size)


def _length(t: Tracer, size: Size, start: Size | None, end: Size | None, step: int) -> Size:
    """Of a slice, for which PyTorch's shape rule would make up a symbol."""
    last = size if end is None or statically_known_true(end >= 2**62) else first_index(size, end)
    span = last - first_index(size, start)
    if statically_known_true(span >= 0):
        return (span + step - 1) // step
    return t.symbols.unbacked((maximum(t.symbols.extent(span), 0) + step - 1) // step, "length")


@rules("aten.slice.Tensor")
def slice_(t: Tracer, x: Tensor, axis: int, start: Size | None, end: Size | None, step: int) -> Tensor:
    """PyTorch's shape rule gives the size, so that it agrees with the sizes in the rest of the graph."""
    if depends_on_values(start, end, *x.shape):
        shape = list(x.shape)
        shape[axis] = _length(t, shape[axis], start, end, step)
    else:
        shape = list(t.infer(aten.slice.Tensor, x, axis, start, end, step).shape)
    if same_shape(shape, x.shape) and step == 1:
        return x
    if same(shape[axis], 0):
        return x.new_zeros(shape)
    return t.build(shape, movement.narrow, x, axis, first_index(x.shape[axis], start), shape[axis], step)


@rules("aten.select.int")
def select(t: Tracer, x: Tensor, axis: int, index: Size | Tensor) -> Tensor:
    size, axis = x.shape[axis], axis % x.ndim
    if isinstance(index, Tensor) or depends_on_values(index):
        return aten.index.Tensor(x, [*[None] * axis, as_dtype(index, torch.int64)])
    t.symbols.require(index + size >= 0 if index < 0 else index < size)
    index = index + size if index < 0 else index
    return x.narrow(axis, index, 1).reshape((*x.shape[:axis], *x.shape[axis + 1 :]))


@rules("aten.narrow", "aten.narrow.Tensor")
def narrow(t: Tracer, x: Tensor, axis: int, start: Size | Tensor, length: Size) -> Tensor:
    start = _from_start(x.shape[axis], t.size(start, "start") if isinstance(start, Tensor) else start)
    t.symbols.require(start >= 0)
    t.symbols.require(start + length <= x.shape[axis])
    shape = [length if i == axis % x.ndim else size for i, size in enumerate(x.shape)]
    if same_shape(shape, x.shape):
        return x
    return x.new_zeros(shape) if same(length, 0) else t.build(shape, movement.narrow, x, axis, start, length)


@rules("aten.split_with_sizes", "aten.unsafe_split_with_sizes")
def split_with_sizes(t: Tracer, x: Tensor, sizes: list[Size], axis: int) -> list[Tensor]:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.narrow(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@rules("aten.unbind.int")
def unbind(t: Tracer, x: Tensor, axis: int) -> list[Tensor]:
    return [x.select(axis, index) for index in range(x.shape[axis])]


@rules("aten.cat")
def cat(t: Tracer, parts: list[Tensor], axis: int) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    parts = [part for part in parts if not same_shape(part.shape, [0])] or parts[:1]
    parts = [part.to(dtype) for part in [p for p in parts if not same(p.shape[axis], 0)] or parts[:1]]
    if len(parts) == 1:
        return parts[0]
    return t.build(t.infer(aten.cat.default, parts, axis).shape, movement.concatenate, parts, axis)


@rules("aten.constant_pad_nd")
def pad(t: Tracer, x: Tensor, amounts: list[Size], value: Any) -> Tensor:
    cuts = [-amount * is_negative(amount) for amount in amounts]
    for index, cut in enumerate(cuts):
        if not same(cut, 0):
            axis = -1 - index // 2
            x = x.narrow(axis, 0 if index % 2 else cut, x.shape[axis] - cut)
    amounts = [amount + cut for amount, cut in zip(amounts, cuts, strict=True)] + [0] * (
        2 * x.ndim - len(cuts)
    )
    low, high = amounts[-2::-2], amounts[::-2]
    shape = [size + before + after for size, before, after in zip(x.shape, low, high, strict=True)]
    return t.build(shape, movement.extend, x, low, high, torch.scalar_tensor(value, dtype=x.dtype))


@rules("aten.pad")
def pad_in_any_mode(t: Tracer, x: Tensor, amounts: list[Size], mode: str, value: Any) -> Tensor:
    if mode == "constant":
        return pad(t, x, amounts, value or 0)
    for axis, low, high in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        if not (same(low, 0) and same(high, 0)):
            t.symbols.require(mode != "reflect" or torch.sym_max(low, high) < x.shape[axis])
            shape = [size + low + high if i == axis else size for i, size in enumerate(x.shape)]
            x = t.build(shape, movement.extend_by_copies, x, axis, _PADDING_MODES[mode], low, high)
    return x


@rules("aten.flip", "prims.rev")
def flip(t: Tracer, x: Tensor, axes: list[int]) -> Tensor:
    return t.build(x.shape, movement.reverse, x, axes) if x.ndim else x


@rules("aten.roll")
def roll(t: Tracer, x: Tensor, shifts: list[Size], axes: list[int]) -> Tensor:
    if not axes:
        return roll(t, x.reshape(-1), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        if isinstance(size, int) and isinstance(shift, int):
            kept = size - shift % max(size, 1)
            x = torch.cat([x.narrow(axis, kept, size - kept), x.narrow(axis, 0, kept)], axis)
        elif not same(size, 0):
            x = x.index_select(axis, (torch.arange(size) - shift) % size)
    return x


@rules("aten.slice_scatter")
def slice_scatter(t: Tracer, x: Tensor, source: Tensor, axis: int, *window: Any) -> Tensor:
    start = first_index(x.shape[axis], window[0])
    source = source.to(x.dtype)
    if same_shape(source.shape, x.shape) or same(source.shape[axis], 0):
        return source if same_shape(source.shape, x.shape) else x
    return t.build(x.shape, movement.overwrite, x, source, axis % x.ndim, start, window[2])


@rules("aten.select_scatter")
def select_scatter(t: Tracer, x: Tensor, source: Tensor, axis: int, index: Size) -> Tensor:
    index = _from_start(x.shape[axis], index)
    t.symbols.require(index >= 0)
    t.symbols.require(index < x.shape[axis])
    return x.slice_scatter(source.unsqueeze(axis % x.ndim), axis, index, index + 1)


def _strided_positions(x: Tensor, shape: list[Size], strides: list[Size], offset: Size | None) -> Tensor:
    last = (offset or 0) + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if statically_known_true(last >= x.numel()) and not same(math.prod(shape), 0):
        raise UnsupportedError("it reads past its input, in the storage of a larger tensor")
    positions = torch.scalar_tensor(offset or 0, dtype=torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + torch.arange(size) * stride
    return positions


@rules("aten.as_strided", "aten.as_strided_copy")
def as_strided(t: Tracer, x: Tensor, *window: Any) -> Tensor:
    return aten.index.Tensor(x.reshape(-1), [_strided_positions(x, *window)])


@rules("aten.as_strided_scatter")
def as_strided_scatter(t: Tracer, x: Tensor, source: Tensor, *window: Any) -> Tensor:
    return x.reshape(-1).index_put([_strided_positions(x, *window)], source).reshape(x.shape)


@rules("aten.unfold")
def unfold(t: Tracer, x: Tensor, axis: int, length: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(1)[:length]
    t.symbols.require(x.shape[axis] >= length)
    positions = torch.arange((x.shape[axis] - length) // step + 1)[:, None] * step + torch.arange(length)
    return aten.index.Tensor(x, [*[None] * (axis % x.ndim), positions]).movedim(axis % x.ndim + 1, -1)
