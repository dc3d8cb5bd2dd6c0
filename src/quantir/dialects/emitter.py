"""Turns what a `graph.Builder` builds into IR, at the current insertion point."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import arith, cf, func, scf, tensor

from quantir.arithmetic.storage import dtype_name
from quantir.dialects.base import create, definition_of, load
from quantir.errors import UnsupportedError
from quantir.graph import Builder, DType, Op, Value, views
from quantir.graph.composites import Composite
from quantir.graph.elementwise import Bitcast, Cast
from quantir.graph.sizes import Body, Emitter, Origin, Relation
from quantir.ir import builders, scalars
from quantir.ir.constants import constant
from quantir.ir.locations import node_location
from quantir.ir.traversal import ENTRY
from quantir.ir.types import dtype_of, element_type, shape_of, tensor_type
from quantir.shape_library.movement import reshape_groups
from quantir.shape_library.symbolic import Apply, Atom, Extent, Size, Symbol, at_most, product

_WITHOUT_IR_TYPE = ("object", "complex64", "complex128", "float6_e2m3fn", "float6_e3m2fn")


def type_of(value: Value, what: str = "its result") -> ir.RankedTensorType:
    if dtype_name(value.dtype) in _WITHOUT_IR_TYPE:
        held = "strings" if value.dtype.kind == "O" else value.dtype.name
        raise UnsupportedError(f"{what} holds {held}, which is not supported")
    return tensor_type(value.shape, value.dtype)


class IrEmitter(Emitter):
    """Constants and sizes become IR when an op first needs them."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Value, ir.Value] = {}
        self._made: ChainMap[Value | Size | Atom, ir.Value] = ChainMap()

    def bind(self, value: Value, emitted: ir.Value) -> Value:
        self._results[value] = builders.cast(emitted, type_of(value))
        return value

    def value(self, value: Value) -> ir.Value:
        if value.refusal is not None:
            raise UnsupportedError(value.refusal)
        if value in self._results:
            return self._results[value]
        if value not in self._made:
            type_ = type_of(value, "an input")
            if value.read is not None:
                self._made[value] = constant(value.read())
            else:
                sizes = map(builders.index, self.sizes(list(value.contents().flat)))
                items = [arith.index_cast(type_.element_type, size) for size in sizes]
                self._made[value] = tensor.from_elements(type_, items)
        return self._made[value]

    def at(self, node: str) -> ir.Location:
        return node_location(node)

    def declare(self, value: Value, name: str) -> None:
        type_ = type_of(value, f"the model's value {name!r}")
        self.bind(value, ir.InsertionPoint.current.block.add_argument(type_, node_location(name)))

    def emit(self, op: Op, operands: Sequence[Value], result: Value) -> None:
        type_ = type_of(result)
        if 0 in result.shape:
            self.bind(result, builders.empty(self.sizes(result.shape), type_.element_type))
        elif isinstance(op, views.View):
            self.bind(result, _VIEWS[type(op)](self, op, result, *operands))
        elif isinstance(op, Cast | Bitcast) and type_of(operands[0], "an input") == type_:
            self.bind(result, self.value(operands[0]))  # IR's integers have no sign to change.
        else:
            self._results[result] = create(op, [self.value(operand) for operand in operands], type_)

    def check(self, relation: Relation, size: Extent, problem: str) -> None:
        cf.AssertOp(scalars.compare(relation, builders.index(self.size(size)), 0), problem)

    @contextmanager
    def new_region(self) -> Iterator[ir.Operation]:
        """The block waits in an op of its own until the types of its results are known."""
        holder = ir.Operation.create("scf.execute_region", regions=1)
        holder.regions[0].blocks.append()
        try:
            yield holder
        finally:
            holder.erase()

    @contextmanager
    def inside(self, region: ir.Operation) -> Iterator[None]:
        outer, self._made = self._made, self._made.new_child()
        try:
            with ir.InsertionPoint(region.regions[0].blocks[0]):
                yield
        finally:
            self._made = outer

    def declare_counter(self, value: Value) -> None:
        counter = ir.InsertionPoint.current.block.add_argument(element_type(value.dtype), ir.Location.current)
        self.bind(value, tensor.from_elements(type_of(value), [counter]))

    def branch(self, condition: Value, arms: Sequence[Body], results: Sequence[Value]) -> None:
        for arm in arms:
            with self.inside(arm.region):
                scf.YieldOp(self._as_types_of(results, arm.results))
        op = _holding("scf.if", list(map(type_of, results)), [builders.extract(self.value(condition))], arms)
        for result, emitted in zip(results, op.results, strict=True):
            self.bind(result, emitted)

    def loop(
        self, count: Extent | None, initial: Sequence[Value], test: Body, step: Body, results: Sequence[Value]
    ) -> None:
        """An `scf.while` whose first variable is the counter, a scalar."""
        counter, *variables = results
        integer = element_type(counter.dtype)
        operands = [builders.scalar(0, integer), *self._as_types_of(variables, initial)]
        limit = None if count is None else arith.index_cast(integer, builders.index(self.size(count)))
        with self.inside(test.region):
            arguments = list(ir.InsertionPoint.current.block.arguments)
            flags = [] if limit is None else [scalars.compare("slt", arguments[0], limit)]
            flags += [builders.extract(self.value(flag)) for flag in test.results]
            scf.ConditionOp(functools.reduce(arith.andi, flags), arguments)
        with self.inside(step.region):
            following = scalars.add(ir.InsertionPoint.current.block.arguments[0], 1)
            scf.YieldOp([following, *self._as_types_of(variables, step.results)])
        trips, *last = _holding("scf.while", [each.type for each in operands], operands, [test, step]).results
        for result, emitted in zip(
            results, [tensor.from_elements(type_of(counter), [trips]), *last], strict=True
        ):
            self.bind(result, emitted)

    def _as_types_of(self, variables: Sequence[Value], values: Sequence[Value]) -> list[ir.Value]:
        return list(map(builders.cast, map(self.value, values), map(type_of, variables)))

    # A symbolic size is computed once, from the dimensions of the inputs wherever those decide it.

    def sizes(self, sizes: Sequence[Extent]) -> list[builders.Size]:
        return [self.size(size) for size in sizes]

    def size(self, size: Extent) -> builders.Size:
        if isinstance(size, int):
            return size
        if size not in self._made:
            terms = []
            for monomial, coefficient in size.terms:
                factors = [self._atom(atom) for atom in monomial]
                if coefficient != 1 or not factors:
                    factors.append(builders.index(coefficient))
                terms.append(functools.reduce(arith.muli, factors))
            self._made[size] = functools.reduce(arith.addi, terms)
        return self._made[size]

    def _atom(self, atom: Atom) -> ir.Value:
        if atom not in self._made:
            self._made[atom] = self._symbol(atom) if isinstance(atom, Symbol) else self._function(atom)
        return self._made[atom]

    def _function(self, atom: Apply) -> ir.Value:
        arguments = [builders.index(size) for size in self.sizes(atom.arguments)]
        if atom.function != "//":
            return functools.reduce(arith.minsi if atom.function == "min" else arith.maxsi, arguments)
        dividend, divisor = arguments
        if not at_most(0, atom.arguments[1]):  # Dividing by a size of 0 must not trap.
            divisor = scalars.select(scalars.compare("eq", divisor, 0), 1, divisor)
        elif not at_most(1, atom.arguments[1]):
            divisor = arith.maxsi(divisor, builders.index(1))
        has_no_sign = all(at_most(0, argument) for argument in atom.arguments)
        return (arith.divsi if has_no_sign else arith.floordivsi)(dividend, divisor)

    def _symbol(self, symbol: Symbol) -> ir.Value:
        origin = self.origins[symbol.name]
        if not isinstance(origin, Origin):
            return builders.index(self.size(origin))
        source = self.value(origin.value)
        if origin.kind == "axis":
            return builders.index(builders.size(source, origin.position))
        element = builders.extract(source, [origin.position] * origin.value.rank)
        return arith.index_cast(ir.IndexType.get(), element)


