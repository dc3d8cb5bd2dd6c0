"""Quantir's side of transformers' interfaces for masks and for attention.

The model describes each mask as a function of two positions. Windows and chunks follow from that, and not
from its configuration. A mask is additive, so that a model with attention code of its own can use it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function

from quantir.errors import UnsupportedError
from quantir.llm.tracing.attention import attend
from quantir.llm.tracing.past import current_past

NAME = "quantir"


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int,
    mask_function: Callable[..., Tensor],
    dtype: torch.dtype,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    """[row, 1, query, key]. With a cache, `q_offset` has the position of each row's first token."""
    past = current_past()
    assert past is not None
    if mask_function is bidirectional_mask_function and attention_mask is None:
        return None
    rows, keys = torch.arange(batch_size)[:, None, None, None], torch.arange(kv_length)
    queries = (torch.arange(q_length)[None] + q_offset)[:, None, :, None]
    visible = mask_function(rows, rows.new_zeros(1), queries, keys).expand(-1, 1, q_length, kv_length)
    if attention_mask is not None:
        visible = visible & attention_mask[:, None, None]
    mask = torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)
    past.visible[id(mask)] = mask, visible
    return mask


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [row, head, position, channel] to [row, position, head, channel]."""
    past = current_past()
    assert past is not None
    for name, operand in options.items():
        if isinstance(operand, Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedError(f"{type(module).__name__} adds `{name}` to its attention")
    visible, bias = None, position_bias
    if id(attention_mask) in past.visible:
        _, visible = past.visible[id(attention_mask)]
    elif attention_mask is not None and attention_mask.dtype == torch.bool:
        visible = attention_mask
    elif attention_mask is not None:
        bias = attention_mask if bias is None else bias + attention_mask
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = sinks if s_aux is None else s_aux.reshape(1, -1, 1, 1)
    output = attend(query, key, value, scale=scale, visible=visible, bias=bias, softcap=softcap, sinks=sinks)
    return output.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
