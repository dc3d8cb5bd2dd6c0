"""The statically quantized LSTM as a loop. Its own `forward` would be traced once for each step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.converted.dispatch import QuantizedTensors, handles, stand_ins
from quantir.torch_internals import scan


def sweep(layer: Any, x: Tensor, hidden: Any = None) -> Any:
    """One direction of one layer. The first step is apart, since the given states have other parameters.

    torch.export takes a dynamic size to be at least 2. So that the sequence may have any length, the loop
    takes as many steps as that has, and what its last one computes is dropped.
    """
    length = x.shape[0]
    if not x.is_quantized or (isinstance(length, int) and length == 1):
        return type(layer).forward(layer, x, hidden)
    *first, inputs = stand_ins((*layer.cell(x[0], hidden), x))

    def step(*codes: Tensor) -> list[Tensor]:
        *states, row = handles(
            [like.holding(each) for like, each in zip((*first, inputs), codes, strict=True)]
        )
        with QuantizedTensors():
            following = [state.int_repr() for state in layer.cell(row, states)]
        return [*following, *(each.clone() for each in codes[:2])]

    later = inputs.codes.index_select(0, torch.arange(1, length + 1).clamp(max=length - 1))
    stacks = scan(step, [state.codes for state in first], later)[2:]
    outputs, cells = handles([like.holding(each) for like, each in zip(first, stacks, strict=True)])
    return outputs, (outputs[-1], cells[-1])
