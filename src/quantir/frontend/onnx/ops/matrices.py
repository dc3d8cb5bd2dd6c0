"""Operators on square matrices."""

from __future__ import annotations

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.matrices import determinant


def _determinant(g: OnnxBuilder, call: Call) -> Value:
    if (x := call[0]).rank < 2:
        raise ShapeError(f"its input has rank {x.rank}, but must hold matrices")
    size = g.same(x.shape[-2], x.shape[-1], "its matrices are not square")
    return determinant(g, g.reshape(x, [*x.shape[:-2], size, size]))


OPERATORS: dict[str, Operator] = {"Det": _determinant}
