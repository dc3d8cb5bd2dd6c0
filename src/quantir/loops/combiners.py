"""The ops by which a reduction may combine its terms in any order."""

from __future__ import annotations

import math

from quantir.loops.expr import BOOL, DType, Expr, const
from quantir.loops.ranges import Range

_IDENTITIES = {
    **dict.fromkeys(("arith.addi", "arith.addf", "arith.ori", "arith.maxui"), 0),
    **dict.fromkeys(("arith.muli", "arith.mulf"), 1),
    **dict.fromkeys(("arith.andi", "arith.minui"), -1),
    **dict.fromkeys(("arith.maxnumf", "arith.minnumf"), math.nan),
    "arith.maximumf": -math.inf,
    "arith.minimumf": math.inf,
}
COMBINERS = frozenset([*_IDENTITIES, "arith.maxsi", "arith.minsi"])


def identity(combiner: str, dtype: DType) -> Expr:
    """The value that leaves the result of a reduction as it is."""
    if combiner in _IDENTITIES:
        return const(_IDENTITIES[combiner], dtype)
    bounds = Range(-1, 0) if dtype == BOOL else Range.of(dtype)
    return const(bounds.low if combiner == "arith.maxsi" else bounds.high, dtype)
