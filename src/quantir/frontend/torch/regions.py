"""The ops that hold graphs of their own: `torch.cond`, and regions of autocast or of gradient mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from quantir.errors import UnsupportedError
from quantir.frontend.torch.symbols import same_shape
from quantir.frontend.torch.tracer import Tracer

Walk = Callable[[GraphModule, Sequence[Any]], Any]


def _gradient_mode(t: Tracer, walk: Walk, _enabled: bool, body: GraphModule, *operands: Any) -> Any:
    return walk(body, operands)


def _autocast(t: Tracer, walk: Walk, device: str, dtype: Any, enabled: bool, _cache: Any, *rest: Any) -> Any:
    """A region for another device leaves the tensors of the CPU alone."""
    body, *operands = rest
    if device != "cpu":
        return walk(body, operands)
    with t.autocasting((dtype or t.autocast or torch.bfloat16) if enabled else None):
        return walk(body, operands)


def _cond(t: Tracer, walk: Walk, condition: Any, *rest: Any) -> Any:
    """Branches are pure, so both run. In the one that is not taken, rules keep their ops from failing."""
    if_true, if_false, operands = rest
    if not isinstance(condition, Tensor):
        condition = torch.scalar_tensor(condition, dtype=torch.bool)
    condition = condition.bool().reshape(())
    if (known := t.fill(condition)) is not None:
        return walk(if_true if known else if_false, operands)
    with t.branch(condition):
        firsts = walk(if_true, operands)
    with t.branch(~condition):
        pairs = list(zip(firsts, walk(if_false, operands), strict=True))
    if any(not isinstance(a, Tensor) or not same_shape(a.shape, b.shape) for a, b in pairs):
        raise UnsupportedError("its branches return different shapes")
    return [torch.where(condition, *pair) for pair in pairs]


REGIONS: dict[str, Callable[..., Any]] = {
    "wrap_with_set_grad_enabled": _gradient_mode,
    "wrap_with_autocast": _autocast,
    "cond": _cond,
}