def _holding(
    name: str, types: Sequence[ir.Type], operands: Sequence[ir.Value], bodies: Sequence[Body]
) -> ir.Operation:
    op = ir.Operation.create(name, types, operands, regions=len(bodies))
    for region, body in zip(op.regions, bodies, strict=True):
        body.region.regions[0].blocks[0].append_to(region)
    return op


def _reshape(e: IrEmitter, op: views.Reshape, result: Value, x: Value) -> ir.Value:
    """Merge each run of input axes that the symbols tie to a run of output axes, and split it again."""
    if x.count == 0:
        return builders.empty(e.sizes(result.shape), element_type(x.dtype))
    shape = result.shape or (1,)
    groups = reshape_groups(x.shape or (1,), shape)
    merged = e.value(x)
    merged = (
        builders.collapse(merged, [axes for axes, _ in groups]) if x.rank else builders.expand(merged, [[1]])
    )
    spans = [[shape[axis] for axis in axes] for _, axes in groups]
    merged = builders.cast(merged, tensor_type([product(span) for span in spans], x.dtype))
    return (
        builders.expand(merged, list(map(e.sizes, spans))) if result.rank else builders.collapse(merged, [])
    )


def _slice(e: IrEmitter, op: views.Slice, result: Value, x: Value) -> ir.Value:
    if any(isinstance(at, int) and at_most(size, at) for at, size in zip(op.starts, x.shape, strict=True)):
        return builders.empty(e.sizes(result.shape), element_type(x.dtype))
    return builders.extract_slice(e.value(x), e.sizes(op.starts), e.sizes(result.shape), op.strides)


