"""Changes of loop variables that leave the set of iterations as it is."""

from __future__ import annotations

from collections.abc import Sequence

from quantir.loops.expr import Expr
from quantir.loops.index import ONE, ZERO, Index, Quotient, Var, extent, index, substitute, total, unflatten
from quantir.loops.node import Node, find, walk

Substitution = dict[Var, Index]


def _compose(first: Substitution, second: Substitution) -> Substitution:
    return {var: substitute(value, second) for var, value in first.items()}


def _indices(roots: Sequence[Node]) -> list[Index]:
    """The outermost indices in `roots`. To find divisions, nothing else needs substituting."""
    parts = (part for node in walk(*roots) if isinstance(node, Expr) for part in node.parts)
    return [part for part in dict.fromkeys([*roots, *parts]) if isinstance(part, Index)]


def _divisions(indices: Sequence[Index], values: Substitution) -> list[Quotient]:
    return find(Quotient, *(substitute(position, values) for position in indices))


def split_loops(loops: Sequence[Var], roots: Sequence[Node]) -> tuple[list[Var], Substitution]:
    """Split each loop that `roots` divide by a factor of its size. Also gives the old loops' values."""
    values = {var: index(var) for var in loops}
    loops, indices = [var for var in loops if var.size is not ONE], _indices(roots)
    while True:
        for quotient in _divisions(indices, values):
            var, factor = quotient.dividend.atom, quotient.divisor
            if isinstance(var, Var) and var in loops and not factor.vars and var.size % factor is ZERO:
                outer, inner = Var(var.size // factor), Var(factor)
                position = loops.index(var)
                loops[position : position + 1] = [part for part in (outer, inner) if part.size is not ONE]
                values = _compose(values, {var: factor * outer + inner})
                break
        else:
            return loops, values


def merge_loops(loops: Sequence[Var], roots: Sequence[Node]) -> tuple[list[Var], Substitution]:
    """Merge neighbouring loops wherever `roots` then need no more divisions, as `split_loops` splits them."""
    values = {var: index(var) for var in loops}
    indices = _indices(roots)
    divisions = len(find(Quotient, *indices))
    merged: list[Var] = []
    for var in loops:
        if merged:
            both = Var(extent([merged[-1], var]))
            attempt = _compose(values, unflatten(both, [merged[-1], var]))
            if len(_divisions(indices, attempt)) <= divisions:
                merged[-1], values = both, attempt
                continue
        merged.append(var)
    return merged, values


def invert(loops: Sequence[Var], indices: Sequence[Index], targets: Sequence[Var]) -> Substitution | None:
    """`loops` in terms of `targets`, if `indices` take every value of `targets` once as `loops` run."""
    unused, values = split_loops(loops, indices)
    inverse: Substitution = {}
    for position, target in zip(indices, targets, strict=True):
        position, stride = substitute(position, values), ONE
        digits: list[tuple[Var, Index]] = []
        while var := next((var for var in unused if position.stride(var) is stride), None):
            unused.remove(var)
            digits.insert(0, (var, stride))
            stride *= var.size
        if stride is not target.size or position is not total(step * var for var, step in digits):
            return None
        inverse |= unflatten(target, [var for var, _ in digits])
    return None if unused else _compose(values, inverse)
