"""What eager mode requires of the values in a tensor."""

from __future__ import annotations

from torch import Tensor

from quantir.frontend.torch.tracer import Tracer


def require(t: Tracer, condition: Tensor, problem: str) -> None:
    """Fail the call with `problem` unless every element of `condition` is true."""
    (failures,) = t.g.extents(t.value((~condition).sum()))
    if failures != 0:
        t.g.check("eq", failures, problem)
