"""ONNX Runtime's attention operators. Queries, keys and values are [batch, heads, sequence, head size]."""

from __future__ import annotations

from collections.abc import Sequence

from quantir.errors import UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.contractions import int_matmul
from quantir.frontend.onnx.ops.indexing import look_up
from quantir.frontend.onnx.ops.qoperators import rescale
from quantir.graph import Value
from quantir.graph.attention import attend
from quantir.graph.casts import cast, widened
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import (
    along,
    concatenate,
    narrow,
    select,
    split,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent


def split_heads(g: OnnxBuilder, x: Value, count: Extent) -> Value:
    batch, length, width = x.shape
    return transpose(g, g.reshape(x, [batch, length, count, width // count]), [0, 2, 1, 3])


def merge_heads(g: OnnxBuilder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return g.reshape(transpose(g, x, [0, 2, 1, 3]), [batch, length, heads * size])


def _visible_keys(g: OnnxBuilder, mask: Value, batch: Extent, total: Extent) -> Value:
    """A mask of ones and zeros, or of each sequence's end and perhaps start, as booleans of rank 4."""
    if mask.rank in (2, 3):
        return unsqueeze(g, mask > 0, [1, 2] if mask.rank == 2 else [1])
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise UnsupportedError(
            f"a mask of shape {show(mask.shape)} is not supported. Give one of rank 2 or 3."
        )
    position = cast(g, g.iota(total), mask.dtype)
    ends, *starts = split(g, mask, 0, [batch, batch] if mask.shape[0] == 2 * batch else [batch])
    visible = position < along(g, ends, 0, 4)
    return visible & (along(g, starts[0], 0, 4) <= position) if starts else visible


def _attend(
    g: OnnxBuilder, call: Call, qkv: Sequence[Value], past: Extent, mask: Value | None, bias: Value | None
) -> Value:
    """`past` keys come before the first query. As in ONNX Runtime, the last query sees every key."""
    (query, key, _), filler = qkv, call.get("mask_filter_value", -10000)
    batch, _, length, _ = query.shape
    total, masks = key.shape[2], [bias]
    if mask is not None and mask.shape[1:] != (1,):  # One entry for all keys cancels in the softmax.
        masks.append(g.where(_visible_keys(g, mask, batch, total), 0, g.constant(filler, query.dtype)))
    if call.get("unidirectional", 0):
        row = along(g, g.iota(length), 0, 2)
        earlier = g.iota(total) <= row + past
        is_last = row.equals(length - 1)
        masks.append(earlier if past + length == total else earlier | is_last)
    return merge_heads(g, attend(g, qkv, masks, call.get("scale") or None))


def _refuse_fused_extras(call: Call) -> None:
    call.only("do_rotary", 0)
    call.only("past_present_share_buffer", 0)
    call.ignore("rotary_embedding_dim")  # It needs do_rotary.


def _self_attention(
    g: OnnxBuilder, call: Call, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value]:
    widths = call.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    query, key, value = (
        split_heads(g, part, call.need("num_heads")) for part in split(g, projected, 2, widths)
    )
    if past is not None:
        earlier = [squeeze(g, part, [0]) for part in split(g, past, 0, [1, 1])]
        key, value = concatenate(g, [earlier[0], key], 2), concatenate(g, [earlier[1], value], 2)
    result = _attend(g, call, [query, key, value], key.shape[2] - query.shape[2], mask, bias)
    return [result, stack(g, [key, value], 0)] if call.wants(1) else [result]


def _attention(g: OnnxBuilder, call: Call) -> list[Value]:
    _refuse_fused_extras(call)
    projected = add_bias(g, matmul(g, call[0], call[1]), call.optional(2))
    return _self_attention(g, call, projected, call.optional(3), call.optional(4), call.optional(5))


def _quantized_attention(g: OnnxBuilder, call: Call) -> list[Value]:
    _refuse_fused_extras(call)
    sums = int_matmul(g, call[0], call[1], call.optional(6), call.optional(7))
    projected = cast(g, rescale(g, sums, call[3], call[4], call[2]), call[2].dtype)
    return _self_attention(g, call, projected, call.optional(5), call.optional(8), None)


def _multi_head_attention(g: OnnxBuilder, call: Call) -> list[Value]:
    if call[0].rank != 3 or call.optional(2) is None:
        raise UnsupportedError(
            "packed queries, keys and values are not supported. Give them as three inputs."
        )
    heads, bias = call.need("num_heads"), call.optional(3)
    width = call[0].shape[2]
    biases = [None] * 3 if bias is None else split(g, bias, 0, [width, width, bias.shape[0] - 2 * width])
    query, key, value = (
        call[i] if call[i].rank == 4 else split_heads(g, add_bias(g, call[i], biases[i]), heads)
        for i in range(3)
    )
    if (past := call.optional(6)) is not None:
        key, value = concatenate(g, [past, key], 2), concatenate(g, [call[7], value], 2)
    earlier = past.shape[2] if past else 0
    return [_attend(g, call, [query, key, value], earlier, call.optional(4), call.optional(5)), key, value]


def rotate(g: OnnxBuilder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn the leading pairs of each head by the angles of `positions`, which is [batch, sequence]."""
    pairs, size = cos.shape[1], x.shape[3]
    cos, sin = (unsqueeze(g, widened(g, look_up(g, table, positions)), [1]) for table in (cos, sin))
    turned, kept = split(g, x, 3, [2 * pairs, size - 2 * pairs])
    axis = 4 if interleaved else 3
    turned = g.reshape(turned, [*x.shape[:3], *((pairs, 2) if interleaved else (2, pairs))])
    a, b = (widened(g, select(g, turned, axis, i)) for i in range(2))
    turned = cast(g, stack(g, [a * cos - b * sin, b * cos + a * sin], axis), x.dtype)
    return concatenate(g, [g.reshape(turned, [*turned.shape[:3], 2 * pairs]), kept], 3)


def _rotary_embedding(g: OnnxBuilder, call: Call) -> Value:
    call.only("is_packed_batching", 0)
    call.ignore("scale")  # ONNX Runtime takes the angles from the tables alone.
    (x, positions, cos, sin), heads = (call[i] for i in range(4)), call.get("num_heads")
    if width := call.get("rotary_embedding_dim", 0):
        g.require_at_most(width // 2, cos.shape[1], "its tables are narrower than rotary_embedding_dim")
        cos, sin = (narrow(g, table, 1, 0, width // 2) for table in (cos, sin))
    if x.rank == 3:
        x = split_heads(g, x, heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:  # The first position alone.
        positions = along(g, g.iota(x.shape[2]), 1, 2) + g.reshape(positions, [])
    result = rotate(g, x, positions, cos, sin, bool(call.get("interleaved", 0)))
    return result if call[0].rank == 4 else merge_heads(g, result)


MICROSOFT_OPERATORS: dict[str, Operator] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantized_attention,
    "RotaryEmbedding": _rotary_embedding,
}
