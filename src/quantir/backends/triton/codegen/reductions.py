"""Writing reductions. Each lane combines its share of the terms in a loop, and lanes are combined last."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass, field

from quantir.backends.triton.codegen import operations
from quantir.backends.triton.codegen.emitter import Emitter, Lanes, Value, lanes_of
from quantir.backends.triton.legalize import ON_BOOLS
from quantir.backends.triton.schedule.kernels import LaneVar
from quantir.loops.combiners import identity
from quantir.loops.expr import BOOL, Carried, DType, Expr, Fold, Reduce, const
from quantir.loops.index import Var
from quantir.loops.node import Node, walk

_LONGEST_PLAIN = 64
"""A lane adds more floats than this with Kahan's compensation."""


def add_compensated(emit: Emitter, total: Value, lost: Value, term: str) -> None:
    """Update `total`, and what rounding has left out of it. An infinite total has nothing left out."""
    let = emit.source.let
    term = let(f"{term} + {lost.text}")
    updated = let(f"{total.text} + {term}")
    rest = let(f"({total.text} - {updated}) + {term}")
    emit.source.line(f"{lost.text} = tl.where({rest} - {rest} == 0, {rest}, 0)")
    emit.source.line(f"{total.text} = {updated}")


def combine_lanes(emit: Emitter, combiner: str, dtype: DType, value: Value, lanes: frozenset[Lanes]) -> Value:
    """`value` without these `lanes`, all of which count."""
    name = f"{combiner.removeprefix('arith.')}_{dtype.name}"
    if lanes:
        body = operations.spell(combiner, ["a", "b"], dtype, dtype)
        emit.source.helpers[name] = f"@jit\ndef {name}(a, b):\n    return {body}\n"
    value = emit.broadcast(value, lanes)
    for each in sorted(lanes, reverse=True):
        rest = value.lanes - {each}
        arguments = f"{each.axis}, {name}, keep_dims=True" if rest else f"None, {name}"
        value = Value(emit.source.let(f"tl.reduce({value.text}, {arguments})"), rest, value.guarded)
    return value


@dataclass
class Reductions:
    """An emitter's way to write `Reduce` and `Fold`. Every result varies along `always`, at least."""

    emit: Emitter
    always: frozenset[Lanes] = field(default_factory=frozenset)
    compensates: bool = True

    def __call__(self, node: Node) -> Value | None:
        if isinstance(node, Reduce):
            return self._reduce(node)
        return self._fold(node) if isinstance(node, Fold) else None

    def _outer_lanes(self, node: Expr) -> frozenset[Lanes]:
        """What a loop carries must keep its shape, so this is known before the body is written."""
        free = [*node.vars, *(each for each in walk(node) if isinstance(each, Carried))]
        return self.always | lanes_of([*filter(None, map(self.emit.known, free)), *self.emit.guards])

    def _reduce(self, reduce: Reduce) -> Value:
        emit, dtype = self.emit, reduce.dtype
        combiner = ON_BOOLS.get(reduce.combiner, reduce.combiner) if dtype == BOOL else reduce.combiner
        neutral = identity(combiner, dtype)
        if len(reduce.over) == 1 and (row := emit.known(reduce.over[0])):  # The tile holds whole rows.
            own, total = row.lanes, emit.masked(emit.value(reduce.body), row.lanes, neutral)
        else:
            own, total = self._partial_totals(reduce, combiner, neutral)
        total = combine_lanes(emit, combiner, dtype, total, own)
        if reduce.initial is neutral:
            return total
        initial = emit.value(reduce.initial)
        return emit.let(operations.spell(combiner, [initial.text, total.text], dtype, dtype), initial, total)

    def _partial_totals(self, reduce: Reduce, combiner: str, neutral: Expr) -> tuple[frozenset[Lanes], Value]:
        emit, blocks = self.emit, {var: self._block(var) for var in reduce.over}
        own = frozenset(Lanes(emit.axes.index(block), block) for block in blocks.values() if block)
        lanes, is_guarded = self._outer_lanes(reduce), bool(emit.guards)
        total = emit.filled(neutral, lanes | own)
        steps = math.prod(
            math.inf
            if var.size.static is None
            else var.size.static / (min(emit.sizes_of(block)) if block else 1)
            for var, block in blocks.items()
        )
        is_long = self.compensates and combiner == "arith.addf" and not steps <= _LONGEST_PLAIN
        lost = emit.filled(const(0, reduce.dtype), lanes | own) if is_long else None
        with ExitStack() as loops:
            loops.enter_context(emit.scope())
            order = sorted(blocks, key=lambda var: bool(blocks[var]), reverse=True)
            inside = lanes_of([loops.enter_context(emit.loop(var, blocks[var])) for var in order])
            term = emit.masked(emit.value(reduce.body), inside, neutral)
            if lost:
                add_compensated(emit, total, lost, term.text)
            else:
                updated = operations.spell(combiner, [total.text, term.text], reduce.dtype, reduce.dtype)
                emit.source.line(f"{total.text} = {updated}")
        return own, Value(total.text, total.lanes, is_guarded)

    def _block(self, var: Var) -> str:
        return var.block if isinstance(var, LaneVar) and var.block in self.emit.axes else ""

    def _fold(self, fold: Fold) -> Value:
        emit, lanes = self.emit, self._outer_lanes(fold)
        starts = [emit.broadcast(emit.value(initial), lanes) for initial in fold.initial]
        carried = [Value(emit.source.let(start.text), lanes, bool(emit.guards)) for start in starts]
        with ExitStack() as loops:
            loops.enter_context(emit.scope())
            for var in fold.over:
                loops.enter_context(emit.loop(var))
            for name, value in zip(fold.carried, carried, strict=True):
                emit.bind(name, value)
            updates = [emit.source.let(emit.broadcast(emit.value(x), lanes).text) for x in fold.updates]
            for value, update in zip(carried, updates, strict=True):
                emit.source.line(f"{value.text} = {update}")
        return carried[0]
