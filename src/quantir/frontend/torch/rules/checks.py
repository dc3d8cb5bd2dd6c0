"""What eager mode requires of the values in a tensor."""

from __future__ import annotations

from torch import Tensor

from quantir.frontend.torch.tracer import Tracer
from quantir.graph.reductions import require_all


def require(t: Tracer, condition: Tensor, problem: str) -> None:
    """Fail the call with `problem` unless every element of `condition` is true."""
    require_all(t.g, t.value(condition), problem)
