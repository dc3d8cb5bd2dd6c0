"""Reading `scf.if` and `scf.while` on tensors into statements that hold graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch_mlir import ir

from quantir.ir.traversal import producer
from quantir.loops.expr import I64, Expr, is_const, value_of
from quantir.loops.graph import Graph, Stage
from quantir.loops.index import Index, Symbol, Var, index
from quantir.loops.reader.scalars import READERS as SCALAR_READERS
from quantir.loops.reader.state import OpReader, Reader
from quantir.loops.regions import Branch, Continue, Loop
from quantir.loops.tensors import Tensor


def read_branch(reader: Reader, op: ir.OpView) -> list[Tensor | Expr]:
    arms = (
        partial(reader.read_block, region.blocks[0]) if len(region.blocks) else list for region in op.regions
    )
    return _branch(reader, op, *arms)


def _select(reader: Reader, op: ir.OpView) -> Any:
    """Canonicalization makes this of a branch that only chooses between tensors, which may differ in size."""
    condition, a, b = reader.all(op.operands)
    if isinstance(condition, Expr) and isinstance(a, Tensor) and a.shape != b.shape:
        return _branch(reader, op, lambda: [a], lambda: [b])
    return SCALAR_READERS["arith"](reader, op)


def _branch(reader: Reader, op: ir.OpView, *readers: Callable[[], list[Any]]) -> list[Tensor | Expr]:
    condition, node = reader.bound(reader.values[op.operands[0]].cast("extui", I64)), reader.node
    arms = []
    for read in readers:
        with reader.region() as statements:
            outputs = tuple(map(reader.stored, read()))
        arms.append(Graph((), tuple(statements), outputs))
    symbols: list[Symbol] = []
    variables = []
    for a, b in zip(*(arm.outputs for arm in arms), strict=True):
        varying = {axis for axis, size in enumerate(a.shape) if size is not b.shape[axis]}
        variables.append(_variable(reader, a, varying, symbols, node))
    reader.statements.append(Branch(tuple(arms), tuple(variables), tuple(symbols), condition))
    return list(map(_as_type, variables, op.results.types))


def _variable(reader: Reader, like: Tensor, varying: set[int], symbols: list[Symbol], node: str) -> Tensor:
    shape = list(like.shape)
    for axis in sorted(varying):
        symbols.append(reader.new_symbol())
        shape[axis] = index(symbols[-1])
    return Tensor(tuple(shape), like.dtype, node)


def _as_type(variable: Tensor, type_: ir.Type) -> Tensor | Expr:
    """A scalar is kept in a variable of rank 0."""
    return variable if isinstance(type_, ir.ShapedType) else variable[()]


class _While:
    """The arguments of the op's first region are the variables, but for one that counts from zero."""

    def __init__(self, reader: Reader, op: ir.OpView) -> None:
        self._reader, self._op, self._node = reader, op, reader.node
        self._test, self._step = (region.blocks[0] for region in op.regions)
        *_, condition = self._test.operations
        *_, yield_ = self._step.operations
        self._forwarded, self._yielded = list(condition.operands)[1:], list(yield_.operands)
        self._source = dict(zip(self._step.arguments, self._forwarded, strict=True))
        self._counter = Symbol(f"trip{reader.next_number()}")
        self._kept = [number for number in range(len(op.operands)) if not self._counts(number)]
        self._appends = tuple(map(self._is_appended, self._kept))

    def _is_variable(self, value: ir.Value, number: int) -> bool:
        source = self._source.get(_uncast(value))
        return source is not None and source == self._test.arguments[number]

    def _counts(self, number: int) -> bool:
        start, sum_ = (
            self._reader.values[self._op.operands[number]],
            producer(self._yielded[number], "arith.addi"),
        )
        if sum_ is None or not isinstance(start, Expr) or start.dtype != I64 or not is_const(start, 0):
            return False
        one = producer(sum_.operands[1], "arith.constant")
        return self._is_variable(sum_.operands[0], number) and one is not None and one.literal_value == 1

    def _is_appended(self, number: int) -> bool:
        joined = producer(_uncast(self._yielded[number]), "tensor.concat")
        return joined is not None and joined.dim.value == 0 and self._is_variable(joined.operands[0], number)

    def read(self) -> list[Tensor | Expr]:
        """Sizes are taken to stay as they start. The body is read again if that turns out false."""
        reader = self._reader
        with reader.region() as statements:
            first = tuple(reader.stored(reader.values[self._op.operands[number]]) for number in self._kept)
        setup = Graph((), tuple(statements), first)
        varying = reader.varying_axes.setdefault(self._op, [{0} if each else set() for each in self._appends])
        while True:
            symbols: list[Symbol] = []
            variables = [
                _variable(reader, x, axes, symbols, self._node)
                for x, axes in zip(first, varying, strict=True)
            ]
            body = self._read_body(variables)
            before = sum(map(len, varying))
            for axes, old, new in zip(varying, variables, body.outputs, strict=True):
                axes.update(axis for axis, size in enumerate(old.shape) if size is not new.shape[axis])
            if sum(map(len, varying)) == before:
                break
        reader.statements.append(
            Loop((setup, body), tuple(variables), tuple(symbols), self._counter, self._appends)
        )
        if not set(self._forwarded) <= set(self._test.arguments):
            reader.read_block(self._test, self._arguments(variables))
        return reader.all(self._forwarded)

    def _arguments(self, variables: Sequence[Tensor]) -> list[Any]:
        by_number = dict(zip(self._kept, variables, strict=True))
        return [
            _as_type(by_number[number], type_) if number in by_number else value_of(self._counter)
            for number, type_ in enumerate(self._test.arguments.types)
        ]

    def _read_body(self, variables: Sequence[Tensor]) -> Graph:
        reader = self._reader
        with reader.region() as statements:
            condition, *forwarded = reader.read_block(self._test, self._arguments(variables))
            statements.append(Continue(condition))
            following = reader.read_block(self._step, forwarded)
            outputs = tuple(
                self._new_rows(self._yielded[number], old.shape[0])
                if appends
                else reader.stored(following[number])
                for number, old, appends in zip(self._kept, variables, self._appends, strict=True)
            )
        return Graph((), tuple(statements), outputs)

    def _new_rows(self, yielded: ir.Value, length: Index) -> Tensor:
        joined = self._reader.stages[self._reader.values[_uncast(yielded)]]
        row, *rest = Var(joined.tensor.shape[0] - length), *(Var(var.size) for var in joined.vars[1:])
        element = joined.at([length + row, *rest])
        return self._reader.add(Stage.of([row, *rest], element, joined.tensor.node, stored=True))


def _uncast(value: ir.Value) -> ir.Value:
    while (cast := producer(value, "tensor.cast")) is not None:
        value = cast.operands[0]
    return value


def _while(reader: Reader, op: ir.OpView) -> list[Tensor | Expr]:
    if reader.nested:
        raise reader.unsupported("a loop whose length varies from element to element")
    return _While(reader, op).read()


READERS: dict[str, OpReader] = {"arith.select": _select, "scf.while": _while}
