"""Computing at compile time, with NumPy, what depends on constants alone. This packs the weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.ir import scalar_ops
from quantir.loops.expr import (
    F64,
    Computed,
    Const,
    Expr,
    Guard,
    IndexValue,
    NonNegative,
    Op,
    Reduce,
    is_float,
)
from quantir.loops.index import Index, Quotient, Var, is_within, linearize, substitute
from quantir.loops.node import Node, find, walk
from quantir.loops.reindex import split_loops
from quantir.loops.tensors import Constant, Load

Array = NDArray[Any]

_SLAB = 1 << 20
"""About how many elements are computed at once, which bounds the temporaries."""


def is_evaluable(expr: Expr | Index) -> bool:
    """Whether `expr` reads only constants and runs over static ranges."""
    return all(map(_is_evaluable, walk(expr)))


def _is_evaluable(node: Node) -> bool:
    match node:
        case Load():
            return isinstance(node.tensor, Constant) and node.tensor.data.size > 0
        case Op():
            return bool(scalar_ops.can_evaluate(node.name))
        case Var():
            return node.size.static is not None
        case Reduce():
            return node.combiner == "arith.addi" and all(map(_is_evaluable, node.over))
    return isinstance(node, Index | Quotient | Computed | Const | IndexValue | NonNegative | Guard)


def evaluate(variables: Sequence[Var], expr: Expr) -> Array:
    """The array whose element at `variables` is `expr`."""
    result = np.empty([var.size.estimate() for var in variables], expr.dtype)
    if result.size > _SLAB:  # With no division in its position, an operand is a view.
        variables, values = split_loops(variables, [expr])
        expr = substitute(expr, values)
    grid = [*variables, *(var for reduce in find(Reduce, expr) for var in reduce.over)]
    sizes = [var.size.estimate() for var in grid]
    target = result.reshape(sizes[: len(variables)])
    ranges = dict(zip(grid, np.ogrid[tuple(map(slice, sizes))] if grid else (), strict=True))
    steps = [max(_SLAB // max(math.prod(sizes[axis + 1 :]), 1), 1) for axis in range(target.ndim)]
    cuts = [
        [slice(at, at + step) for at in range(0, size, step)]
        for size, step in zip(sizes, steps, strict=False)
    ]
    for slab in itertools.product(*cuts):
        part = {var: ranges[var][(*[slice(None)] * axis, slab[axis])] for axis, var in enumerate(variables)}
        array = _Evaluator(ranges | part).value(expr)
        target[slab] = array.reshape(array.shape[: target.ndim])
    return result


class _Evaluator:
    """Each variable lies along an axis of its own, so a value is only as large as the variables it uses."""

    def __init__(self, ranges: Mapping[Var, Array]) -> None:
        self._axes = {var: axis for axis, var in enumerate(ranges)}
        self._values: dict[Node, Array] = dict(ranges.items())

    def value(self, node: Node) -> Array:
        if node not in self._values:
            with np.errstate(all="ignore"):
                self._values[node] = np.asarray(self._compute(node))
        return self._values[node]

    def _compute(self, node: Node) -> Any:
        if isinstance(node, Index):
            total: Any = 0
            for monomial, factor in reversed(node.terms):  # Inner loops first, so NumPy adds long runs.
                term: Any = factor
                for atom in monomial:
                    term = term * self.value(atom)
                total = total + term
            return total
        if isinstance(node, Load) and isinstance(node.tensor, Constant):
            shape = (node.tensor.size,) if len(node.indices) == 1 else node.tensor.shape  # It may be flat.
            return self._load(node.tensor.data, linearize(node.indices, shape))
        parts = [self.value(part) for part in node.parts]
        match node:
            case Const():
                return node.value
            case Quotient():
                return parts[0] // parts[1]
            case NonNegative():
                return parts[0] >= 0
            case Op():
                return scalar_ops.evaluate(node.name, parts, node.dtype, node.predicate)
            case Guard():
                return np.where(*parts)
            case Reduce():
                body = np.broadcast_arrays(parts[0], *(self._values[var] for var in node.over))[0]
                axes = tuple(self._axes[var] for var in node.over)
                total = body.sum(axes, dtype=F64 if is_float(node.dtype) else node.dtype, keepdims=True)
                return parts[1] + total.astype(node.dtype)
        return parts[0]

    def _load(self, data: Array, position: Index) -> Array:
        """A linear `position` that stays in bounds is a view, and needs no array of indices."""
        steps: list[Any] = [(position.stride(var) or position).static for var in self._axes]
        shape = [self._values[var].size if var in position.vars else 1 for var in self._axes]
        if None in steps or 0 in shape or find(Computed, position) or not is_within(position, data.size):
            return data.take(self.value(position), mode="clip")  # A guard's other side may be out of bounds.
        first = substitute(position, {var: int(self._values[var].min()) for var in position.vars})
        start, *strides = np.multiply([first.offset, *steps], data.itemsize).tolist()
        return np.ndarray(shape, data.dtype, data.reshape(-1).view(np.uint8), start, strides)
