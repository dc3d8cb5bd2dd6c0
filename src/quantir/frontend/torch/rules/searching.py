"""Looking values up in a sorted sequence, a set or a bag."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.rules.creation import full
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import bags, ordering

rules = Rules("Searching")

_MEAN, _MAX = 1, 2


@rules("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    t: Tracer, sequence: Tensor, x: Any, as_int32: bool, right: bool, side: str | None, sorter: Any
) -> Tensor:
    dtype = torch.result_type(sequence, x)
    sequence = sequence if sorter is None else sequence.gather(-1, sorter)
    x = x.to(dtype) if isinstance(x, Tensor) else full(t, [], x, dtype)
    places = t.build(x.shape, ordering.search_sorted, sequence.to(dtype), x, right or side == "right")
    return places.int() if as_int32 else places


@rules("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(t: Tracer, x: Any, boundaries: Tensor, as_int32: bool, right: bool) -> Tensor:
    return searchsorted(t, boundaries, x, as_int32, right, None, None)


@rules("aten.isin.Tensor_Tensor")
def isin(t: Tracer, x: Tensor, members: Tensor, _unique: bool, invert: bool) -> Tensor:
    dtype = torch.result_type(x, members)
    found = t.build(x.shape, ordering.is_in, x.to(dtype), members.to(dtype))
    return ~found if invert else found


@rules("aten.embedding_bag", "aten.embedding_bag.padding_idx")
def embedding_bag(
    t: Tracer, table: Tensor, positions: Tensor, offsets: Tensor, *options: Any
) -> tuple[Any, ...]:
    """Where eager mode's other results vary by kernel, they are None."""
    _, mode, _, weights, has_end, padding = (*options, None)[:6]
    padding = None if padding is None else padding % table.shape[0]
    dtype, positions = torch.promote_types(positions.dtype, offsets.dtype), positions.long()
    starts, ends = offsets.long(), offsets[1:].long()
    if has_end:
        starts = starts[:-1]
    else:
        ends = torch.cat([ends, ends.new_full([1], positions.shape[0])])[: starts.shape[0]]
    operands = table, positions, starts, ends, *([] if weights is None else [weights])
    shape, function = [starts.shape[0], table.shape[1]], "maximum" if mode == _MAX else "add"
    if mode != _MEAN:
        return t.build(shape, bags.embedding_bag, function, padding, *operands), None, None, None
    sizes = ends - starts
    if padding is not None:
        before = torch.nn.functional.pad((positions != padding).cumsum(0), [1, 0])
        sizes = before.index_select(0, ends) - before.index_select(0, starts)
    totals = t.build(shape, bags.embedding_bag, function, padding, *operands)
    means = totals / sizes[:, None].clamp(min=1)
    owners = torch.searchsorted(ends, torch.arange(positions.shape[0]), right=True)
    return means, *((None, None) if has_end else (owners.to(dtype), sizes.to(dtype))), None
