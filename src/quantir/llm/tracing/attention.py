"""Attention and its cache, spelled so that the compiler joins the one into an op, and never copies the other.

A cache is [text, slot, head, position, channel]. Queries, keys and values are [row, head, position, channel].
"""

from __future__ import annotations

import torch
from torch import Tensor


def write_entries(cache: Tensor, texts: Tensor, slot: Tensor, positions: Tensor, entries: Tensor) -> Tensor:
    indices = [texts[:, None], slot, None, positions]
    written: Tensor = torch.ops.aten.index_put(cache, indices, entries.transpose(1, 2).to(cache.dtype))
    return written


def read_entries(cache: Tensor, texts: Tensor, slot: Tensor, count: int) -> Tensor:
    """With a slice in place of `narrow_copy`, torch.export would need `count` to be below the capacity."""
    return cache.flatten(0, 1).index_select(0, texts * cache.shape[1] + slot).narrow_copy(2, 0, count)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float,
    visible: Tensor | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Heads of the query that share a key head meet it by broadcasting.

    `sinks` is a column of scores: those of one more key, whose value is zero.
    """
    heads = keys.shape[1]

    def grouped(x: Tensor) -> Tensor:
        return x.unsqueeze(1) if x.shape[1] == 1 else x.unflatten(1, (heads, -1))

    query, keys, values = grouped(query), keys.unsqueeze(2), values.unsqueeze(2)
    if sinks is not None and bias is None:
        bias = query.new_zeros(1, 1, 1, keys.shape[3])
    if bias is not None:
        bias, visible = grouped(bias if visible is None else torch.where(visible, bias, -torch.inf)), None
    if sinks is not None and bias is not None:
        column = grouped(sinks).expand(*query.shape[:-1], 1)
        bias = torch.cat([column, bias.expand(*query.shape[:-1], -1)], -1)
        keys, values = (torch.cat([x.new_zeros(*x.shape[:3], 1, x.shape[4]), x], 3) for x in (keys, values))
    scores = query @ keys.mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    if visible is not None:
        scores = torch.where(grouped(visible), scores, -torch.inf)
    return (scores.softmax(-1) @ values).flatten(1, 2)
