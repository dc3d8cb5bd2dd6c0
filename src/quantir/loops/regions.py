"""Branches and loops over tensors: the statements that hold graphs.

The outputs of each region are stored in the statement's `writes`, its variables. A variable's size is either
the same in all regions, or one of the statement's `symbols`, which takes its value from the region that ran.
"""

from __future__ import annotations

from dataclasses import dataclass

from quantir.loops.graph import Compound, Scalar
from quantir.loops.index import Index, Symbol
from quantir.loops.tensors import Tensor


@dataclass(frozen=True, eq=False)
class Branch(Compound):
    """Runs the first of its two regions if `condition` is not zero, and else the second."""

    condition: Index


@dataclass(frozen=True, eq=False)
class Loop(Compound):
    """Runs its first region once, and then its second until that meets a false `Continue`.

    The second region may read the variables. Each of its outputs replaces one, or if that `appends`, is
    added to it as rows. `counter` is the number of iterations that have ended.

    A variable that is `in_place` reaches its output through moves, and so needs no second buffer.
    """

    counter: Symbol
    appends: tuple[bool, ...]
    in_place: frozenset[Tensor] = frozenset()


@dataclass(frozen=True, eq=False)
class Continue(Scalar):
    """Leave the loop around it unless `expr` holds."""