def _pad(e: IrEmitter, op: views.Pad, result: Value, x: Value, filler: Value) -> ir.Value:
    low: Any = e.sizes(op.low)
    high: Any = [whole - size - before for whole, size, before in zip(op.shape, x.shape, op.low, strict=True)]
    scalar = builders.extract(e.value(filler))
    if all(isinstance(amount, int) for amount in (*low, *high)):
        return builders.pad(e.value(x), low, high, scalar)
    return builders.insert_slice(e.value(x), builders.filled(e.sizes(result.shape), scalar), low)


def _concat(e: IrEmitter, op: views.Concat, result: Value, *pieces: Value) -> ir.Value:
    shapes = [(*result.shape[: op.axis], x.shape[op.axis], *result.shape[op.axis + 1 :]) for x in pieces]
    parts = [builders.cast(e.value(x), tensor_type(s, x.dtype)) for x, s in zip(pieces, shapes, strict=True)]
    return tensor.concat(type_of(result), op.axis, parts)


_VIEWS: dict[type[Op], Callable[..., ir.Value]] = {
    views.Alias: lambda e, op, result, x: e.value(x),
    views.Broadcast: lambda e, op, result, x: builders.repeat(e.value(x), e.sizes(result.shape), op.added),
    views.Concat: _concat,
    views.Insert: lambda e, op, result, x, part: builders.insert_slice(
        e.value(part), e.value(x), e.sizes(op.starts), op.strides
    ),
    views.Pad: _pad,
    views.Reshape: _reshape,
    views.Slice: _slice,
    views.Transpose: lambda e, op, result, x: builders.transpose(e.value(x), op.order),
}


class IrBuilder(Builder):
    """A builder for work on existing IR, in which dynamic sizes that meet are equal."""

    emitter: IrEmitter

    def __init__(self, emitter: IrEmitter | None = None) -> None:
        super().__init__(emitter or IrEmitter(), checks=False)

    def wrap(
        self, value: ir.Value, dtype: DType | None = None, shape: Sequence[Extent] | None = None
    ) -> Value:
        """`dtype` and `shape` say more than the type does. By default each dynamic size is a new symbol."""
        sizes = shape_of(value) if shape is None else shape
        return self.emitter.bind(self.unknown(dtype_of(value) if dtype is None else dtype, sizes), value)

    def unwrap(self, value: Value) -> ir.Value:
        return self.emitter.value(value)


def decomposed(op: ir.OpView) -> list[ir.Value]:
    """Build the definition of a composite op, such as `quantir.softmax`."""
    composite, g = definition_of(op), IrBuilder()
    assert isinstance(composite, Composite)
    return [g.unwrap(composite.expand(g, *map(g.wrap, op.operands)))]


@contextmanager
def new_function(name: str) -> Iterator[ir.Module]:
    """A module in a new context, with the insertion point in `@main`. `finish_function` ends that."""
    with ir.Context(), node_location(name):
        load()
        module = ir.Module.create()
        function = func.FuncOp(ENTRY, ([], []), ip=ir.InsertionPoint(module.body))
        with ir.InsertionPoint(function.add_entry_block()):
            yield module


def finish_function(results: Sequence[ir.Value]) -> None:
    block = func.ReturnOp(list(results)).operation.block
    type_ = ir.FunctionType.get(block.arguments.types, [result.type for result in results])
    block.owner.attributes["function_type"] = ir.TypeAttr.get(type_)
