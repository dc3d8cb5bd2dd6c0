"""A scan whose body stands in the graph itself, between two marks.

    carried, rows = begin_scan(initial, stacks)
    ...                                            the body, once for each row of the stacks
    final = end_scan(following)

PyTorch's own `scan` traces its body with TorchDynamo, which refuses side effects. A body between marks is
ordinary code, and may begin in one module and end in another. Nothing that it computes may be used after it.
Eager mode runs the body once, on the first rows.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.library.custom_op("quantir::begin_scan", mutates_args=())
def _begin(carried: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in (*carried, *(each[0] for each in stacks))]


@torch.library.custom_op("quantir::end_scan", mutates_args=())
def end_scan(carried: list[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in carried]


@_begin.register_fake
def _(carried: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in carried), *(x.new_empty(x.shape[1:]) for x in stacks)]


end_scan.register_fake(lambda carried: [x.new_empty(x.shape) for x in carried])

BEGIN, END = torch.ops.quantir.begin_scan.default, torch.ops.quantir.end_scan.default


def begin_scan(carried: Sequence[Tensor], stacks: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The carried values of an iteration, and its row of each stack."""
    results = _begin(list(carried), list(stacks))
    return results[: len(carried)], results[len(carried) :]
