"""One step of a long short-term memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from quantir.graph.builder import Builder
from quantir.graph.op import Value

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
