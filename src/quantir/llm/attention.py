"""Attention to a key-value cache and to new tokens, spelled so that the compiler joins it into one op.

That op reads the two parts of a concatenation where they are, so the cache is never copied.

Cached tensors are [position, head, channel], so the part in use is a contiguous view of a larger array. Their
first row is a blank that is always masked: it keeps a cache from being empty.
"""

from __future__ import annotations

import torch


def attend(
    query: torch.Tensor,
    new: tuple[torch.Tensor, torch.Tensor],
    old: tuple[torch.Tensor, torch.Tensor],
    visible: torch.Tensor,
    *,
    scale: float,
    softcap: float | None = None,
) -> torch.Tensor:
    """Attend from `query`, and return [position, head, channel], as the query and all keys and values are.

    Heads of the query that share a key head meet it by broadcasting. The mask is [query, key].
    """
    keys, values = (torch.cat(parts).transpose(0, 1).unsqueeze(1) for parts in zip(old, new, strict=True))
    scores = query.unflatten(1, (keys.shape[0], -1)).permute(1, 2, 0, 3) @ keys.mT * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    mixed = torch.where(visible, scores, -torch.inf).softmax(-1) @ values
    return mixed.permute(2, 0, 1, 3).flatten(1, 2)
