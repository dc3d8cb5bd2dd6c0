"""Operators of the opsets before 7, as calls of their versions in opset 7.

`onnx.version_converter` is not used. It needs fixed shapes to convert broadcasting, and leaves PRelu's slope
on the wrong axis.
"""

from __future__ import annotations

import onnx

from quantir.errors import UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder
from quantir.graph import Value
from quantir.graph.movement import broadcast_onto
from quantir.shape_library.movement import axis_in

MODERN_OPSET = 7

_FIRST_CLEAR_VERSIONS = {"Pad": 2, "Split": 2, "Tile": 6, "Upsample": 7}
"""The first opset in which each of these has a clear definition."""
_FIRST_DEFAULTS: dict[str, tuple[int, dict[str, float]]] = {
    "Concat": (4, {"axis": 1}),
    "Selu": (6, {"alpha": 1.6732, "gamma": 1.0507}),
}
"""Defaults that held until an opset."""
_WITHOUT_EFFECT = ("consumed_inputs", "output_sequence")


def _from_axis(g: OnnxBuilder, x: Value, onto: Value, axis: int | None) -> Value:
    """`x`, with its first axis at `axis` of the other operand."""
    if axis is not None and x.count != 1:
        x = g.reshape(x, (*x.shape, *[1] * (onto.rank - axis_in(axis, onto.rank) - x.rank)))
    return broadcast_onto(g, x, onto.shape)


def modernized(g: OnnxBuilder, call: Call) -> Call:
    if call.opset < (first := _FIRST_CLEAR_VERSIONS.get(call.op, 0)):
        raise UnsupportedError(f"it is supported from opset {first}. Export the model with a newer one.")
    until, defaults = _FIRST_DEFAULTS.get(call.op, (0, {}))
    given = {**(defaults if call.opset < until else {}), **call.attributes}
    attributes = {name: value for name, value in given.items() if name not in _WITHOUT_EFFECT}
    inputs = list(call.inputs)
    if call.op in ("BatchNormalization", "Dropout") and not attributes.pop("is_test", 0):
        raise UnsupportedError("it runs in training mode. Export the model in evaluation mode.")
    if call.op == "Gemm":
        attributes.pop("broadcast", None)
    elif "broadcast" in onnx.defs.get_schema(call.op, call.opset).attributes:
        axis = attributes.pop("axis", None)
        inputs[1] = _from_axis(g, call[1], call[0], axis if attributes.pop("broadcast", 0) else None)
    elif call.op == "PRelu" and call[1].rank == 1 < call[0].rank:  # A slope for each channel.
        inputs[1] = _from_axis(g, call[1], call[0], 1)
    elif call.op == "Cast" and isinstance(attributes.get("to"), str):
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"].upper())
    elif call.op == "Reshape" and call.opset < 5:
        inputs.append(g.constant(attributes.pop("shape", []), "int64"))
    return Call(call.domain, call.op, MODERN_OPSET, inputs, attributes, call.outputs)
