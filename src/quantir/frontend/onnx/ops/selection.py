"""Operators whose results have sizes that depend on the values of their inputs."""

from __future__ import annotations

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.selection import compress, nonzero, unique


def _compress(g: OnnxBuilder, call: Call) -> Value:
    """The condition may be shorter than the axis."""
    if call[1].rank != 1:
        raise ShapeError(f"its condition has rank {call[1].rank}, but must be a vector")
    return compress(g, call[0], call[1], call.get("axis"))


def _unique(g: OnnxBuilder, call: Call) -> list[Value]:
    """All NaNs count as one value, as they do in NumPy."""
    return list(unique(g, call[0], call.get("axis"), sort=bool(call.choice("sorted", 1, 0)), equal_nan=True))


OPERATORS: dict[str, Operator] = {
    "Compress": _compress,
    "NonZero": lambda g, call: nonzero(g, call[0]),
    "Unique": _unique,
}
