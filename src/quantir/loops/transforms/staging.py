"""Arranging a contraction's left side: in the kernel's type, with the innermost summed axis contiguous.

The arrangement is an ordinary stage. It fuses into whatever makes the activation, and vanishes if it changes
nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quantir.loops.contractions import Contraction
from quantir.loops.expr import Expr, at_least, const, guard
from quantir.loops.graph import Stage
from quantir.loops.index import ONE, ZERO, Index, Var, extent, flatten, index, substitute, unflatten
from quantir.loops.node import find, rewrite
from quantir.loops.tensors import Load


def order_k(side: Expr, k: Sequence[Var]) -> tuple[Var, ...]:
    """The summed loops, ending in the longest that indexes an axis of `side` by itself: the channels."""
    plain = {position.atom for load in find(Load, side) for position in load.indices}
    return tuple(sorted(k, key=lambda var: var.size.estimate() if var in plain else 0))


def stage_lhs(side: Expr, k: Sequence[Var], group: int, node: str) -> tuple[Stage, tuple[Index, ...], int]:
    """A tensor that holds `side`, where in it `side` is, and how many of the last loops of `k` make one run.

    The channels are padded to whole groups. But a window's row is one run of memory, such as 7 pixels of 3
    colours, and then only its end is. That reads on into the next pixel, for weights of zero.
    """
    *taps, inner = k
    axes, indices, element = _along_operand(side, inner) or _along_loops(side, inner)
    moved = [at.stride(taps[-1]) for at in indices] if taps else []
    joins = bool(inner.size.static and inner.size.static % group) and moved == [
        *[ZERO] * (len(moved) - 1),
        ONE,
    ]
    cut = axes[-1] if joins else inner
    padded = Var(
        cut.size + index(group - 1).ceil_div(inner.size) if joins else cut.size.ceil_div(group) * group
    )
    element = guard(at_least(cut.size - 1, padded), substitute(element, {cut: padded}), const(0, side.dtype))
    loops = [padded if var is cut else var for var in (*axes, inner)]
    return Stage.of(loops, element, node, stored=True), (*indices, index(inner)), 1 + joins


def join_run(contraction: Contraction, lhs: Load, count: int) -> tuple[Contraction, dict[Var, Index], Load]:
    """Make one loop of the last `count` of K, and give the old loops' values.

    The last index of `lhs` then runs on past its axis.
    """
    loops = contraction.k[-count:]
    run = Var(extent(loops))
    joined = replace(contraction, k=(*contraction.k[:-count], run))
    return joined, unflatten(run, loops), substitute(lhs, {**dict.fromkeys(loops, 0), loops[-1]: run})


def _along_operand(side: Expr, inner: Var) -> tuple[list[Var], list[Index], Expr] | None:
    """Take the axes of the tensor that `side` reads, so that overlapping windows share their elements."""
    main = max(find(Load, side), key=lambda load: len(load.vars), default=None)
    channels = [at for at in main.indices if inner in at.vars] if main else []
    if main is None or len(channels) != 1:
        return None
    group = (channels[0] // inner.size).atom  # In a grouped convolution, the channel is made of two loops.
    digits = [group, inner] if isinstance(group, Var) else [inner]
    if channels[0] is not flatten(digits):
        return None
    windows = {at: Var(size) for at, size in zip(main.indices, main.tensor.shape, strict=True) if at.vars}
    del windows[channels[0]]
    axes = {at: at.atom if isinstance(at.atom, Var) else var for at, var in windows.items()}
    axes = {index(var): var for var in digits} | axes  # Each group is a tensor of its own.
    moved = main.tensor[[axes.get(at, at) for at in main.indices]]
    element = rewrite(side, lambda node: moved if node is main else None)
    if not element.vars <= set(axes.values()):
        return None
    del axes[index(inner)]
    return list(axes.values()), list(axes), element


def _along_loops(side: Expr, inner: Var) -> tuple[list[Var], list[Index], Expr]:
    axes = sorted(side.vars - {inner}, key=lambda var: var.serial)
    return axes, [index(var) for var in axes], side
