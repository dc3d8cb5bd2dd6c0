"""LSTM, GRU and plain RNN, as loops over their steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.recurrent import CELLS, Cell, Layers
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value
from quantir.graph.recurrent import sweep
from quantir.torch_internals import OpOverload

rules = Rules("Recurrent layers", folds=False)


def _sweep(t: Tracer, inputs: Tensor, states: Sequence[Tensor], cell: Cell, backwards: bool) -> list[Tensor]:
    shapes = [inputs.shape[1:], *(state.shape for state in states)]

    def step(*values: Value) -> list[Value]:
        with t.region():
            return list(map(t.value, cell(*map(t.traced, values, shapes))))

    results = sweep(t.g, t.value(inputs), list(map(t.value, states)), step, backwards)
    return list(map(t.traced, results, [(inputs.shape[0], *states[0].shape), *shapes[1:]]))


@rules("quantir.recurrent")
def recurrent(
    t: Tracer, x: Tensor, states: list[Tensor], weights: list[Tensor], *options: Any
) -> list[Tensor]:
    return Layers(*options).run(x, states, weights, functools.partial(_sweep, t))


@rules.each(" ".join(CELLS), "input")
def layers(
    op: OpOverload, t: Tracer, x: Tensor, state: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, count, dropout, training, bidirectional, batch_first = options
    if training and dropout and count > 1:
        raise UnsupportedError("it applies dropout; call `model.eval()`")
    kind = op.overloadpacket.__name__
    states = state if kind == "lstm" else [state]
    results = recurrent(t, x, states, weights, kind, has_biases, bidirectional, batch_first)
    # Eager mode gives an LSTM without a projection to oneDNN, as one op that autocast narrows.
    is_one_op = kind == "lstm" and torch.backends.mkldnn.enabled and len(weights) // len(states[0]) % 2 == 0
    is_narrowed = t.autocast and (is_one_op or kind.startswith("rnn")) and x.dtype != torch.float64
    return tuple(result.to(t.autocast) if is_narrowed else result for result in results)
