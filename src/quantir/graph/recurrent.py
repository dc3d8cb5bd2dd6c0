"""Recurrent layers: the cells that several frameworks share, and the loop over a sequence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from quantir.graph.builder import Builder
from quantir.graph.control_flow import repeat, row_of
from quantir.graph.movement import along, reverse
from quantir.graph.op import Value
from quantir.shape_library.symbolic import Extent

Activation = Callable[[Value], Value]


def lstm_cell(
    g: Builder,
    totals: Sequence[Value],
    cell: Value,
    activations: Sequence[Activation] = (),
    peepholes: Sequence[Value] = (),
    coupled: bool = False,
) -> list[Value]:
    """The next hidden state and cell. `totals` feed the input, forget and output gates, and the candidate.

    `activations` are for the gates, the candidate and the cell. `peepholes` weigh the cell into the gates.
    A `coupled` cell forgets as much as it admits.
    """
    gate, squash, show = activations or [partial(g.map, name) for name in ("sigmoid", "tanh", "tanh")]

    def opened(index: int, cell: Value) -> Value:
        total = totals[index]
        return gate(total + peepholes[index] * cell if peepholes else total)

    admit = opened(0, cell)
    keep = 1 - admit if coupled else opened(1, cell)
    cell = keep * cell + admit * squash(totals[3])
    return [opened(2, cell) * show(cell), cell]


def sweep(
    g: Builder,
    inputs: Value,
    states: Sequence[Value],
    cell: Callable[..., Sequence[Value]],
    backwards: bool = False,
    lengths: Value | None = None,
) -> list[Value]:
    """The first state after every step, and the last of each state. `inputs` are [steps, batch, features].

    `cell` takes one step's inputs and the states, and gives the next states. Past its entry in `lengths`, a
    sequence's outputs are 0, and so are the last states of an empty one.
    """
    steps = inputs.shape[0]

    def while_running(time: Extent, value: Value, otherwise: Value | int) -> Value:
        return value if lengths is None else g.where(along(g, lengths > time, 0, 2), value, otherwise)

    def step(number: Extent, *old: Value) -> list[Value]:
        time = steps - 1 - number if backwards else number
        new = cell(row_of(g, inputs, time), *old)
        kept = [while_running(time, *pair) for pair in zip(new, old, strict=True)]
        return [*kept, while_running(time, new[0], 0)]

    *last, outputs = repeat(g, steps, states, step)
    return [reverse(g, outputs, [0] * backwards), *(while_running(0, state, 0) for state in last)]
