"""Writing attention with an online softmax, so that no more than a tile of scores ever exists.

For each block of keys:

    scores = mask(queries @ keys.T)
    peak'  = max(peak, scores)
    totals = totals * exp(peak - peak') + exp(scores - peak') @ values

The same sum of the weights alone is what `totals` are divided by at the end.
"""

from __future__ import annotations

import math

import numpy as np

from quantir.backends.triton.codegen import operations
from quantir.backends.triton.codegen.emitter import Emitter, Value
from quantir.backends.triton.codegen.products import multiply, operand
from quantir.backends.triton.codegen.reductions import combine_lanes
from quantir.backends.triton.contractions.attention import FusedAttention
from quantir.loops.expr import F32, at_least, const
from quantir.runtime.triton.targets import TritonTarget


def write_attention(emit: Emitter, attention: FusedAttention, first_row: str, target: TritonTarget) -> Value:
    source, (position, channel), dtype = emit.source, attention.k, attention.sums.dtype
    row, column, zero = emit.value(attention.row), emit.value(attention.column), const(0, dtype)
    exp = "tl.exp" if dtype == F32 else "libdevice.exp"
    # A finite start keeps a block of hidden keys from giving -inf - -inf.
    peak = emit.filled(const(np.finfo(dtype).min, dtype), row.lanes)
    weight, totals = emit.filled(zero, row.lanes), emit.filled(zero, row.lanes | column.lanes)
    query = _query(emit, attention, "0") if emit.is_one_step(channel, "DEPTH") else None

    stop, start = emit.text(position.size), source.fresh("j")
    if attention.op.causal:
        stop = source.let(f"tl.minimum({first_row} + ROWS, {stop})")
    with emit.block(f"for {start} in range(0, {stop}, STEPS)"):
        keys, scores = _scores(emit, attention, query, start, target)
        # The peak need not see a NaN, which reaches the result through its own exponential.
        highest = combine_lanes(emit, "arith.maxnumf", dtype, scores, keys.lanes)
        updated = source.let(f"tl.maximum({peak.text}, {highest.text})")
        decay = source.let(f"{exp}({peak.text} - {updated})")
        weights = emit.let(f"{exp}({scores.text} - {updated})", scores)
        added = combine_lanes(emit, "arith.addf", dtype, weights, keys.lanes)
        values = operand(emit, attention.value, emit.spread(position, start, "STEPS", 0), column)
        narrow = f"{weights.text}.to({operations.triton_type(attention.value.dtype)})"
        total = multiply(narrow, values.text, f"{totals.text} * {decay}", attention.value.dtype, target)
        source.line(f"{totals.text} = {total}")
        source.line(f"{weight.text} = {weight.text} * {decay} + {added.text}")
        source.line(f"{peak.text} = {updated}")

    is_defined = f"{weight.text} > 0" if attention.op.zero_nan else emit.text(at_least(position.size, 1))
    one = emit.text(const(1, dtype))
    inverse = source.let(operations.spell("arith.divf", [one, weight.text], dtype, dtype))
    return emit.let(f"tl.where({is_defined}, {totals.text} * {inverse}, {emit.text(zero)})", totals)


def _scores(
    emit: Emitter, attention: FusedAttention, query: Value | None, start: str, target: TritonTarget
) -> tuple[Value, Value]:
    """The positions of a block of keys, and their scores, which are -inf past the last key."""
    row, hidden = emit.value(attention.row), const(-math.inf, attention.sums.dtype)
    with emit.scope():
        keys = emit.spread(attention.k[0], start, "STEPS", 1)
        emit.bind(attention.product, _products(emit, attention, query, keys, target))
        scores = emit.broadcast(emit.value(attention.score), row.lanes | keys.lanes)
        if attention.op.causal:
            is_seen = f"{keys.text} <= {row.text}"
            scores = emit.let(f"tl.where({is_seen}, {scores.text}, {emit.text(hidden)})", scores)
        return keys, emit.masked(scores, keys.lanes, hidden)


def _query(emit: Emitter, attention: FusedAttention, start: str) -> Value:
    with emit.scope():
        channels = emit.spread(attention.k[1], start, "DEPTH", 1)
        return operand(emit, attention.lhs, channels, emit.value(attention.row))


def _products(
    emit: Emitter, attention: FusedAttention, query: Value | None, keys: Value, target: TritonTarget
) -> Value:
    """Of a tile's queries with a block of keys. Without a `query`, its channels take several steps."""
    channel, source = attention.k[1], emit.source
    total = emit.filled(const(0, attention.sums.dtype), emit.value(attention.row).lanes | keys.lanes)
    start = "0" if query else source.fresh("j")
    with emit.scope() if query else emit.block(f"for {start} in range(0, {emit.text(channel.size)}, DEPTH)"):
        query = query or _query(emit, attention, start)
        key = operand(emit, attention.key, emit.spread(channel, start, "DEPTH", 0), keys)
        product = multiply(query.text, key.text, total.text, attention.key.dtype, target)
        source.line(f"{total.text} = {product}")
    return total
