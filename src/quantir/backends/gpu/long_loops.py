"""Cutting long loops into pieces, each of which starts from the result of the one before.

Mesa's software device ends a thread's loops after 65,535 iterations in all, and says nothing. A piece is a
kernel of its own, so the count starts again:

    for i in 0..20000 { r = step(r, i) }

becomes

    kernel { for i in 0..8192 { r = step(r, i) } }
    kernel { for i in 8192..16384 { r = step(r, i) } }
    kernel { for i in 16384..20000 { r = step(r, i) } }

A loop of dynamic length stays whole. The host counts its iterations, and fails the call on a device that
would not finish them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, cf

from quantir.backends.gpu.nests import FOR_BOUNDS, Nest, captured
from quantir.backends.gpu.structured import Structured, loops_in, scalar_constant
from quantir.ir import builders
from quantir.ir.builders import Size
from quantir.ir.locations import describe
from quantir.ir.rewriting import replace_results
from quantir.ir.scalars import compare, convert
from quantir.ir.serial_loops import MOST_TRIPS
from quantir.ir.traversal import name_of, walk
from quantir.runtime.gpu.executable import LIMIT_PREFIX

_MOST_PIECES = 1024
"""Each takes time to compile. A longer loop stays whole, as a dynamic one does."""

_SPARE = 32
"""Iterations left to the loops that IREE puts round a kernel."""

_THREAD_TILE = 8
"""IREE may give a thread several results of a static kernel, and loop over them."""

Piece = Sequence[range | None]
"""The part of each loop that one kernel runs. None is all of it."""


def _folding(
    known: Callable[[int, int], int], build: Callable[..., ir.Value]
) -> Callable[[Size, Size], Size]:
    def apply(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return known(a, b)
        return build(builders.index(a), builders.index(b))

    return apply


_add, _multiply = _folding(operator.add, arith.addi), _folding(operator.mul, arith.muli)
_minimum = _folding(min, arith.minsi)


def _known(size: Size) -> Size:
    value = None if isinstance(size, int) else scalar_constant(size)
    return size if value is None else int(value)


def _iterations(sizes: Sequence[Size], inner: Size = 0) -> Size:
    """What a nest counts for, if the loops in its body count for `inner`. Leaving a loop counts as one."""
    for size in reversed(sizes):
        inner = _add(_multiply(size, _add(inner, 1)), 1)
    return inner


def _pieces(sizes: Sequence[Size], inner: Size, budget: int) -> list[Piece]:
    """Pieces in the order of the iterations, of the static loops. Inner loops stay whole while they fit."""
    if not isinstance(inner, int):
        return [[None] * len(sizes)]
    parts: list[list[range | None]] = []
    for size in reversed(sizes):
        if not isinstance(size, int):
            parts.insert(0, [None])
            continue
        step = max(min(size, budget // (inner + 1)), 1)
        if size // step > _MOST_PIECES:
            return [[None] * len(sizes)]
        cuts = [range(start, min(start + step, size)) for start in range(0, size, step)]
        parts.insert(0, [*cuts] if len(cuts) > 1 else [None])
        inner = step * (inner + 1) + 1
    if math.prod(map(len, parts)) > _MOST_PIECES:
        return [[None] * len(sizes)]
    return list(itertools.product(*parts))


def _lengths(sizes: Sequence[Size], piece: Piece) -> list[Size]:
    return [size if part is None else len(part) for size, part in zip(sizes, piece, strict=True)]


@dataclass(frozen=True)
class LoopLimit:
    """`lowest` is the limit of any device of the target, and the argument `actual` that of the one in use.

    `zero` is the argument that fences need.
    """

    lowest: int
    actual: ir.Value
    zero: ir.Value

    def _check(self, op: ir.OpView, count: Size) -> None:
        """Fail the call before `op`, if the device would not let a thread run `count` iterations."""
        if isinstance(count, int) and count + _SPARE <= self.lowest:
            return
        with ir.InsertionPoint(op), op.location:
            fits = compare("sle", convert(builders.index(_add(count, _SPARE)), self.actual.type), self.actual)
            cf.AssertOp(fits, LIMIT_PREFIX + describe(op.location).replace(";", ","))

    def _most_trips(self, loop: ir.OpView, op: ir.OpView) -> Size:
        """A bound for a loop in `op`, which the host can compute. With no other, the limit itself."""
        if MOST_TRIPS in loop.attributes:
            return int(loop.attributes[MOST_TRIPS].value)
        match [*map(_known, list(loop.operands)[:FOR_BOUNDS])] if name_of(loop) == "scf.for" else []:
            case [int(start), int(stop), int(step)]:
                return len(range(start, stop, step))
            case [0, ir.Value() as stop, 1] if isinstance(stop.type, ir.IndexType) and stop in captured(op):
                return stop
        return self.lowest

    def _inner_iterations(self, op: ir.OpView, own: Sequence[ir.Block]) -> Size:
        """A bound on what the loops in `op` count for, other than those whose bodies are `own`."""
        count: Size = 0
        for inner in walk(op):
            if name_of(inner) == "scf.if" or not inner.regions or inner.regions[0].blocks[0] in own:
                continue
            trips = self._most_trips(inner, op)
            is_innermost = all(name_of(each) == "scf.if" or not each.regions for each in walk(inner)[:-1])
            with ir.InsertionPoint(op), op.location:
                total = _add(count, _iterations([trips])) if is_innermost else _iterations([trips], count)
                count = _minimum(total, self.lowest)
        return count

    def serial_pieces(self, op: ir.OpView) -> list[Piece]:
        """How to cut an `scf.for` that updates tensors. There are no pieces if it stays whole."""
        nest = Nest.of(op)
        if nest is None or any(
            [_known(block.owner.lowerBound), _known(block.owner.step)] != [0, 1] for block in nest.blocks
        ):
            self._check(op, self._inner_iterations(op, []))
            return []
        sizes, inner = [*map(_known, nest.sizes)], self._inner_iterations(op, nest.blocks)
        is_static = all(isinstance(size, int) for size in sizes)
        whole: Piece = [None] * len(sizes)
        pieces = _pieces(sizes, inner, self.lowest - 2 * _SPARE) if is_static else [whole]
        with ir.InsertionPoint(op), op.location:
            self._check(op, _iterations(_lengths(sizes, pieces[0]), inner))
        return pieces if len(pieces) > 1 else []

    def cut_kernel(self, op: ir.OpView) -> list[ir.OpView]:
        """Replace a linalg op by its pieces, and return them. Only its reductions run on one thread."""
        kernel = Structured(op)
        inner = self._inner_iterations(op, [kernel.body])
        if not kernel.reductions:
            with ir.InsertionPoint(op), op.location:
                self._check(op, _multiply(inner, _THREAD_TILE))
            return [op]
        with ir.InsertionPoint(op), op.location:
            sizes = kernel.sizes()
            reduced = [sizes[loop] for loop in kernel.reductions]
            pieces = _pieces(reduced, inner, (self.lowest + 1) // _THREAD_TILE)
            if walk(op, "linalg.index") and not all(isinstance(size, int) for size in reduced):
                pieces = [[None] * len(reduced)]  # Cutting inside a dynamic loop would reorder its ties.
            self._check(op, _iterations(_lengths(reduced, pieces[0]), inner))
            if len(pieces) == 1:
                return [op]
            copies: list[ir.OpView] = []
            zero = convert(self.zero, ir.IndexType.get())
            for piece in pieces:
                copies.append(
                    _copy(kernel, sizes, piece, copies[-1].results if copies else kernel.inits, zero)
                )
        replace_results(op, copies[-1].results)
        return copies


def _copy(
    kernel: Structured, sizes: Sequence[Size], piece: Piece, inits: Sequence[ir.Value], zero: ir.Value
) -> ir.OpView:
    """IREE cannot know that `zero` is 0. So it passes each start as an argument, and compiles one kernel."""
    parts = {loop: part for loop, part in zip(kernel.reductions, piece, strict=True) if part is not None}
    starts = {loop: _add(part.start, zero) for loop, part in parts.items()}
    inputs = [_slice(kernel, position, sizes, parts, starts) for position in range(len(kernel.inputs))]
    copy = kernel.op.operation.clone().opview
    for position, operand in enumerate([*inputs, *inits]):
        copy.operands[position] = operand
    for index in walk(copy, "linalg.index"):
        if (loop := index.attributes["dim"].value) in parts:
            with ir.InsertionPoint(index):
                replace_results(index, [_add(builders.loop_index(loop), starts[loop])])
    return copy


def _slice(
    kernel: Structured, position: int, sizes: Sequence[Size], parts: dict[int, range], starts: dict[int, Size]
) -> ir.Value:
    """What an input holds for these parts of some loops. Its indices are linear and never decrease."""
    operand, indices = kernel.operands[position], kernel.indices[position]
    is_cut = [not loops_in(index).isdisjoint(parts) for index in indices]
    if not any(is_cut):
        return operand
    first = [starts.get(loop, 0) for loop in range(len(sizes))]
    last = [_add(len(parts[loop]) if loop in parts else size, -1) for loop, size in enumerate(sizes)]
    offsets = [_add(_at(index, first), _multiply(_at(index, [0] * len(sizes)), -1)) for index in indices]
    lengths = [
        _add(_at(index, last), 1) if cut else size
        for index, cut, size in zip(indices, is_cut, builders.sizes(operand), strict=True)
    ]
    return builders.extract_slice(operand, offsets, lengths)


def _at(index: ir.AffineExpr, position: Sequence[Size]) -> Size:
    if isinstance(index, ir.AffineDimExpr):
        return position[int(index.position)]
    if isinstance(index, ir.AffineConstantExpr):
        return int(index.value)
    combine = _add if isinstance(index, ir.AffineAddExpr) else _multiply
    return combine(_at(index.lhs, position), _at(index.rhs, position))
