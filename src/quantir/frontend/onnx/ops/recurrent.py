"""RNN, GRU, LSTM and ONNX Runtime's DynamicQuantizeLSTM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from quantir.errors import InvalidModelError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.movement import require_shape
from quantir.frontend.onnx.ops.qoperators import dynamic_matmul
from quantir.graph import Value
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import move_axis, select, split, stack
from quantir.graph.recurrent import Activation, lstm_cell, sweep
from quantir.graph.reductions import require_all
from quantir.shape_library.symbolic import Extent

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_X, _W, _R, _BIAS, _LENGTHS, _HIDDEN, _CELL, _PEEPHOLES = range(8)

# Each activation, with the defaults of the parameters that it takes. None marks one that must be given.
_ACTIVATIONS: dict[str, dict[str, float | None]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Affine": {"alpha": None, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "ScaledTanh": {"alpha": None, "beta": None},
    "ThresholdedRelu": {"alpha": 1.0},
}


def _activate(g: OnnxBuilder, name: str, parameters: Mapping[str, Any], x: Value) -> Value:
    if name == "Affine":
        return x * parameters["alpha"] + parameters["beta"]
    if name == "ScaledTanh":
        return g.map("tanh", x * parameters["beta"]) * parameters["alpha"]
    return g.op(name, x, **parameters)


def _activations(g: OnnxBuilder, call: Call, usual: Sequence[str]) -> Iterator[Activation]:
    """Each takes the next alpha and beta if it has a use for them. RNN's default names two, even for one."""
    names, spellings = call.get("activations", usual), {name.lower(): name for name in _ACTIVATIONS}
    if len(names) != len(usual) and (call.op, len(names)) != ("RNN", 2):
        raise InvalidModelError(f"it names {len(names)} activations, but takes {len(usual)}")
    given = {key: list(call.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    for spelling in names[: len(usual)]:
        if (name := spellings.get(spelling.lower())) is None:
            raise InvalidModelError(f"{spelling!r} is not one of the activations {list(_ACTIVATIONS)}")
        parameters = {key: given[key].pop(0) if given[key] else n for key, n in _ACTIVATIONS[name].items()}
        if missing := [key for key, value in parameters.items() if value is None]:
            raise InvalidModelError(f"{name} needs an activation_{missing[0]}")
        yield functools.partial(_activate, g, name, parameters)


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction."""

    g: OnnxBuilder
    call: Call
    index: int
    size: Extent
    activations: Sequence[Activation]

    def own(self, position: int, axis: int = 0) -> Value | None:
        given = self.call.optional(position)
        return given and select(self.g, given, axis, self.index)

    def projection(self, position: int) -> Callable[[Value], Value]:
        """The product with W or R. DynamicQuantizeLSTM has a scale and a zero point for each."""
        weight = select(self.g, self.call[position], 0, self.index)
        scale, zero_point = self.own(6 + 2 * position), self.own(7 + 2 * position)
        if scale is None:
            return lambda rows: matmul(self.g, rows, weight, transpose_rhs=True)
        return lambda rows: dynamic_matmul(self.g, rows, weight, scale, zero_point)

    def biases(self, gates: int) -> Sequence[Value | None]:
        """Those of the input and of the hidden state."""
        bias = self.own(_BIAS)
        return split(self.g, bias, 0, [gates * self.size] * 2) if bias else [None, None]

    def inputs(self, x: Value, gates: int) -> Value:
        """What the input and both biases add to the gates, at every step."""
        first, second = self.biases(gates)
        return add_bias(self.g, self.projection(_W)(x), first and add_bias(self.g, first, second))

    def gate(self, which: int, x: Value) -> Value:
        clip = self.call.get("clip")
        return self.activations[which](x if clip is None else self.g.clip(x, -clip, clip))


Cell: TypeAlias = tuple[Value, Callable[..., list[Value]]]
"""What the input adds to the gates at every step, and the function from a step's share and the states to the
next states."""


def _rnn(g: OnnxBuilder, d: _Direction, x: Value) -> Cell:
    recur = d.projection(_R)
    return d.inputs(x, 1), lambda inputs, hidden: [d.gate(0, inputs + recur(hidden))]


def _gru(g: OnnxBuilder, d: _Direction, x: Value) -> Cell:
    sizes, (input_bias, bias) = [2 * d.size, d.size], d.biases(3)
    is_linear = d.call.get("linear_before_reset", 0)
    weight = select(g, d.call[_R], 0, d.index)
    weights, biases = split(g, weight, 0, sizes), split(g, bias, 0, sizes) if bias else [None, None]

    def recur(rows: Value, weight: Value, bias: Value | None) -> Value:
        return add_bias(g, matmul(g, rows, weight, transpose_rhs=True), bias)

    def step(inputs: Value, hidden: Value) -> list[Value]:
        gates, candidate = split(g, inputs, 1, sizes)
        parts = (
            split(g, recur(hidden, weight, bias), 1, sizes)
            if is_linear
            else [recur(hidden, weights[0], biases[0])]
        )
        keep, reset = split(g, d.gate(0, gates + parts[0]), 1, [d.size] * 2)
        recalled = reset * parts[1] if is_linear else recur(reset * hidden, weights[1], biases[1])
        return [(1 - keep) * d.gate(1, candidate + recalled) + keep * hidden]

    return add_bias(g, d.projection(_W)(x), input_bias), step


def _lstm(g: OnnxBuilder, d: _Direction, x: Value) -> Cell:
    """As in ONNX Runtime, `clip` bounds the gates and not the cell."""
    recur, weights = d.projection(_R), d.own(_PEEPHOLES)
    peepholes = [split(g, weights, 0, [d.size] * 3)[i] for i in (0, 2, 1)] if weights else []
    activations: list[Activation] = [lambda x: d.gate(0, x), lambda x: d.gate(1, x), d.activations[2]]

    def step(inputs: Value, hidden: Value, cell: Value) -> list[Value]:
        admit, output, forget, candidate = split(g, inputs + recur(hidden), 1, [d.size] * 4)
        coupled = bool(d.call.get("input_forget", 0))
        return lstm_cell(g, [admit, forget, output, candidate], cell, activations, peepholes, coupled)

    return d.inputs(x, 4), step


@dataclass(frozen=True)
class _Kind:
    cell: Callable[[OnnxBuilder, _Direction, Value], Cell]
    activations: Sequence[str]
    states: Sequence[int]


_KINDS = {
    "GRU": _Kind(_gru, ["Sigmoid", "Tanh"], [_HIDDEN]),
    "LSTM": _Kind(_lstm, ["Sigmoid", "Tanh", "Tanh"], [_HIDDEN, _CELL]),
    "RNN": _Kind(_rnn, ["Tanh"], [_HIDDEN]),
}


def _sweep(g: OnnxBuilder, kind: _Kind, d: _Direction, x: Value, backwards: bool) -> list[Value]:
    (inputs, step), shape = kind.cell(g, d, x), [x.shape[1], d.size]
    given = [d.own(position, d.call.get("layout", 0)) for position in kind.states]
    states = [
        g.reshape(each, shape) if each else g.broadcast(g.constant(0, x.dtype), shape) for each in given
    ]
    return sweep(g, inputs, states, step, backwards, d.call.optional(_LENGTHS))


def _check_inputs(g: OnnxBuilder, call: Call, kind: _Kind, length: Extent, state: Sequence[Extent]) -> None:
    directions, batch, size = state
    initial = (batch, directions, size) if call.get("layout", 0) else state
    shapes = {_LENGTHS: [batch], **dict.fromkeys(kind.states, initial)}
    for position in (_W, _R, _BIAS, *shapes):
        if (given := call.optional(position)) is not None:
            wanted = shapes.get(position, [directions, *given.shape[1:]])
            require_shape(g, given, wanted, f"its input {position}")
    if (lengths := call.optional(_LENGTHS)) is not None:
        inside = g.clip(lengths, 0, length).equals(lengths)
        require_all(g, inside, f"its sequence_lens must be from 0 to {length}")


def _recurrent(g: OnnxBuilder, call: Call) -> list[Value]:
    kind, layout = _KINDS[call.op.removeprefix("DynamicQuantize")], call.choice("layout", 0, 1)
    directions, x = _DIRECTIONS[call.choice("direction", *_DIRECTIONS)], move_axis(g, call[_X], layout, 0)
    length, batch, _ = x.shape
    size = call.get("hidden_size") or call[_R].shape[2 if call.op in _KINDS else 1]
    state = (len(directions), batch, size)
    _check_inputs(g, call, kind, length, state)
    activations, runs = _activations(g, call, [*kind.activations] * len(directions)), []
    for index, backwards in enumerate(directions):
        direction = _Direction(g, call, index, size, [next(activations) for _ in kind.activations])
        runs.append(_sweep(g, kind, direction, x, backwards))
    results = [stack(g, each, -3) for each in zip(*runs, strict=True)]
    return [move_axis(g, result, -2, 0) if layout else result for result in results]


OPERATORS: dict[str, Operator] = dict.fromkeys(_KINDS, _recurrent)
MICROSOFT_OPERATORS: dict[str, Operator] = {"DynamicQuantizeLSTM": _recurrent}
