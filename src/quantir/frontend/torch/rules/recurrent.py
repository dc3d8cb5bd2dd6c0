"""LSTM, unrolled over its steps. PyTorch's decompositions do the same for GRU and plain RNN."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer
from quantir.graph.recurrent import lstm_cell

rules = Rules("Recurrent layers", folds=False)


@rules("aten.lstm.input")
def lstm(
    t: Tracer, x: Tensor, state: list[Tensor], weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    if training and dropout and layers > 1:
        raise UnsupportedError("it applies dropout; call `model.eval()`")
    x = x.transpose(0, 1) if batch_first else x
    if not isinstance(x.shape[0], int):
        raise UnsupportedError("its number of steps is dynamic")
    directions = 2 if bidirectional else 1
    each = len(weights) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * each : (index + 1) * each]
            output, *final = _sweep(
                t, x, state[0][index], state[1][index], own, has_biases, index % directions == 1
            )
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1)
    results = x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))
    # Eager mode gives a layer without a projection to oneDNN, as one op that autocast narrows.
    is_narrowed = t.autocast and torch.backends.mkldnn.enabled and each % 2 == 0 and x.dtype != torch.float64
    return tuple(result.to(t.autocast) for result in results) if is_narrowed else results


def _sweep(
    t: Tracer,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: list[Tensor],
    has_biases: bool,
    backwards: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer. The inputs of all steps share one matmul."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    steps, outputs = F.linear(x, weights[0], input_bias).unbind(), []
    for step in steps[::-1] if backwards else steps:
        admit, keep, update, show = (step + F.linear(hidden, weights[1], hidden_bias)).chunk(4, -1)
        totals = t.for_builder([total.to(cell.dtype) for total in (admit, keep, show, update)])
        hidden, cell = (t.traced(each, admit.shape) for each in lstm_cell(t.g, totals, t.value(cell)))
        if len(weights) % 2:
            hidden = F.linear(hidden, weights[-1])
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if backwards else outputs), hidden, cell
