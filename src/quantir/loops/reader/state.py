"""What is known while a function is read: the meaning of each SSA value so far, and the graph being built."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir

from quantir.errors import UnsupportedError
from quantir.ir.locations import describe, node_name
from quantir.ir.types import dtype_of, element_of
from quantir.loops.expr import (
    BOOL,
    TRUE,
    Computed,
    Const,
    DType,
    Expr,
    Op,
    Reduce,
    at_least,
    index_of,
    value_of,
)
from quantir.loops.graph import Check, SizeBinding, Stage, Statement, through_stages
from quantir.loops.index import Index, Indexable, Symbol, Var, index, is_nonnegative
from quantir.loops.node import find
from quantir.loops.tensors import Load, Tensor
from quantir.runtime.signature import TensorSpec

Ranges = Mapping[str, tuple[int, int | None]]

OpReader = Callable[["Reader", ir.OpView], Any]
"""Gives the meaning of an op's result, a tensor or an expression; a list of them; or None if it has none."""


def scalar_type(type_: ir.Type) -> DType:
    if isinstance(element_of(type_), ir.ComplexType):
        raise UnsupportedError("The loop IR has no complex numbers. Use a pair of real tensors.")
    return dtype_of(type_)


class Reader:
    def __init__(self, readers: Mapping[str, OpReader]) -> None:
        self.inputs: list[Tensor] = []
        self.statements: list[Statement] = []
        self.stages: dict[Tensor, Stage] = {}
        self.values: dict[ir.Value, Any] = {}
        self.loop_indices: Sequence[Index] = ()
        self.nested = False
        self.next_number = itertools.count().__next__
        self.varying_axes: dict[ir.OpView, list[set[int]]] = {}
        """What is known of each loop's variables, so that reading an outer loop again takes linear time."""
        self._location: ir.Location | None = None
        self._readers = readers
        self._symbols: dict[str | Expr, Index] = {}
        self._checked: set[Expr] = {TRUE}

    @property
    def node(self) -> str:
        """The name of the model's node that is being read."""
        return node_name(self._location)

    def complaint(self, problem: str) -> str:
        return f"{describe(self._location)}: {problem}"

    def read_block(self, block: ir.Block, arguments: Iterable[Any] = ()) -> list[Any]:
        """Read the ops of `block`, and give the meanings of its terminator's operands."""
        self.values.update(zip(block.arguments, arguments, strict=False))
        *body, terminator = block.operations
        for op in body:
            self.read_op(op)
        return self.all(terminator.operands)

    def read_op(self, op: ir.OpView) -> None:
        if not self.nested:
            self._location = op.location
        name = op.operation.name
        read = self._readers.get(name) or self._readers.get(name.partition(".")[0])
        if read is None:
            raise self.unsupported(name)
        results = read(self, op)
        self.values.update(zip(op.results, results if isinstance(results, list) else [results], strict=False))

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(self.complaint(f"it lowers to {what}, which this back end cannot compile."))

    @contextmanager
    def inside(self, loop_indices: Sequence[Index] | None = None) -> Iterator[None]:
        """Read a region, whose ops run for each element and not once for the call."""
        outer = self.nested, self.loop_indices
        self.nested, self.loop_indices = True, self.loop_indices if loop_indices is None else loop_indices
        yield
        self.nested, self.loop_indices = outer

    @contextmanager
    def region(self) -> Iterator[list[Statement]]:
        """Read a branch or a loop's body into the list that this gives. Its checks and sizes end with it."""
        outer = self.statements, self._symbols, self._checked, self._location
        self.statements, self._symbols, self._checked = [], dict(self._symbols), set(self._checked)
        yield self.statements
        self.statements, self._symbols, self._checked, self._location = outer

    def all(self, values: Iterable[ir.Value]) -> list[Any]:
        return [self.values[value] for value in values]

    def indices(self, values: Iterable[ir.Value]) -> list[Index]:
        return [index_of(expr) for expr in self.all(values)]

    def mixed(self, static: Iterable[int], dynamic: Iterable[ir.Value]) -> list[Index]:
        """MLIR's list of integers in which a marker stands for the next of `dynamic`."""
        values = iter(self.indices(dynamic))
        return [next(values) if ir.ShapedType.is_dynamic_size(item) else index(item) for item in static]

    def size(self, value: Index) -> Index:
        """`value` as a dimension: checked not to be negative, and a symbol unless it is a polynomial."""
        if is_nonnegative(value):
            return value
        self.check(at_least(value, 0), "a size is negative for inputs of these shapes.")
        return self.bound(value_of(value)) if find(Computed, value) else value

    def bound(self, value: Expr) -> Index:
        """A symbol for an i64 that is not negative."""
        if value not in self._symbols:
            symbol = self.new_symbol(self._limit(value))
            self.statements.append(SizeBinding(value, symbol))
            self._symbols[value] = index(symbol)
        return self._symbols[value]

    def new_symbol(self, limit: int | None = None) -> Symbol:
        return Symbol(f"size{self.next_number()}", limit)

    def _limit(self, size: Expr) -> int | None:
        """That of a count of the true elements along an axis, such as the tokens that chose one expert."""
        match size:
            case Op(name="arith.maxsi", operands=(count, Const(value=0))):
                return self._limit(count)
            case Load(indices=()) if size.tensor in self.stages:
                return self._limit(self.stages[size.tensor].expr)
            case Reduce(combiner="arith.addi", over=(var,), body=term, initial=Const(value=0)):
                term = through_stages(term, self.stages)
                if isinstance(term, Op) and term.name == "arith.extui" and term.operands[0].dtype == BOOL:
                    return var.size.atom.limit if isinstance(var.size.atom, Symbol) else var.size.static
        return None

    def check(self, condition: Expr, problem: str) -> None:
        if condition not in self._checked:
            self._checked.add(condition)
            self.statements.append(Check(condition, self.complaint(problem)))

    def add(self, stage: Stage) -> Tensor:
        self.statements.append(stage)
        self.stages[stage.tensor] = stage
        return stage.tensor

    def stored(self, value: Tensor | Expr) -> Tensor:
        """A row-major copy of `value`, to be an output."""
        if isinstance(value, Expr):
            return self.add(Stage.of((), value, self.node, stored=True))
        variables = [Var(size) for size in value.shape]
        return self.add(Stage.of(variables, value[variables], value.node, stored=True))

    def define(self, shape: Sequence[Indexable], element: Callable[[tuple[Index, ...]], Expr]) -> Tensor:
        variables = [Var(index(size)) for size in shape]
        return self.add(Stage.of(variables, element(tuple(map(index, variables))), self.node))

    def add_input(self, argument: ir.BlockArgument, spec: TensorSpec, ranges: Ranges) -> None:
        """Dimensions that the signature names alike share a symbol: the runtime checks them."""
        shape = []
        for axis, (size, named) in enumerate(zip(argument.type.shape, spec.shape, strict=True)):
            if size >= 0:
                shape.append(index(size))
            elif isinstance(named, int):
                shape.append(index(named))
            else:
                name = named or f"{spec.name}.shape[{axis}]"
                _, limit = ranges.get(name, (0, None))
                shape.append(self._symbols.setdefault(name, index(Symbol(name, limit))))
        tensor = self.values[argument] = Tensor(tuple(shape), scalar_type(argument.type), spec.name)
        self.inputs.append(tensor)
