"""Emitting expressions, loops and stores.

Inside a vector loop, the loop's variable has been replaced by `first + lane`. What depends on `lane` is
emitted as a vector, and all else as a scalar, once. A mask turns off the lanes past a loop's end and on a
guard's other side.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from torch_mlir import ir

from quantir.backends.cpu.builder import Builder, width_of
from quantir.backends.cpu.codegen.frame import SCRATCH, Frame
from quantir.backends.cpu.codegen.memory_access import Lanes, load_lanes, store_lanes
from quantir.backends.cpu.codegen.operations import emit_op
from quantir.backends.cpu.codegen.summation import add_block, choose_blocks
from quantir.backends.cpu.schedule.vectorization import choose_axis, choose_width, kept_as_loops, loop_lanes
from quantir.backends.weights import ALIGNMENT
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.loops.combiners import identity
from quantir.loops.expr import (
    BOOL,
    I8,
    Carried,
    Computed,
    Const,
    Expr,
    Fault,
    Fold,
    Guard,
    IndexValue,
    NonNegative,
    Op,
    Reduce,
    apply,
    const,
    least,
)
from quantir.loops.index import (
    ONE,
    ZERO,
    Index,
    Indexable,
    Quotient,
    Symbol,
    Var,
    each_value,
    extent,
    index,
    is_nonnegative,
    substitute,
)
from quantir.loops.node import Node, find, rewrite, walk
from quantir.loops.tensors import Load, Tensor
from quantir.runtime.targets import Target


@dataclass(frozen=True)
class _Vector:
    lane: Var
    width: int
    mask: ir.Value | None = None


def _as_stored(expr: Expr) -> Expr:
    return expr.cast("extui", I8) if expr.dtype == BOOL else expr


def _needs_branch(node: Node) -> bool:
    """Whether `node` is unsafe or slow to evaluate when no lane wants it."""
    return isinstance(node, Load | Fault) or (isinstance(node, Op) and node.name in TRANSCENDENTAL)


def _always_evaluated(expr: Expr) -> list[Fold]:
    """The folds that no guard or loop in `expr` encloses."""
    found: list[Fold] = []

    def visit(node: Node) -> Node | None:
        if isinstance(node, Fold):
            found.append(node)
        return None if isinstance(node, Op) else node

    rewrite(expr, visit)
    return found


def _lane_offsets(varying: Index, vector: _Vector) -> tuple[int, ...] | None:
    """The value of `varying` in each lane, if it depends on nothing else."""
    if (stride := varying.stride(vector.lane)) and stride.static is not None:
        return tuple(stride.static * lane for lane in range(vector.width))
    if varying.vars != {vector.lane} or any(isinstance(node, Symbol | Computed) for node in walk(varying)):
        return None
    return tuple(substitute(varying, {vector.lane: lane}).offset for lane in range(vector.width))


class Emitter:
    def __init__(self, frame: Frame, target: Target) -> None:
        self.frame, self.target = frame, target
        self.build: Builder = frame.build
        self._known: dict[Node, ir.Value] = {}
        self._vector: _Vector | None = None
        self.scratch_bytes = ZERO

    # Scopes and loops

    @contextmanager
    def scope(self, vector: _Vector | None = None) -> Iterator[None]:
        """Values emitted inside are forgotten afterwards, since they may not dominate what follows."""
        outer = self._known, self._vector
        self._known, self._vector = self._known.copy(), vector or self._vector
        yield
        self._known, self._vector = outer

    def bind(self, node: Var | Carried, value: ir.Value) -> None:
        self._known[node] = value

    @contextmanager
    def loop(
        self,
        var: Var,
        state: list[ir.Value] | None = None,
        start: Indexable = 0,
        stop: Indexable | None = None,
    ) -> Iterator[None]:
        bounds = self.value(index(start)), self.value(var.size if stop is None else index(stop))
        with self.build.loop(*bounds, [] if state is None else state) as counter, self.scope():
            self.bind(var, counter)
            yield

    @contextmanager
    def loops(self, variables: Sequence[Var], state: list[ir.Value] | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.scope())
            for var in variables:
                stack.enter_context(self.loop(var, state))
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.build.when(self.value(condition)), self.scope():
            yield

    @contextmanager
    def lanes(self, width: int) -> Iterator[Var]:
        """Gives the variable that numbers the lanes of one full vector."""
        with self.scope(vector := _Vector(Var(width), width)):
            yield vector.lane

    def vector_loop(
        self, count: Index, width: int, state: list[ir.Value] | None = None, reduce: Reduce | None = None
    ) -> Iterator[Index]:
        """Yields the lanes' positions inside a loop over full vectors, and again for a masked remainder."""
        full, rest = Var(count // width), count % width
        if full.size is not ZERO:
            loop = self._reducing(reduce, [full], state) if reduce and state else self.loop(full, state)
            with loop, self.lanes(width) as lane:
                yield index(full) * width + lane
        if rest is ZERO:
            return
        if rest.static is not None and state is None:
            width = 1 << max(rest.static - 1, 1).bit_length()
        mask = (
            None
            if rest.static == width
            else self.build.compare("slt", self.build.integers(range(width)), self.value(rest))
        )
        with ExitStack() as stack:
            if rest.static is None:
                stack.enter_context(self.loop(Var(2), state, stop=(rest + width - 1) // width))
            stack.enter_context(self.scope(vector := _Vector(Var(rest.static or width), width, mask)))
            yield count - rest + vector.lane

    # Values

    def value(self, node: Node) -> ir.Value:
        value = self._known.get(node)
        if value is None:
            value = self._known[node] = self._emit(node)
        return value

    def vector(self, expr: Expr) -> ir.Value:
        """`expr` in every lane, whether or not it varies."""
        return self.build.splat(self.value(expr), self._vector.width if self._vector else None)

    def _emit(self, node: Node) -> ir.Value:
        match node:
            case Index():
                return self._polynomial(node)
            case Op():
                values = [self.value(operand) for operand in node.operands]
                return emit_op(
                    self.frame, self.target, node, values, self._vector.lane if self._vector else None
                )
            case Const():
                return self.build.constant(node.value, node.dtype)
            case Load():
                return self._load(node)
            case Symbol():
                return self.frame.value(node)
            case Var() if self._vector and node is self._vector.lane:
                return self.build.integers(range(self._vector.width))
            case Quotient():
                return self._quotient(node)
            case IndexValue() | Computed():
                return self.value(node.parts[0])
            case NonNegative():
                return self._nonnegative(node.index)
            case Guard():
                return self._guard(node)
            case Fault():
                self.frame.fail(node.message)
                return self.build.constant(0, node.dtype)
            case Reduce():
                return self._reduce(node)
            case Fold():
                return self._folds([node])[0]
        raise AssertionError(f"{node!r} is used outside its loop")

    def _polynomial(self, position: Index) -> ir.Value:
        """Addresses tend to differ in a number or in one term, so the rest are values of their own."""
        if position.static is not None:
            return self.build.constant(position.static)
        if len(position.terms) == 1:
            ((monomial, factor),) = position.terms
            number = [] if factor == 1 else [self.build.constant(factor)]
            return self._combine("arith.muli", [*map(self.value, monomial), *number])
        if position.offset and not (self._vector and self._vector.lane in position.vars):
            parts = [position - position.offset, index(position.offset)]
        else:
            parts = [Index((term,)) for term in position.terms]
        return self._combine("arith.addi", list(map(self.value, parts)))

    def _combine(self, name: str, values: list[ir.Value]) -> ir.Value:
        """Scalars go first, so that as little as possible is done on vectors."""
        ordered = sorted(values, key=lambda value: width_of(value) is not None) if self._vector else values
        return functools.reduce(functools.partial(self.build.elementwise, name), ordered)

    def _quotient(self, node: Quotient) -> ir.Value:
        dividend, divisor, build = self.value(node.dividend), node.divisor.static, self.build
        if divisor is not None and divisor.bit_count() == 1:
            return build.elementwise("arith.shrsi", dividend, build.constant(divisor.bit_length() - 1))
        safe = build.elementwise("arith.maxsi", self.value(node.divisor), build.constant(1))
        return build.elementwise(
            "arith.divui" if is_nonnegative(node.dividend) else "arith.floordivsi", dividend, safe
        )

    def _nonnegative(self, position: Index) -> ir.Value:
        if self._vector and self._vector.lane not in (coarse := position // self._vector.width).vars:
            position = coarse if self._vector.lane in position.vars else position
        return self.build.compare("sge", self.value(position), 0)

    def _width(self, expr: Expr) -> int | None:
        """The width that the value of `expr` may need."""
        if self._vector is None:
            return None
        carried = (self._known.get(node) for node in find(Carried, expr))
        varies = self._vector.lane in expr.vars or any(
            value is not None and width_of(value) for value in carried
        )
        return self._vector.width if varies else None

    def _guard(self, node: Guard) -> ir.Value:
        build, width = self.build, self._width(node)
        condition, type_ = self.value(node.condition), build.type(node.dtype, width)

        def side(expr: Expr, vector: _Vector | None = None) -> ir.Value:
            with self.scope(vector):
                return build.splat(self.value(expr), width)

        def masked_side(expr: Expr, mask: ir.Value) -> ir.Value:
            assert self._vector is not None
            if not any(map(_needs_branch, walk(expr))):
                return side(expr)
            if self._vector.mask is not None:
                mask = build.op("arith.andi", mask, self._vector.mask)
            vector = replace(self._vector, mask=mask)
            return build.choose(
                build.any(mask), type_, lambda: side(expr, vector), lambda: side(const(0, expr.dtype))
            )

        if width_of(condition) is None:
            return build.choose(condition, type_, lambda: side(node.then), lambda: side(node.otherwise))
        opposite = build.elementwise("arith.xori", condition, build.constant(1, BOOL))
        return build.op(
            "arith.select",
            condition,
            masked_side(node.then, condition),
            masked_side(node.otherwise, opposite),
        )

    # Reductions

    def _reduce(self, node: Reduce) -> ir.Value:
        width = self._width(node)
        if width is None:
            lanes = loop_lanes(self.target)
            if axis := choose_axis(node.over, [node.body], lanes)[0]:
                width = choose_width(axis, node.body, lanes, narrow_tail=False)
                return self._reduce_across_lanes(node, axis, width)
        state = [self.build.splat(self.value(node.initial), width)]
        looped = kept_as_loops(node, self._vector.lane if self._vector and width else None, width or 1)
        with self._reducing(node, looped, state, extent(node.over[len(looped) :])):
            for values in each_value(node.over[len(looped) :]):
                term = self.value(substitute(node.body, values))
                state[0] = self._accumulate(node, state[0], term)
        return state[0]

    def _reduce_across_lanes(self, node: Reduce, axis: Var, width: int) -> ir.Value:
        build = self.build
        state = [build.splat(self.value(identity(node.combiner, node.dtype)), width)]
        outer = [var for var in node.over if var is not axis]
        with self._reducing(node, outer, state, axis.size.ceil_div(width)):
            for position in self.vector_loop(axis.size, width, state, node):
                updated = self._accumulate(
                    node, state[0], self.value(substitute(node.body, {axis: position}))
                )
                mask = self._vector and self._vector.mask
                state[0] = updated if mask is None else build.op("arith.select", mask, updated, state[0])
        total = state[0]
        while width > 1:
            width //= 2
            total = self._accumulate(
                node, build.shuffle(total, range(width)), build.shuffle(total, range(width, 2 * width))
            )
        return self._accumulate(node, self.value(node.initial), build.lane(total, 0))

    @contextmanager
    def _reducing(
        self, node: Reduce, variables: Sequence[Var], state: list[ir.Value], terms: Index = ONE
    ) -> Iterator[None]:
        """Loops that carry the total of `node` in `state`. See `summation` for those of a long sum."""
        blocks = choose_blocks(node, variables, terms)
        if blocks is None:
            with self.loops(variables, state):
                yield
            return
        cut, length = blocks
        var, zero = variables[cut], self.build.splat(self.build.constant(0, node.dtype), width_of(state[0]))
        totals = [state[0], zero]
        with self.loops([*variables[:cut], block := Var(var.size.ceil_div(length))], totals):
            first, state[0] = index(block) * length, zero
            with (
                self.loop(var, state, first, least(first + length, var.size)),
                self.loops(variables[cut + 1 :], state),
            ):
                yield
            totals[:] = add_block(self.build, totals[0], totals[1], state[0], zero)
        state[0] = totals[0]

    def _accumulate(self, node: Reduce, total: ir.Value, term: ir.Value) -> ir.Value:
        left, right = Carried(node.dtype), Carried(node.dtype)
        self.bind(left, total)
        self.bind(right, term)
        return self.value(apply(node.combiner, left, right))

    def fold_side_by_side(self, exprs: Sequence[Expr]) -> None:
        """Run in one loop the folds of `exprs` that have the same loops, so that they share their loads."""
        groups: dict[tuple[Var, ...], dict[Fold, None]] = defaultdict(dict)
        for fold in (fold for expr in exprs for fold in _always_evaluated(expr)):
            groups[fold.over][fold] = None
        for folds in groups.values():
            self._known.update(zip(folds, self._folds(list(folds)), strict=True))

    def _folds(self, folds: Sequence[Fold]) -> list[ir.Value]:
        """Copies of one fold share their carried values, so each gets new ones."""
        entries: list[tuple[Carried, Expr, Expr, int | None]] = []
        firsts = []
        for fold in folds:
            fresh: dict[Node, Carried] = {old: Carried(old.dtype) for old in fold.carried}
            updates = [rewrite(update, fresh.get) for update in fold.updates]
            firsts.append(len(entries))
            entries += zip(
                fresh.values(), fold.initial, updates, [self._width(fold)] * len(fresh), strict=True
            )
        state = [self.build.splat(self.value(initial), width) for _, initial, _, width in entries]
        with self.loops(folds[0].over, state):
            for (carried, *_), value in zip(entries, state, strict=True):
                self.bind(carried, value)
            state[:] = [self.build.splat(self.value(update), width) for *_, update, width in entries]
        return [state[first] for first in firsts]

    # Memory

    def provide(self, tensor: Tensor) -> Tensor:
        """Give `tensor` room in the thread's scratch memory."""
        start = self.value(self.scratch_bytes)
        self.frame.values[tensor] = self.build.offset(self.frame.value(SCRATCH), start)
        self.scratch_bytes += tensor.bytes.ceil_div(ALIGNMENT) * ALIGNMENT
        return tensor

    def address(self, place: Load) -> ir.Value:
        return self.build.offset(self.frame.value(place.tensor), self.value(place.indices[0]), place.dtype)

    def _locate(self, place: Load) -> ir.Value | Lanes:
        """A pointer, or if `place` differs from lane to lane, where the lanes are."""
        vector, dtype = self._vector, I8 if place.dtype == BOOL else place.dtype
        if vector is None or self._width(place) is None:
            return self.address(place)
        shared, varying = place.indices[0].split(vector.lane)
        offsets = _lane_offsets(varying, vector)
        if offsets and not width_of(self.value(shared)):
            return Lanes(self.address(place.tensor[(shared,)]), dtype, offsets, vector.mask)
        pointer = self.address(place)
        return Lanes(pointer, dtype, None, vector.mask) if width_of(pointer) else pointer

    def _load(self, node: Load) -> ir.Value:
        at, build = self._locate(node), self.build
        invariant = self.frame.is_read_only(node.tensor)
        if isinstance(at, Lanes):
            value = load_lanes(build, self.target, at, invariant)
        else:
            value = build.load(at, build.type(I8 if node.dtype == BOOL else node.dtype), invariant=invariant)
        return build.compare("ne", value, 0, I8) if node.dtype == BOOL else value

    def store_all(self, stores: Sequence[tuple[Load, Expr]]) -> None:
        """Vectors that fill a run of memory lane by lane in turn are shuffled and stored as one."""
        (first, _), count, vector = stores[0], len(stores), self._vector
        start = first.indices[0]
        run = stride.static if vector and (stride := start.stride(vector.lane)) else None
        if run and 1 < run < count and count % run == 0:
            for offset in range(0, count, run):
                self.store_all(stores[offset : offset + run])
            return
        adjacent = all(place.indices[0] is start + number for number, (place, _) in enumerate(stores))
        if (
            vector
            and vector.mask is None
            and adjacent
            and run
            and run >= count >= vector.width > 2
            and count % vector.width == 0
        ):
            values = [self.vector(_as_stored(expr)) for _, expr in stores]
            for offset in range(0, count, vector.width):
                for lane, row in enumerate(self.build.transpose(values[offset : offset + vector.width])):
                    self.build.store(row, self.address(substitute(stores[offset][0], {vector.lane: lane})))
            return
        if count == 1 or not vector or not adjacent or start.stride(vector.lane) is not index(count):
            for place, expr in stores:
                self.store(place, expr)
            return
        values = [self.vector(_as_stored(expr)) for _, expr in stores]
        mask = vector.mask and self.build.interleave([vector.mask] * count)
        pointer = self.address(substitute(first, {vector.lane: 0}))
        at = Lanes(pointer, _as_stored(first).dtype, tuple(range(count * vector.width)), mask)
        store_lanes(self.build, at, self.build.interleave(values))

    def store(self, place: Load, expr: Expr, streams: bool = False) -> None:
        at, stored = self._locate(place), _as_stored(expr)
        if isinstance(at, Lanes) and streams and at.mask is None:
            self.build.stream(self.vector(stored), at.pointer, self.target.vector_bytes)
        elif isinstance(at, Lanes):
            store_lanes(self.build, at, self.vector(stored))
        else:
            self.build.store(self.build.lane(self.value(stored), 0), at)
