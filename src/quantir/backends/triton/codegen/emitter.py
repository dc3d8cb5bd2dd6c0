"""Writing the loop IR's expressions as Triton statements on tensors of lanes.

A loop variable is bound to a scalar, or to lanes along one axis of a tile. Each value has only the axes that
it varies along, so what is the same for a whole row is computed once. A guard is no branch: both sides are
computed, and its condition masks their loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from quantir.backends.triton.codegen import operations
from quantir.backends.triton.codegen.source import TABLE, KernelSource
from quantir.loops import expr as exprs
from quantir.loops.expr import BOOL, Const, Expr, const
from quantir.loops.index import ZERO, Index, Quotient, Symbol, Var, is_nonnegative, is_within
from quantir.loops.node import Node
from quantir.loops.tensors import Load
from quantir.runtime.triton.code import BLOCKS, Tile


@dataclass(frozen=True, order=True)
class Lanes:
    """An axis of a tile, of `block` lanes. `mask` names those that are in range, unless all are."""

    axis: int
    block: str
    mask: str = ""


@dataclass(frozen=True)
class Value:
    """One that is `guarded` is right only where the guards around it hold."""

    text: str
    lanes: frozenset[Lanes] = frozenset()
    guarded: bool = False


def lanes_of(values: Iterable[Value]) -> frozenset[Lanes]:
    return frozenset[Lanes]().union(*(value.lanes for value in values))


def is_wide(node: Node) -> bool:
    """Whether an index, or a step on the way to it, may need more than 32 bits."""
    return _magnitude(node) >= 2**30


def _magnitude(node: Node) -> float:
    match node:
        case Index():
            return sum(abs(factor) * math.prod(map(_magnitude, atoms)) for atoms, factor in node.terms)
        case Var() if node.size.static is not None:
            return node.size.static
        case Quotient() if not is_wide(node.dividend) and not is_wide(node.divisor):
            return _magnitude(node.dividend) / (node.divisor.static or 1) + 1
    return math.inf


class Emitter:
    """`axes` names the block of each axis that its tensors have.

    `special` writes the nodes that each kind of kernel has its own way for, and gives None for the others.
    """

    def __init__(self, source: KernelSource, tiles: Sequence[Tile], axes: Sequence[str]) -> None:
        self.source, self.tiles, self.axes = source, tiles, axes
        self.special: list[Callable[[Node], Value | None]] = []
        self.guards: list[Value] = []
        self._scopes: list[tuple[dict[object, Value], bool]] = [({}, False)]
        self._order: dict[Var, int] = {}

    # Scopes and bindings

    @contextmanager
    def scope(self, guard: Value | None = None) -> Iterator[None]:
        """What is computed inside is forgotten afterwards; under a `guard`, only what depends on that."""
        self._scopes.append(({}, guard is not None))
        self.guards += [guard] if guard else []
        yield
        self._scopes.pop()
        del self.guards[len(self.guards) - bool(guard) :]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        with self.source.block(header), self.scope():
            yield

    def bind(self, key: object, value: Value) -> Value:
        if isinstance(key, Var):
            self._order.setdefault(key, len(self._order))
        next(x for x, is_guard in reversed(self._scopes) if value.guarded or not is_guard)[key] = value
        return value

    def known(self, key: object) -> Value | None:
        return next((values[key] for values, _ in reversed(self._scopes) if key in values), None)

    def let(self, text: str, *operands: Value, prefix: str = "v") -> Value:
        """A new value, which varies as its `operands` do."""
        return Value(self.source.let(text, prefix), lanes_of(operands), any(x.guarded for x in operands))

    def sizes_of(self, block: str) -> list[int]:
        return [tile[BLOCKS.index(block)] for tile in self.tiles]

    def spread(self, var: Var, start: str, block: str, axis: int | None = None) -> Value:
        """Bind `var` to the lanes from `start` on, or to `start` itself if `block` is no axis."""
        first = f"tl.cast({start}, tl.int{64 if is_wide(var) else 32})"
        if axis is None and block not in self.axes:
            return self.bind(var, self.let(first, prefix="i"))
        axis = self.axes.index(block) if axis is None else axis
        subscript = ", ".join(":" if each == axis else "None" for each in range(len(self.axes)))
        lanes = f"tl.arange(0, {block})" + (f"[{subscript}]" if len(self.axes) > 1 else "")
        name = self.source.let(lanes if start == "0" and not is_wide(var) else f"{first} + {lanes}", "i")
        is_full = var.size % max(self.sizes_of(block)) is ZERO and var.size is not ZERO
        mask = "" if is_full else self.source.let(f"{name} < {self.text(var.size)}", "m")
        return self.bind(var, Value(name, frozenset([Lanes(axis, block, mask)])))

    @contextmanager
    def loop(self, var: Var, block: str = "", axis: int | None = None) -> Iterator[Value]:
        """Run over `var` a `block` of lanes at a time, or else one by one. One block needs no loop."""
        is_spread = block in self.axes or axis is not None
        if self.is_one_step(var, block if is_spread else ""):
            with self.scope():
                yield self.spread(var, "0", block, axis)
            return
        start, step = self.source.fresh("j"), f", {block}" if is_spread else ""
        with self.block(f"for {start} in range(0, {self.text(var.size)}{step})"):
            yield self.spread(var, start, block, axis)

    def is_one_step(self, var: Var, block: str) -> bool:
        return 0 < (var.size.static or 0) <= (min(self.sizes_of(block)) if block else 1)

    # Shapes and masks

    def shape(self, lanes: Iterable[Lanes]) -> str:
        blocks = {each.axis: each.block for each in lanes}
        return f"[{', '.join(blocks.get(axis, '1') for axis in range(len(self.axes)))}]" if blocks else "()"

    def broadcast(self, value: Value, lanes: frozenset[Lanes]) -> Value:
        if lanes <= value.lanes:
            return value
        text = f"tl.broadcast_to({value.text}, {self.shape(lanes | value.lanes)})"
        return self.let(text, value, Value("", lanes))

    def filled(self, constant: Expr, lanes: frozenset[Lanes]) -> Value:
        assert isinstance(constant, Const)
        return Value(self.source.let(operations.typed(constant, self.shape(lanes))), lanes)

    def mask(self, lanes: Iterable[Lanes], guards: Sequence[Value] = ()) -> str:
        """Where `lanes` are in range and `guards` hold, or nothing if that is everywhere."""
        parts = (*(each.mask for each in sorted(lanes) if each.mask), *(guard.text for guard in guards))
        if len(parts) < 2:
            return "".join(parts)
        known = self.known(parts) or self.bind(parts, Value(self.source.let(" & ".join(parts), "m")))
        return known.text

    def masked(self, value: Value, lanes: frozenset[Lanes], filler: Expr) -> Value:
        """`value`, with `filler` in the `lanes` that are out of range."""
        if not (mask := self.mask(lanes)):
            return value
        in_range = Value(mask, frozenset(each for each in lanes if each.mask))
        return self.let(f"tl.where({mask}, {value.text}, {self.text(filler)})", value, in_range)

    # Memory

    def _access(
        self, base: str, position: Index, guards: Sequence[Value], *stored: Value
    ) -> tuple[Value, str]:
        """The pointers to `position`, with an axis for all that the access varies along, and their mask."""
        offset = self.value(position)
        lanes = lanes_of([offset, *guards, *stored])
        pointers = replace(offset, text=base if position is ZERO else f"{base} + {offset.text}")
        return self.broadcast(pointers, lanes), self.mask(lanes, guards)

    def address(self, load: Load) -> str:
        """Where a tensor starts. A routine binds its scratch to the part that is this program's."""
        own = self.known(load.tensor)
        return own.text if own else self.source.argument(load.tensor)

    def load(self, load: Load, float8: str = "") -> Value:
        """With `float8`, bytes are loaded as that type."""
        base, zero = self.address(load), "0.0" if float8 else "0"
        base += f".to(tl.pointer_type(tl.{float8}))" if float8 else ""
        is_safe = not self.guards or is_within(load.indices[0], load.tensor.size)
        pointers, mask = self._access(base, load.indices[0], () if is_safe else self.guards)
        text = f"tl.load({pointers.text}{mask and f', {mask}, {zero}'})" + " != 0" * (load.dtype == BOOL)
        return Value(self.source.let(text), pointers.lanes, pointers.guarded or not is_safe)

    def store(self, place: Load, expr: Expr) -> None:
        value = self.value(expr)
        pointers, mask = self._access(self.address(place), place.indices[0], (), value)
        text = value.text + ".to(tl.int8)" * (expr.dtype == BOOL)
        self.source.line(f"tl.store({pointers.text}, {text}{mask and f', {mask}'})")

    def _fault(self, fault: exprs.Fault) -> Value:
        """Faults are numbered in the order of their kernels, so the least is the first."""
        pointers, mask = self._access(self.source.argument(TABLE), ZERO, self.guards)
        code = f"tl.cast({self.source.argument(fault.message)}, tl.int64)"
        self.source.line(f"tl.atomic_min({pointers.text}, {code}, {mask or None}, sem='relaxed')")
        return Value(self.text(const(0, fault.dtype)), guarded=bool(self.guards))

    # Values

    def text(self, node: Node) -> str:
        return self.value(node).text

    def value(self, node: Node) -> Value:
        if known := self.known(node):
            return known
        special = next(filter(None, (write(node) for write in self.special)), None)
        return self.bind(node, special or self._compute(node))

    def _compute(self, node: Node) -> Value:
        match node:
            case Const():
                return self.let(operations.typed(node), prefix="c")
            case Symbol():
                return Value(self.source.argument(node))
            case Index():
                return self._index(node)
            case Quotient():
                return self._quotient(node)
            case exprs.Computed():
                return self.value(node.expr)
            case exprs.IndexValue():
                position = self.value(node.index)
                return replace(position, text=self._as_wide(node.index))
            case exprs.NonNegative():
                return self.let(f"{(position := self.value(node.index)).text} >= 0", position)
            case Load():
                return self.load(node)
            case exprs.Fault():
                return self._fault(node)
            case exprs.Guard():
                return self._guard(node)
            case exprs.Op():
                return self._op(node)
        raise AssertionError(f"a {type(node).__name__} is not bound")

    def _op(self, op: exprs.Op) -> Value:
        *first, last = op.operands
        number = operations.literal(last) if op.name in operations.INFIX and isinstance(last, Const) else None
        values = [*map(self.value, first), Value(number) if number else self.value(last)]
        texts = [value.text for value in values]
        text = operations.spell(op.name, texts, op.operands[0].dtype, op.dtype, op.predicate)
        return self.let(text, *values)

    def _guard(self, guard: exprs.Guard) -> Value:
        condition = self.value(guard.condition)
        with self.scope(condition):
            then = self.value(guard.then)
        with self.scope(Value(f"(~{condition.text})", condition.lanes)):
            otherwise = self.value(guard.otherwise)
        text = f"tl.where({condition.text}, {then.text}, {otherwise.text})"
        chosen = self.let(text, condition, then, otherwise)
        return replace(chosen, guarded=chosen.guarded and bool(self.guards))

    # Indices

    def _as_wide(self, part: Node) -> str:
        return self.text(part) if is_wide(part) else f"tl.cast({self.text(part)}, tl.int64)"

    def _index(self, position: Index) -> Value:
        """Terms come in the order in which their loops start, so that a partial sum can leave a loop."""
        if position.static is not None or position.atom:
            return self.value(position.atom) if position.atom else Value(str(position.static))
        spell, text = self._as_wide if is_wide(position) else self.text, ""
        for monomial, factor in sorted(position.terms, key=lambda term: self._depth(term[0])):
            number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + " * ".join([*map(spell, monomial), *number])
        text = text[3:] if text.startswith(" +") else f"0{text}"
        return self.let(text, *map(self.value, position.parts), prefix="i")

    def _depth(self, atoms: Sequence[Node]) -> float:
        """The number comes last, where it can be the offset of an instruction."""
        depths = (self._order[var] for atom in atoms for var in atom.vars)
        return max(depths, default=-1) if atoms else math.inf

    def _quotient(self, quotient: Quotient) -> Value:
        """Triton's `//` rounds toward zero."""
        a, b = self.value(quotient.dividend), self.value(quotient.divisor)
        dividend = self._as_wide(quotient.dividend) if is_wide(quotient) else a.text
        if not is_nonnegative(quotient.dividend):
            dividend = f"tl.where({dividend} < 0, {dividend} - {b.text} + 1, {dividend})"
        return self.let(f"{dividend} // {b.text}", a, b, prefix="i")
