"""TfIdfVectorizer, on tokens that are integers."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.unsupported import refuse
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.movement import along, put_along, take, unsqueeze
from quantir.graph.reductions import reduce


def _vocabulary(call: Call) -> Iterator[tuple[Array, Array]]:
    """For each length that is counted, the [length, n-grams] tokens and the column of each n-gram."""
    pool, starts = np.array(call.get("pool_int64s", []), np.int64), call.need("ngram_counts")
    columns, lengths = (
        np.array(call.need("ngram_indexes")),
        range(call.need("min_gram_length"), call.need("max_gram_length") + 1),
    )
    for length, part in enumerate(np.split(pool, starts)[1:], 1):
        grams = part.reshape(-1, length)
        own, columns = np.split(columns, [len(grams)])
        if len(own) != len(grams) or (own < 0).any():
            raise InvalidModelError("its ngram_indexes do not give each n-gram a column")
        if length in lengths and len(grams):
            yield grams.T, own


def _occurrences(g: OnnxBuilder, rows: Value, grams: Array, skips: int) -> Value:
    """How often each n-gram is in each row. Every place is compared with every n-gram."""
    size, strides = rows.shape[1], along(g, g.iota(skips + 1) + 1, 0, 2)
    found = unsqueeze(g, g.iota(size) + strides * (len(grams) - 1) < size, [-1])
    for i, tokens in enumerate(grams):
        read = take(g, rows, g.map("minimum", g.iota(size) + strides * i, size - 1), 1)
        found = found & unsqueeze(g, read, [-1]).equals(g.constant(tokens))
    return reduce(g, "add", cast(g, found, np.float32), [1, 2], keep=False)


def _vectorize(g: OnnxBuilder, call: Call) -> Value | list[Value]:
    x, mode, skips = call[0], call.choice("mode", "TF", "IDF", "TFIDF"), call.need("max_skip_count")
    if call.get("pool_strings"):
        return refuse(g, call, "tokens that are strings are not supported. Number them first.")
    if x.rank not in (1, 2):
        raise ShapeError(f"its input has {x.rank} axes, but must have 1 or 2")
    rows = cast(g, x if x.rank == 2 else unsqueeze(g, x, [0]), np.int64)
    width, weights = max(call.need("ngram_indexes")) + 1, call.get("weights")
    result = g.broadcast(g.constant(0, np.float32), [rows.shape[0], width])
    for grams, columns in _vocabulary(call):
        counts = _occurrences(g, rows, grams, skips if len(grams) > 1 else 0)
        result = put_along(g, result, counts, g.broadcast(g.constant(columns), counts.shape), 1, "add")
    result = g.map("minimum", result, 1) if mode == "IDF" else result
    result = result * g.constant(weights[:width], np.float32) if weights and mode != "TF" else result
    return g.reshape(result, [*x.shape[:-1], width])


OPERATORS: dict[str, Operator] = {"TfIdfVectorizer": _vectorize}
