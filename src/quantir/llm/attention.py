"""Attention to a key-value cache that is read in place, and never copied.

The usual decoder appends the new keys to the old ones and attends to the result, which in a graph without
mutation copies the whole cache for every token. Here the old and the new are scored separately, and joined
inside the softmax:

    peak   = max(max(old_scores), max(new_scores))
    output = (exp(old_scores - peak) @ old_values + exp(new_scores - peak) @ new_values) / (both sums)

Cached tensors are [position, head, channel], so the part in use is a contiguous view of a larger array. Their
first row is a blank that is always masked: it keeps the reductions over an empty past well defined.
"""

from __future__ import annotations

import torch


def attend(
    query: torch.Tensor,
    new: tuple[torch.Tensor, torch.Tensor],
    old: tuple[torch.Tensor, torch.Tensor],
    sees_new: torch.Tensor,
    sees_old: torch.Tensor,
    *,
    scale: float,
    softcap: float | None = None,
) -> torch.Tensor:
    """Attend from `query`, and return [position, head, channel], as the query and all keys and values are.

    Heads of the query that share a key head meet it by broadcasting. The masks are [query, key].
    """
    (new_keys, new_values), (old_keys, old_values) = new, old
    grouped = (query * scale).unflatten(1, (new_keys.shape[1], -1)).permute(1, 2, 0, 3)

    def scores(keys: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        products = grouped @ keys.permute(1, 2, 0).unsqueeze(1)
        if softcap is not None:
            products = torch.tanh(products / softcap) * softcap
        return torch.where(visible, products, -torch.inf)

    new_scores, old_scores = scores(new_keys, sees_new), scores(old_keys, sees_old)
    peak = torch.maximum(new_scores.amax(-1, keepdim=True), old_scores.amax(-1, keepdim=True))
    new_weights, old_weights = torch.exp(new_scores - peak), torch.exp(old_scores - peak)
    total = new_weights.sum(-1, keepdim=True) + old_weights.sum(-1, keepdim=True)
    mixed = new_weights @ new_values.transpose(0, 1).unsqueeze(1)
    mixed = mixed + old_weights @ old_values.transpose(0, 1).unsqueeze(1)
    return (mixed / total).permute(2, 0, 1, 3).flatten(1, 2)
