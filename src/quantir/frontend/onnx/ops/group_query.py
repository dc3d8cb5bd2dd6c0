"""ONNX Runtime's GroupQueryAttention, which also keeps the cache of keys and values.

Queries, keys and values are [batch, heads, sequence, head size], and positions broadcast against scores.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.attention import merge_heads, rotate, split_heads
from quantir.frontend.onnx.ops.blockwise import unpack
from quantir.frontend.onnx.ops.casts import bitcast
from quantir.graph import Value
from quantir.graph.attention import Attention, attend, with_sinks
from quantir.graph.casts import cast
from quantir.graph.composites import normalize, softmax
from quantir.graph.movement import along, concatenate, narrow, split, take_along
from quantir.graph.quantization import dequantize, quantize
from quantir.graph.reductions import require_all
from quantir.shape_library.symbolic import Extent, maximum

_PAST, _LAST, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS, _SCALES = 3, *range(5, 13)
_NORMS, _QUERY_LENGTHS = 14, 16


@dataclass(frozen=True)
class _Encoding:
    """How the cache holds keys or values: as they are, as 8-bit codes, or as pairs of 4-bit codes plus 8."""

    g: OnnxBuilder
    scheme: Scheme | None = None
    scale: Value | None = None

    @property
    def _block(self) -> tuple[int, ...]:
        return (0, 1, 0, 1) if self.scale and self.scale.rank else ()

    def encode(self, x: Value) -> Value:
        if self.scheme is None or self.scale is None:
            return x
        g, scale = self.g, self.g.where(self.scale.equals(0), 1, self.scale)
        codes = bitcast(g, quantize(g, x, scale, self._zero_point, self.scheme, self._block), "uint8")
        if self.scheme.storage.bits == 8:
            return codes
        low, high = (narrow(g, codes, 3, first, x.shape[3] // 2, 2) for first in (0, 1))
        return low | g.map("shift_left", high, 4)

    def decode(self, stored: Value, like: Value) -> Value:
        if self.scheme is None or self.scale is None:
            return stored
        g, storage = self.g, self.scheme.storage
        codes = (
            bitcast(g, stored, storage.dtype) if storage.bits == 8 else unpack(g, stored, 4, like.shape[3])
        )
        return dequantize(g, codes, self.scale, self._zero_point, self.scheme, self._block, like.dtype)

    @property
    def _zero_point(self) -> Value | None:
        return self.g.constant(8, "uint4") if self.scheme and self.scheme.storage.bits == 4 else None


def _encoding(g: OnnxBuilder, call: Call, which: int, new: Value) -> _Encoding:
    kind = call.choice(f"{'kv'[which]}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    bits = call.get("kv_cache_bit_width", 0)
    if kind == "NONE":
        return _Encoding(g)
    past, (_, heads, _, size) = call[_PAST + which], new.shape
    if (bits, past.dtype.name) not in ((8, "int8"), (8, "float8_e4m3fn"), (4, "uint8")):
        raise ShapeError(f"a cache of {past.dtype.name} cannot have kv_cache_bit_width={bits}")
    if bits == 4 and size % 2 != 0:
        raise UnsupportedError(f"a 4-bit cache needs heads of an even size, and these have {size}")
    scale = g.reshape(call[_SCALES + which], [1, heads, 1, size] if kind == "PER_CHANNEL" else [])
    return _Encoding(g, Scheme("uint4" if bits == 4 else past.dtype.name, scaling="reciprocal"), scale)


def _gathered(g: OnnxBuilder, x: Value, at: Value, axis: int) -> Value:
    """The entries at each sequence's own positions of an axis, and 0 beyond its end."""
    shape = [at.shape[i] if i == axis or size == 1 else size for i, size in enumerate(x.shape)]
    x = g.broadcast(x, [*shape[:axis], x.shape[axis], *shape[axis + 1 :]])
    last = g.holding(x.shape[axis] - 1)
    return g.where(at <= last, take_along(g, x, g.broadcast(g.map("minimum", at, last), shape), axis), 0)


def _appended(g: OnnxBuilder, past: Value | None, new: Value, start: Value, total: Extent) -> Value:
    """A cache of `total` entries in which `new` follows each sequence's first `start` entries of `past`."""
    past, slot = past or narrow(g, new, 2, 0, 0), along(g, g.iota(total), 2, 4)
    source = g.where(slot < start, slot, slot - start + past.shape[2])
    return _gathered(g, concatenate(g, [past, new], 2), source, 2)


def _evicted(g: OnnxBuilder, count: Value, capacity: Extent, window: int) -> Value:
    """How many of `count` positions a sliding cache has dropped. When full, it drops all but a window."""
    run = capacity - window + 1
    return (g.map("maximum", count - capacity, 0) + (run - 1)) / run * run


def _projections(g: OnnxBuilder, call: Call) -> list[Value]:
    heads, groups = call.need("num_heads"), call.need("kv_num_heads")
    if heads % groups:
        raise ShapeError(f"{heads} query heads do not divide among {groups} key heads")
    if call.optional(1) is None:
        qkv = split(g, split_heads(g, call[0], heads + 2 * groups), 1, [heads, groups, groups])
    else:
        qkv = [split_heads(g, call[i], count) for i, count in enumerate((heads, groups, groups))]
    for i, name in enumerate("qk"):
        epsilon = call.get(f"{name}_norm_epsilon", call.get("qk_norm_epsilon", 1e-6))
        if (weight := call.optional(_NORMS + i)) is not None:
            qkv[i] = normalize(g, qkv[i], [-1], epsilon, centre=False) * weight
    return qkv


