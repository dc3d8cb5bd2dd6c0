"""A scan whose body stands in the graph itself, between two marks.

    carried, rows = begin_scan(initial, stacks)
    ...                                            the body, once for each row of the stacks
    final, stacked = end_scan(following, results, stacks)

PyTorch's own `scan` traces its body with TorchDynamo, which refuses side effects. A body between marks is
ordinary code, and may begin in one module and end in another. Nothing that it computes may be used after it.
Eager mode runs the body once, on the first rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


@torch.library.custom_op("quantir::begin_scan", mutates_args=())
def _begin(carried: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    return [x.clone(memory_format=torch.contiguous_format) for x in (*carried, *(each[0] for each in stacks))]


@torch.library.custom_op("quantir::end_scan", mutates_args=())
def end_scan(carried: list[Tensor], results: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    """The carried values, and then each of `results` with a row for each of `stacks`."""
    stacked = (x.expand(len(stacks[0]), *x.shape) for x in results)
    return [x.clone(memory_format=torch.contiguous_format) for x in (*carried, *stacked)]


@_begin.register_fake
def _(carried: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in carried), *(x.new_empty(x.shape[1:]) for x in stacks)]


@end_scan.register_fake
def _(carried: list[Tensor], results: list[Tensor], stacks: list[Tensor]) -> list[Tensor]:
    stacked = (x.new_empty(stacks[0].shape[0], *x.shape) for x in results)
    return [*(x.new_empty(x.shape) for x in carried), *stacked]


BEGIN, END = torch.ops.quantir.begin_scan.default, torch.ops.quantir.end_scan.default


def begin_scan(carried: Sequence[Tensor], stacks: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The carried values of an iteration, and its row of each stack."""
    results = _begin(list(carried), list(stacks))
    return results[: len(carried)], results[len(carried) :]


def scan(
    step: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], Tensor]],
    carried: list[Tensor],
    stacks: list[Tensor],
) -> tuple[list[Tensor], Tensor]:
    """The last carried values, and the stacked results of `step`. This runs every row in eager mode too."""
    if torch.compiler.is_exporting():
        carried, result = step(*begin_scan(carried, stacks))
        *carried, stacked = end_scan(carried, [result], stacks[:1])
        return carried, stacked
    results = []
    for rows in zip(*stacks, strict=True):
        carried, result = step(carried, list(rows))
        results.append(result)
    return carried, torch.stack(results)
