"""Layers that keep their state in variable tensors, from call to call."""

from __future__ import annotations

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantir.errors import UnsupportedError
from quantir.frontend.tflite.node import Converter, Node, activated, by_type, to_result
from quantir.frontend.tflite.ops.arithmetic import dequantized
from quantir.frontend.tflite.ops.contractions import INT32, Product, dynamic_range
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.contractions import add_bias
from quantir.graph.fixed_point import requantize
from quantir.graph.movement import concatenate, move_axis, narrow, split, unsqueeze
from quantir.graph.recurrent import sweep
from quantir.graph.reductions import reduce


def _float_product(g: Builder, node: Node, x: Value, index: int) -> Value:
    """`x` times the transpose of an input, which is floats or dynamic-range weights."""
    weight, asymmetric = node[index], node.get("asymmetricQuantizeInputs", False)
    if weight.is_float:
        return Product().of_floats(g, x, weight)
    return dynamic_range(g, Product(), x, weight, node.tensor(index).parameters()[0], asymmetric)


def _svdf(g: Builder, node: Node) -> Value:
    """Each filter's latest features are weighed over time, and each unit adds up `rank` filters."""
    x, state, (filters, memory), rank = node[0], node[4], node[2].shape, node.need("rank")
    if x.is_float:
        features, weights = _float_product(g, node, x, 1), dequantized(g, node, 2)
    else:
        zeros = [g.constant(node.tensor(0).affine.zero_point, x.dtype), g.constant(0, node[1].dtype)]
        total = Product().of_codes(g, x, node[1], zeros, INT32)
        features = requantize(g, total, node.scale(0) * node.scale(1) / node.scale(4), state.dtype)
        weights = cast(g, node[2], np.int32)
    history = narrow(g, g.reshape(state, [x.shape[0], filters, memory]), 2, 1, memory - 1)
    history = concatenate(g, [history, unsqueeze(g, features, [2])], 2)
    node.context.assign(node.tensor(4), g.reshape(history, state.shape))
    terms = g.reshape(cast(g, history, weights.dtype) * weights, [x.shape[0], filters // rank, rank * memory])
    total = add_bias(g, reduce(g, "add", terms, [2], keep=False), node.optional(3))
    if x.is_float:
        return activated(g, node, total)
    node.ignore("fusedActivationFunction", "asymmetricQuantizeInputs")  # The integer kernel applies neither.
    return to_result(g, node, total, node.ratio(4, 2))


def _lstm(g: Builder, node: Node) -> Value:
    """Inputs 1, 5 and 12 begin the weights, recurrent weights and biases of the four gates."""
    node.only("fusedActivationFunction", schema.ActivationFunctionType.TANH)
    time_axis, limit = 0 if node.get("timeMajor") else 1, node.get("cellClip", 0)
    x = move_axis(g, node[0], time_axis, 0)
    if node.optional(1) is None:
        raise UnsupportedError("it has no input gate, and coupled gates are not supported")
    ahead = concatenate(g, [_float_product(g, node, x, 1 + i) + node[12 + i] for i in range(4)], 2)

    def step(row: Value, hidden: Value, cell: Value) -> list[Value]:
        parts = enumerate(split(g, row, 1, [cell.shape[1]] * 4))
        admit, keep, candidate, show = (part + _float_product(g, node, hidden, 5 + i) for i, part in parts)
        cell = g.map("sigmoid", keep) * cell + g.map("sigmoid", admit) * g.map("tanh", candidate)
        cell = g.clip(cell, -limit, limit) if limit > 0 else cell
        return [g.map("sigmoid", show) * g.map("tanh", cell), cell]

    states = [g.reshape(node[index], [x.shape[1], node[1].shape[0]]) for index in (18, 19)]
    outputs, *last = sweep(g, ahead, states, step)
    for index, state in enumerate(last, 18):
        node.context.assign(node.tensor(index), g.reshape(state, node[index].shape))
    return move_axis(g, outputs, 0, time_axis)


CONVERTERS: dict[str, Converter] = {"SVDF": _svdf, "UNIDIRECTIONAL_SEQUENCE_LSTM": by_type(_lstm)}
