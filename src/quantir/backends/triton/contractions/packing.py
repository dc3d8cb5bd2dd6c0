"""Packing a weight as `[batch, column, K]`, no wider than its values need. The kernel widens it.

Two 4-bit codes share a byte. They lie half a run apart along K, so that neighbouring codes are in
neighbouring bytes, and a run never crosses from one scale's group into the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quantir.loops.contractions import is_compressed
from quantir.loops.evaluate import evaluate
from quantir.loops.expr import I8, Expr, is_float, value_of
from quantir.loops.index import Var, extent, index
from quantir.loops.node import Node, rewrite
from quantir.loops.ranges import Range
from quantir.loops.tensors import Constant, Load

_LONGEST_RUN = 128
_SIGNED_NIBBLE, _UNSIGNED_NIBBLE = Range(-8, 7), Range(0, 15)


def pack_weight(element: Expr, grid: Sequence[Var]) -> Expr:
    """What reads `element` from new constants, which are laid out as `grid` is."""
    if not is_float(element.dtype) or not is_compressed(element, grid):
        return _stored(element, grid)

    def repack(node: Node) -> Expr | None:
        """Scales, zero points and tables of values are small, and stay as they are."""
        is_large = isinstance(node, Load) and 2 * node.tensor.size.estimate() >= extent(grid).estimate()
        return _stored(node, grid) if isinstance(node, Load) and is_large and grid[-1] in node.vars else None

    return rewrite(element, repack)


def _stored(element: Expr, grid: Sequence[Var]) -> Expr:
    *outer, k = axes = [var for var in grid if var in element.vars or var is grid[-1]]
    data = evaluate(axes, element)
    run = math.gcd(data.shape[-1], _LONGEST_RUN)
    values = Range(int(data.min()), int(data.max())) if data.dtype == I8 else None
    if not values or run == 1 or not (_SIGNED_NIBBLE.covers(values) or _UNSIGNED_NIBBLE.covers(values)):
        return Constant(data)[axes]
    half = run // 2
    low, high = np.moveaxis(data.reshape(*data.shape[:-1], -1, 2, half), -2, 0)
    byte = Constant(low & 15 | high << 4)[*outer, index(k) // run, index(k) % half]
    shift = index(k) // half % 2 * 4
    if _UNSIGNED_NIBBLE.covers(values):
        return byte >> value_of(shift).to(I8) & 15
    return byte << value_of(index(4) - shift).to(I8) >> 4
