"""What a decoder's entry points take and keep, as plain data that survives a trip through JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from quantir.api.choices import check_choice

PREFILL_CHUNK = 256
"""A prompt is read this many tokens at a time, which bounds the memory of the activations."""

MOST_ROWS = 16
"""The tokens that one call of `decode` takes. Up to this many, a token's result is the same as on its own."""

ACTIVATIONS = ("float", "int8")
KV_CACHES = ("float32", "float16", "bfloat16")

Span = Literal["text", "source", "fixed"]


@dataclass(frozen=True)
class Precision:
    """The choices that trade exactness for speed."""

    activations: str = "float"
    kv_cache: str = "float32"

    def __post_init__(self) -> None:
        check_choice("activations", self.activations, ACTIVATIONS)
        check_choice("kv_cache", self.kv_cache, KV_CACHES)


@dataclass(frozen=True)
class StateSpec:
    """A tensor of the cache, [text, slot, ...]. Layers that are rolled into a loop have a slot each.

    Keys and values are [text, slot, head, position, channel], with the positions of the "text" or of an
    encoder's "source". A convolution's or a recurrent state is "fixed" in size. `shape` has no axis for texts
    or positions.
    """

    span: Span
    dtype: str
    shape: tuple[int, ...]

    def shape_for(self, texts: int, capacity: int, source: int) -> tuple[int, ...]:
        if self.span == "fixed":
            return texts, *self.shape
        return texts, *self.shape[:-1], capacity if self.span == "text" else source, self.shape[-1]


@dataclass(frozen=True)
class Layout:
    """`decode` takes up to `rows` tokens, each with a text and a position of its own.

    A rotary embedding may go by the length of the text. With LongRoPE, a text of more than `switch` tokens
    has other keys from its start. With dynamic scaling, each step past `stretch` has its own frequencies.
    An encoder of audio always gives `source_length` positions, and one of text gives one for each token.
    """

    state: tuple[StateSpec, ...]
    rows: int = 1
    switch: int | None = None
    stretch: int | None = None
    source_length: int | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Layout:
        state = (StateSpec(each["span"], each["dtype"], tuple(each["shape"])) for each in fields["state"])
        return cls(**{**fields, "state": tuple(state)})

    def has(self, span: Span) -> bool:
        return any(spec.span == span for spec in self.state)
