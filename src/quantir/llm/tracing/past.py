"""The cache that a transformers model sees during one step.

It stores new keys and values in the step's state and hands back those of the whole text, as transformers' own
caches do. A state tensor that is asked for and not there is made, so a first run finds what a model keeps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.inline_scans import begin_scan, end_scan
from quantir.llm.layout import Span
from quantir.llm.tracing.attention import read_entries, write_entries

_past: ContextVar[Past | None] = ContextVar("past", default=None)
current_past = _past.get


class StateIsClosed(Exception):
    """Ends a call at the point where it would carry a state from token to token."""


class Site(NamedTuple):
    """Names a state tensor. `loop` is the loop that its layer is rolled into."""

    span: Span
    layer: int
    role: str
    loop: str | None

    def is_written(self, encodes: bool) -> bool:
        """Only the step that `encodes` writes the keys and values of a source."""
        return encodes or self.span != "source"


@dataclass(frozen=True)
class Rows:
    """Row r continues the text `texts[r]` at `positions[r]`, toward `lengths[r]` tokens in all.

    `keys` numbers the positions up to the last of any row. `earlier` is how many lie before the step's own
    tokens, which only holds for every row if there is one.
    """

    texts: Tensor
    positions: Tensor
    lengths: Tensor
    keys: Tensor
    earlier: int


class Past(transformers.Cache):
    def __init__(self, rows: Rows, state: dict[Site, Tensor], dtype: torch.dtype, encodes: bool) -> None:
        """`dtype` is that of stored keys and values. Those of a source are written if the step `encodes`."""
        super().__init__(layers=[])
        self.rows, self.state, self._dtype, self.encodes = rows, state, dtype, encodes
        self.visible: dict[int, tuple[Tensor, Tensor]] = {}
        """By its `id`, each additive mask with the same mask as booleans."""
        self.weights: list[Tensor] = []
        """Within a loop, the iteration's row of each stack."""
        self.recurrences_used: list[int] = []
        """The layer of each use of a recurrent state."""
        self._is_closed = False
        self.lent: dict[Site, Tensor] = {}
        """The rows of fixed states that the layers are working on, which `state` does not have yet."""
        self._loop: str | None = None
        self._slots = 1
        self._slot = self._only_slot = rows.texts.new_zeros(())

    @contextmanager
    def as_current(self) -> Iterator[None]:
        outer = _past.set(self)
        try:
            yield
            self._take_back()
        finally:
            _past.reset(outer)

    # Loops over layers.

    def begin_loop(self, name: str, hidden: Tensor, stacks: Sequence[Tensor]) -> Tensor:
        self._take_back()
        self._loop, self._slots = name, stacks[0].shape[0]
        sites, slots = self._written_in_loop(), torch.arange(self._slots)
        (hidden, *state), (self._slot, *self.weights) = begin_scan(
            [hidden, *map(self.state.__getitem__, sites)], [slots, *stacks]
        )
        self.state.update(zip(sites, state, strict=True))
        return hidden

    def end_loop(self, hidden: Tensor) -> Tensor:
        self._take_back()
        sites = self._written_in_loop()
        hidden, *state = end_scan([hidden, *map(self.state.__getitem__, sites)], [], [])
        self.state.update(zip(sites, state, strict=True))
        self._loop, self._slots, self._slot = None, 1, self._only_slot
        return hidden

    def _written_in_loop(self) -> list[Site]:
        return [site for site in self.state if site.loop == self._loop and site.is_written(self.encodes)]

    # Keys and values.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.rows.earlier

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """A column, or for a lone row one number, which is all that some models can take."""
        starts = self.rows.positions[:, :1]
        return starts[0, 0] if isinstance(starts.shape[0], int) and len(starts) == 1 else starts

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.rows.keys.shape[0], 0

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        return self._extend(layer_idx, "keys", keys), self._extend(layer_idx, "values", values)

    def _extend(self, layer: int, role: str, new: Tensor) -> Tensor:
        site, rows = Site("text", layer, role, self._loop), self.rows
        if site not in self.state:
            self._create(site, (new.shape[1], len(rows.keys), new.shape[3]), self._dtype)
        self.state[site] = write_entries(self.state[site], rows.texts, self._slot, rows.positions, new)
        return read_entries(self.state[site], rows.texts, self._slot, rows.keys.shape[0]).to(new.dtype)

    def store_source(self, layer: int, role: str, entries: Tensor) -> None:
        self._write(Site("source", layer, role, self._loop), entries.to(self._dtype))

    def source(self, layer: int, role: str) -> Tensor:
        state = self.state[Site("source", layer, role, self._loop)]
        return read_entries(state, self.rows.texts, self._slot, state.shape[3])

    def update_compressed_states(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("it compresses its keys, or picks among them with an index")

    get_compression_tail = update_compressed_states

    # States of a fixed size. Zeros stand for an empty past.

    def lend_all(self, layer: int) -> dict[Site, Any]:
        return {site: self._lend(site) for site in self.state if (site.span, site.layer) == ("fixed", layer)}

    @contextmanager
    def closed(self) -> Iterator[None]:
        """A recurrent state can be fetched, as layers do first. Anything more raises `StateIsClosed`."""
        self._take_back()
        self._is_closed = True
        try:
            yield
        finally:
            self._is_closed = False
            self.lent.clear()

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        if self._is_closed:
            raise StateIsClosed
        return self._lend(Site("fixed", layer_idx, f"convolution {state_idx}", self._loop))

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: Any = None, **_: Any
    ) -> Tensor:
        """The inputs that the convolution has kept, and the new ones."""
        site = Site("fixed", layer_idx, f"convolution {state_idx}", self._loop)
        if (kept := self.get_conv_state(layer_idx, state_idx)) is None:
            kept = conv_states.new_zeros(*conv_states.shape[:-1], conv_kernel_size or conv_states.shape[-1])
        inputs = torch.cat([kept, conv_states], -1)
        self._keep(site, inputs[..., -kept.shape[-1] :])
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self.recurrences_used.append(layer_idx)
        return self._lend(Site("fixed", layer_idx, f"recurrence {state_idx}", self._loop))

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any
    ) -> Tensor:
        if self._is_closed:
            raise StateIsClosed
        self.recurrences_used.append(layer_idx)
        self._keep(Site("fixed", layer_idx, f"recurrence {state_idx}", self._loop), recurrent_states)
        return recurrent_states

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The decoder counts the tokens."""

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def _lend(self, site: Site) -> Tensor | None:
        """The model may write to what it is lent, so that is stored again when the layers are done."""
        if site in self.state and site not in self.lent:
            self.lent[site] = self.state[site][self.rows.texts, self._slot[None]]
        return self.lent.get(site)

    def _keep(self, site: Site, tensor: Tensor) -> None:
        if site in self.state:
            self.lent[site] = tensor
        else:
            self._write(site, tensor)

    def _take_back(self) -> None:
        for site, tensor in self.lent.items():
            self._write(site, tensor)
        self.lent.clear()

    def _write(self, site: Site, tensor: Tensor) -> None:
        if site not in self.state:
            self._create(site, tensor.shape[1:], tensor.dtype)
        state = self.state[site]
        self.state[site] = state.index_put((self.rows.texts, self._slot[None]), tensor.to(state.dtype))

    def _create(self, site: Site, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.state[site] = torch.zeros(len(self.rows.texts), self._slots, *shape, dtype=dtype)


@dataclass(frozen=True)
class _SourceLayer:
    past: Past
    layer: int
    dtype: torch.dtype

    @property
    def keys(self) -> Tensor:
        return self.past.source(self.layer, "keys").to(self.dtype)

    @property
    def values(self) -> Tensor:
        return self.past.source(self.layer, "values").to(self.dtype)


class _SourceCache:
    """The keys and values of cross-attention. The step that encodes computes them, and others read them."""

    def __init__(self, past: Past, dtype: torch.dtype) -> None:
        self._past, self._dtype, self.layers = past, dtype, self

    def __getitem__(self, layer: int) -> _SourceLayer:
        return _SourceLayer(self._past, layer, self._dtype)

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._past.store_source(layer_idx, "keys", keys)
        self._past.store_source(layer_idx, "values", values)
        return self[layer_idx].keys, self[layer_idx].values


class _Flags(dict[int, bool]):
    """For each layer, whether its cache holds the source already."""

    def __init__(self, is_updated: bool) -> None:
        self._is_updated = is_updated

    def get(self, layer: int, default: Any = None) -> Any:
        return self._is_updated


class PastWithSource(transformers.EncoderDecoderCache):
    def __init__(self, past: Past, dtype: torch.dtype) -> None:
        """`dtype` is the one in which the model computes."""
        self.self_attention_cache = past
        self.cross_attention_cache: Any = _SourceCache(past, dtype)
        self.is_updated = _Flags(not past.encodes)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.self_attention_cache.get_query_offset()
