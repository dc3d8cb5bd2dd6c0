"""Packing a weight as `[batch, column, K]`, no wider than its values need. The kernel widens it.

The last loop of K lies within one scale's group, so no run of packed codes crosses into the next.
"""

from __future__ import annotations

from collections.abc import Sequence

from quantir.loops.bit_fields import packed_rows
from quantir.loops.contractions import is_compressed, is_table_entry
from quantir.loops.evaluate import evaluate
from quantir.loops.expr import Expr, is_float
from quantir.loops.index import Var, extent
from quantir.loops.node import Node, rewrite
from quantir.loops.tensors import Constant, Load


def pack_weight(element: Expr, grid: Sequence[Var]) -> Expr:
    """What reads `element` from new constants, which are laid out as `grid` is."""
    if not is_float(element.dtype) or not is_compressed(element, grid):
        return _stored(element, grid)

    def repack(node: Node) -> Expr | None:
        """Scales, zero points and tables of values are small, and stay as they are."""
        if not isinstance(node, Load) or is_table_entry(node) or grid[-1] not in node.vars:
            return None
        return _stored(node, grid) if 2 * node.tensor.size.estimate() >= extent(grid).estimate() else None

    return rewrite(element, repack)


def _stored(element: Expr, grid: Sequence[Var]) -> Expr:
    axes = [var for var in grid if var in element.vars or var is grid[-1]]
    data = evaluate(axes, element)
    read = packed_rows(data)
    return Constant(data)[axes] if read is None else read(axes)
