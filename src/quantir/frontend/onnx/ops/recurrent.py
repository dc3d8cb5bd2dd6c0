"""LSTM and ONNX Runtime's DynamicQuantizeLSTM, unrolled over a sequence of fixed length."""

from __future__ import annotations

from collections.abc import Callable

from quantir.errors import InvalidModelError
from quantir.frontend.onnx.ops.contractions import matmul
from quantir.frontend.onnx.ops.indexing import gather
from quantir.frontend.onnx.ops.movement import along, concatenate, expand, move_axis, split, unsqueeze
from quantir.frontend.onnx.ops.qoperators import dynamic_matmul
from quantir.frontend.onnx.ops.reductions import add_bias
from quantir.frontend.onnx.trace import Call, Operator, Trace, Value

MAX_LENGTH = 256
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


def _direction(g: Trace, call: Call, x: Value, length: int, index: int, reverse: bool) -> list[Value]:
    """All hidden states, the last one and the last cell, for `x` of [sequence, batch, features]."""

    def own(position: int) -> Value | None:
        given = call.optional(position)
        return given and gather(
            g, given, g.constant(index), int(position in (5, 6) and call.get("layout", 0))
        )

    def projection(position: int) -> Callable[[Value], Value]:
        weight, scale, zero_point = own(position), own(6 + 2 * position), own(7 + 2 * position)
        if weight is None:
            raise InvalidModelError("its weights are missing")
        if scale is None:
            return lambda rows: matmul(g, rows, weight, transpose_rhs=True)
        return lambda rows: dynamic_matmul(g, rows, weight, scale, zero_point)

    def activate(kind: str, gate: Value, peephole: int | None = None) -> Value:
        if peepholes and peephole is not None:
            gate = g.op("Add", gate, g.op("Mul", peepholes[peephole], cell))
        return g.op(kind, g.op("Clip", gate, -clip, clip) if (clip := call.get("clip")) else gate)

    size, lengths, recur = call.need("hidden_size"), call.optional(4), projection(2)
    bias, peepholes = own(3), split(g, weights, 0, [size] * 3) if (weights := own(7)) else []
    inputs = add_bias(g, projection(1)(x), bias and g.op("Add", *split(g, bias, 0, [4 * size] * 2)))
    zeros = expand(g, g.constant(0, x.dtype), [x.shape[1], size])
    hidden, cell, states = own(5) or zeros, own(6) or zeros, {}
    for time in reversed(range(length)) if reverse else range(length):
        gates = g.op("Add", gather(g, inputs, g.constant(time), 0), recur(hidden))
        admit, output, forget, candidate = split(g, gates, 1, [size] * 4)
        admit, before = activate("Sigmoid", admit, 0), (hidden, cell)
        forget = g.op("Sub", 1, admit) if call.get("input_forget", 0) else activate("Sigmoid", forget, 2)
        cell = g.op("Add", g.op("Mul", forget, cell), g.op("Mul", admit, activate("Tanh", candidate)))
        states[time] = hidden = g.op("Mul", activate("Sigmoid", output, 1), g.op("Tanh", cell))
        if lengths is not None:
            running = along(g, g.op("Less", time, lengths), 0, 2)
            states[time] = g.op("Where", running, hidden, 0)
            hidden, cell = g.op("Where", running, hidden, before[0]), g.op("Where", running, cell, before[1])
    return [concatenate(g, [unsqueeze(g, states[time], [0]) for time in range(length)], 0), hidden, cell]


def _lstm(g: Trace, call: Call) -> list[Value]:
    layout, directions = call.get("layout", 0), _DIRECTIONS[call.get("direction", "forward")]
    x = move_axis(g, call[0], layout, 0)
    length, batch, _ = x.shape
    usual = _ACTIVATIONS * len(directions)
    if [name.capitalize() for name in call.get("activations", usual)] != usual:
        problem = "only the default activations are supported"
    elif not isinstance(length, int) or not 0 < length <= MAX_LENGTH:
        problem = f"its sequence length is {length}, not a fixed one up to {MAX_LENGTH}. Give example inputs."
    else:
        problem = ""
    if isinstance(length, int) and not problem:
        runs = [_direction(g, call, x, length, index, reverse) for index, reverse in enumerate(directions)]
        results = [concatenate(g, [unsqueeze(g, run[i], [-3]) for run in runs], -3) for i in range(3)]
    else:
        state = (len(directions), batch, call.need("hidden_size"))
        results = [g.unknown(x.dtype, shape) for shape in ((length, *state), state, state)]
        g.record("Unsupported", [x], results, reason=problem)
    return [move_axis(g, result, -2, 0) if layout else result for result in results]


OPERATORS: dict[str, Operator] = {"LSTM": _lstm}
MICROSOFT_OPERATORS: dict[str, Operator] = {"DynamicQuantizeLSTM": _lstm}
