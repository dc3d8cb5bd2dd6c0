"""`torch.ops.quantir.recurrent`: the layers of an LSTM, a GRU or a plain RNN, as one op.

torch.export finds the shapes of PyTorch's own recurrent ops by running each step, which fixes their number.
This op has a shape function, so the stand-in of a model calls it instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantir.frontend.torch import autocast
from quantir.frontend.torch.dynamic_ranges import quantized_by_its_range

Cell = Callable[..., list[Tensor]]
"""From what one step's input adds to the gates, and the states, to the next states."""

Sweep = Callable[[Tensor, Sequence[Tensor], Cell, bool], Sequence[Tensor]]
"""As `graph.recurrent.sweep`: takes the inputs, the states, the cell and whether to go backwards."""


def _lstm(inputs: Tensor, recalled: Tensor, _hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, keep, update, show = (inputs + recalled).to(cell.dtype).chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * update.tanh()
    return [show.sigmoid() * cell.tanh(), cell]


def _gru(inputs: Tensor, recalled: Tensor, hidden: Tensor) -> list[Tensor]:
    given, known = inputs.chunk(3, -1), recalled.chunk(3, -1)
    reset, keep = ((given[gate] + known[gate]).sigmoid() for gate in (0, 1))
    candidate = (given[2] + known[2] * reset).tanh()
    return [(hidden - candidate) * keep + candidate]


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda inputs, recalled, _: [(inputs + recalled).tanh()],
    "rnn_relu": lambda inputs, recalled, _: [(inputs + recalled).relu()],
}


@dataclass(frozen=True)
class Layers:
    """The op's options. With a `highest_code`, what each weight multiplies is quantized by its range."""

    kind: str
    has_biases: bool
    bidirectional: bool
    batch_first: bool
    highest_code: int = 0

    def run(
        self, x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], sweep: Sweep
    ) -> list[Tensor]:
        """The outputs, and the last states. `weights` are in the order of PyTorch's own ops."""
        x = x.transpose(0, 1) if self.batch_first else x
        directions, count = 1 + self.bidirectional, states[0].shape[0]
        each, finals = len(weights) // count, []
        for first in range(0, count, directions):
            outputs = []
            for index in range(first, first + directions):
                own = weights[index * each : (index + 1) * each]
                inputs = self._linear(x, own, 0)  # All steps share this matmul.
                cell = functools.partial(self._step, own)
                output, *final = sweep(inputs, [state[index] for state in states], cell, index > first)
                outputs.append(output)
                finals.append(final)
            x = torch.cat(outputs, -1)
        return [x.transpose(0, 1) if self.batch_first else x, *map(torch.stack, zip(*finals, strict=True))]

    def _linear(self, x: Tensor, own: Sequence[Tensor], which: int) -> Tensor:
        x = quantized_by_its_range(x, self.highest_code) if self.highest_code else x
        return F.linear(x, own[which], own[2 + which] if self.has_biases else None)

    def _step(self, own: Sequence[Tensor], inputs: Tensor, *states: Tensor) -> list[Tensor]:
        hidden, *rest = CELLS[self.kind](inputs, self._linear(states[0], own, 1), *states)
        hidden = F.linear(hidden, own[-1]) if len(own) % 2 else hidden  # An LSTM's projection.
        return [hidden.to(states[0].dtype), *rest]


def _in_python(inputs: Tensor, states: Sequence[Tensor], cell: Cell, backwards: bool) -> list[Tensor]:
    outputs = []
    for row in inputs.flip(0) if backwards else inputs:
        states = cell(row, *states)
        outputs.append(states[0])
    return [torch.stack(outputs[::-1] if backwards else outputs), *states]


@torch.library.custom_op("quantir::recurrent", mutates_args=())
def recurrent(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    kind: str,
    has_biases: bool,
    bidirectional: bool,
    batch_first: bool,
    highest_code: int,
) -> list[Tensor]:
    layers = Layers(kind, has_biases, bidirectional, batch_first, highest_code)
    return [each.contiguous() for each in layers.run(x, states, weights, _in_python)]


@recurrent.register_fake
def _shapes(x: Tensor, states: list[Tensor], _weights: Any, *options: Any) -> list[Tensor]:
    width = states[0].shape[-1] * (1 + Layers(*options).bidirectional)
    return [x.new_empty((*x.shape[:2], width)), *(state.new_empty(state.shape) for state in states)]


class _AsOneOp(TorchFunctionMode):
    """It leaves alone packed sequences, dropout, and autocast, under which only PyTorch knows the dtypes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = getattr(function, "__name__", "")
        if kind in CELLS and isinstance(args[3], bool) and autocast.current_dtype() is None:
            x, state, weights, has_biases, layers, dropout, training, bidirectional, batch_first = args
            if not (training and dropout and layers > 1):
                states = list(state) if kind == "lstm" else [state]
                return tuple(recurrent(x, states, weights, kind, has_biases, bidirectional, batch_first, 0))
        return function(*args, **(kwargs or {}))


def as_one_op(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The `forward` of a recurrent module, made to call `recurrent`."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _AsOneOp():
            return forward(*args, **kwargs)

    return call
