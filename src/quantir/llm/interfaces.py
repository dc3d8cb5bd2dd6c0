"""Quantir's side of the three interfaces through which a transformers decoder looks at earlier tokens.

The model asks its cache how long the past is, describes each mask as a function of two positions, and calls
an attention function. Windows, chunks and shared keys all follow from those, and not from its configuration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
import transformers
from transformers.masking_utils import causal_mask_function
from transformers.utils.import_utils import is_tracing

from quantir.errors import UnsupportedError
from quantir.llm.attention import attend

NAME = "quantir"

_past: ContextVar[Past] = ContextVar("past")
current_past = _past.get


class Past(transformers.Cache):
    """The cache of one step, for the length of a `with` block. It hands keys and values back as they come.

    `old` and `new` hold keys and values, alternating, in the order in which the layers attend. `length` is
    that of the whole text, for a model that goes by it.
    """

    def __init__(
        self, positions: torch.Tensor, old: Sequence[torch.Tensor] | None, length: Any = None
    ) -> None:
        super().__init__(layers=[])
        self.positions, self.old, self.length = positions, old, length
        self.new: list[torch.Tensor] = []

    def __enter__(self) -> Self:
        self._outer = _past.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _past.reset(self._outer)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.old[0].shape[0] - 1 if self.old else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def _refuse_state(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("it keeps a convolution's or a recurrent state beside its keys and values")

    has_previous_state = get_conv_state = update_conv_state = _refuse_state
    get_recurrent_state = update_recurrent_state = _refuse_state


@dataclass(frozen=True)
class _Mask:
    """`function` takes a batch, a head and two positions. `padding` is [batch, position]."""

    function: Callable[..., torch.Tensor]
    padding: torch.Tensor | None = None

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        first = queries.new_zeros(1, 1)
        visible = self.function(first, first, queries[:, None], keys[None])
        return visible if self.padding is None else visible & self.padding[0, keys]

    def __getitem__(self, index: Any) -> Self:
        """A model that drops all but its last queries cuts its masks to match. A function needs no cut."""
        whole = slice(None)
        match index:
            case (batch, head, slice(stop=None, step=None), keys) if batch == head == keys == whole:
                return self
        raise UnsupportedError(f"it takes the part {index} of its attention mask")


def _describe_mask(
    mask_function: Callable[..., torch.Tensor], attention_mask: torch.Tensor | None = None, **_: Any
) -> _Mask:
    return _Mask(mask_function, attention_mask)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _Mask | None,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """From [1, head, position, channel] to [1, position, head, channel]."""
    layer = type(module).__name__
    for name, operand in {"attention_mask": attention_mask, **options}.items():
        if isinstance(operand, torch.Tensor) and name not in ("position_ids", "cache_position"):
            raise UnsupportedError(f"{layer} adds `{name}` to its attention")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    past, mask = current_past(), attention_mask or _Mask(causal_mask_function)
    index = len(past.new)
    old_keys, old_values = (key[:1], value[:1]) if past.old is None else past.old[index : index + 2]
    past.new += [key, value]

    # A layer that adds nothing to the cache may be run on the last token alone.
    queries = past.positions[key.shape[0] - query.shape[0] :]
    keys = torch.arange(old_keys.shape[0] + key.shape[0]) - 1
    visible = mask(queries, keys) & (keys >= 0)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if not causal or (not is_tracing(visible) and (visible & (keys > queries[:, None])).any()):
        raise UnsupportedError(f"{layer} also attends to later tokens, so it cannot use a cache")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = attend(query, (key, value), (old_keys, old_values), visible, scale=scale, softcap=softcap)
    return output.unsqueeze(0).contiguous(), None


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _describe_mask)
