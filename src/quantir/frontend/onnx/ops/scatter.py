"""Operators that write elements by index."""

from __future__ import annotations

from quantir.errors import ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.indexing import coordinates, from_front
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.frontend.onnx.ops.unsupported import refuse
from quantir.graph import Value
from quantir.graph.casts import cast, widened
from quantir.graph.movement import put_along, scatter, unsqueeze
from quantir.shape_library.movement import axis_in
from quantir.shape_library.symbolic import minimum

_COMBINE = {"none": "", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _scatter(g: OnnxBuilder, call: Call) -> Value | list[Value]:
    """Updates are applied in row-major order, so the last one for an element wins."""
    x, indices, updates = call[0], call[1], call[2]
    if (reduction := call.choice("reduction", *_COMBINE, "mean")) == "mean":
        return refuse(g, call, "reduction='mean' is not supported. Divide a scattered sum by its count.")
    if updates.dtype != x.dtype:
        raise ShapeError(f"the updates are {updates.dtype.name}, but the data is {x.dtype.name}")
    g.require_at_most(minimum(updates.count, 1), x.count, "an index is out of range: the data is empty")
    if combine := _COMBINE[reduction]:
        x, updates = widened(g, x), widened(g, updates)
    if call.op == "ScatterND":
        if indices.shape[-1] == 0:  # Each update is a whole tensor, and so the one entry of a new axis.
            x, indices = unsqueeze(g, x, [0]), g.broadcast(g.constant(0), (*indices.shape[:-1], 1))
        columns, follows = coordinates(g, x, indices, 0)
        require_shape(g, updates, [*indices.shape[:-1], *x.shape[len(columns) :]], "its update tensor")
        result = g.reshape(scatter(g, x, updates, columns, follows, combine), call[0].shape)
    else:
        axis = axis_in(call.get("axis", 0), x.rank)
        require_shape(g, updates, indices.shape, "its update tensor")
        result = put_along(g, x, updates, from_front(g, indices, x.shape[axis]), axis, combine)
    return cast(g, result, call[0].dtype)


OPERATORS: dict[str, Operator] = dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), _scatter)