def _span(g: OnnxBuilder, call: Call, batch: Extent, length: Extent, total: Extent) -> tuple[Value, Value]:
    """Where each sequence's new tokens start and end. A first prompt or a chunk is padded on the right."""
    end = g.reshape(cast(g, call[_LAST], np.int64), [batch, 1, 1, 1]) + 1
    inside = g.clip(end, 1, total).equals(end)
    require_all(g, inside, "its seqlens_k must be from 0 to the length of the cache, less 1")
    count = most = g.map("minimum", end, length)
    if (given := call.optional(_QUERY_LENGTHS)) is not None:
        count = g.reshape(cast(g, given, np.int64), end.shape)
        inside = g.clip(count, 0, most).equals(count)
        require_all(g, inside, "its query_seqlens must be from 0 to the number of tokens")
    return end - count, end


def _rotated(
    g: OnnxBuilder, call: Call, tensors: list[Value], position: Value, stated: Extent
) -> list[Value]:
    """A first prompt counts up from the first of the position ids, and reads no other."""
    if not call.get("do_rotary", 0):
        call.ignore("rotary_interleaved", _COS, _SIN, _POSITIONS)
        return tensors
    batch, _, length, _ = position.shape
    angles = call.optional(_POSITIONS) or g.reshape(position, [batch, length])
    if call.optional(_POSITIONS) and not call.optional(_QUERY_LENGTHS):
        first = narrow(g, g.reshape(angles, [angles.count]), 0, 0, 1)
        angles = g.where(g.holding(stated).equals(length), first + g.iota(length), angles)
    interleaved = bool(call.get("rotary_interleaved", 0))
    return [rotate(g, x, angles, call[_COS], call[_SIN], interleaved) for x in tensors]


def _scores(
    g: OnnxBuilder,
    call: Call,
    query: Value,
    key: Value,
    bias: Value | None,
    visible: Value,
    sinks: Value | None,
) -> Value:
    """The scores before or after the softmax, with 0 for the keys that are hidden."""
    (size,) = g.integers(g.holding(query.shape[3]), "heads' size")
    op = Attention(call.get("scale") or size**-0.5, softcap=call.get("softcap", 0))
    scores = op.scores(g, query, key, *filter(None, [bias]))
    if call.get("qk_output") == 1:
        return g.where(visible, scores, 0)
    columns = [g.where(visible, scores, -np.inf)]
    columns += [g.broadcast(along(g, sinks, 1, 4), [*scores.shape[:3], 1])] if sinks else []
    return narrow(g, softmax(g, concatenate(g, columns, 3), [3]), 3, 0, scores.shape[3])


def _group_query_attention(g: OnnxBuilder, call: Call) -> list[Value]:
    (query, key, value), past = _projections(g, call), call.optional(_PAST)
    (batch, _, length, _), capacity = query.shape, past.shape[2] if past else 0
    if (window := call.get("local_window_size", -1)) == 0:
        raise UnsupportedError("local_window_size=0 hides every key. Export it with -1 for no window.")
    stated, slides = g.extents(call[_TOTAL])[0], call.choice("sliding_window_cache", 0, 1)
    total = maximum(stated, capacity)
    start, end = _span(g, call, batch, length, total)
    position, first = start + along(g, g.iota(length), 2, 4), g.constant(np.zeros([1] * 4, np.int64))
    if slides:
        if window < 0 or call.wants(3):
            raise InvalidModelError("sliding_window_cache needs a local_window_size, and gives no scores")
        g.require_at_most(window, capacity, "its cache is shorter than its local_window_size")
        first, total = _evicted(g, start, capacity, window), capacity + length
    query, key = _rotated(g, call, [query, key], position, stated)

    operands, present = [query], []
    for which, new in enumerate((key, value)):
        encoding, past = _encoding(g, call, which, new), call.optional(_PAST + which)
        stored = bitcast(g, past, "uint8") if past and encoding.scheme else past
        cache = _appended(g, stored, encoding.encode(new), start - first, total)
        operands.append(encoding.decode(cache, new))
        if slides:
            kept = along(g, g.iota(capacity), 2, 4) + (_evicted(g, end, capacity, window) - first)
            cache = _gathered(g, cache, kept, 2)
        present.append(bitcast(g, cache, (past or new).dtype))

    slot, bias, sinks = g.iota(total) + first, call.optional(_BIAS), call.optional(_SINKS)
    visible = slot < end
    if call.get("causal", 1):
        visible &= slot <= position
    if window > 0:
        visible &= slot > g.map("minimum", position, end - 1) - window
    if bias is not None and (slides or bias.shape[3] != total):
        bias = _gathered(g, bias, slot, 3)
    if call.get("smooth_softmax") == 1 and sinks is None:
        sinks = g.constant([0], query.dtype)
    masks = [bias, visible]
    arguments = with_sinks(g, operands, masks, sinks) if sinks else (operands, masks)
    result = attend(g, *arguments, call.get("scale") or None, call.get("softcap", 0))
    if not call.choice("qk_output", 0, 1, 2):
        return [merge_heads(g, result), *present]
    scores = _scores(g, call, query, operands[1], bias, visible, sinks)
    return [merge_heads(g, result), *present, narrow(g, scores, 3, 0, stated)]


MICROSOFT_OPERATORS: dict[str, Operator] = {"GroupQueryAttention": _group_query_attention}
