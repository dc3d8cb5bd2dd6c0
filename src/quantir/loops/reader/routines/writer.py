"""Helpers that let a routine be written like its algorithm.

An expression is evaluated by the instruction that holds it. So `let` is how a value outlives a store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from quantir.loops.combiners import identity
from quantir.loops.expr import (
    BOOL,
    I64,
    TRUE,
    Computed,
    DType,
    Expr,
    Fault,
    Reduce,
    apply,
    equal,
    guard,
    index_of,
    least,
    value_of,
)
from quantir.loops.index import ONE, Index, Indexable, Var, index
from quantir.loops.nests import Block, Instruction, Matmul, Nest, Prefetch
from quantir.loops.node import find
from quantir.loops.reader.state import Reader
from quantir.loops.reader.views import element
from quantir.loops.routines import For, If, Routine, Variable, While
from quantir.loops.tensors import Load, Tensor

Matrix = Callable[[Index, Index], Load]
"""An element of scratch, from its row and column."""


def below(a: Indexable, b: Indexable) -> Expr:
    return value_of(a).compare("slt", value_of(b))


def greatest(a: Indexable, b: Indexable) -> Index:
    return index_of(apply("arith.maxsi", value_of(a), value_of(b)))


def as_index(integer: Expr) -> Index:
    return index_of(integer.cast("extui", I64) if integer.dtype == BOOL else integer.to(I64))


def counted(reader: Reader, size: int | None, count: Tensor) -> Index:
    """A size of an op's result, which its type gives if it can, and else the operand `count`."""
    return reader.size(index_of(element(reader, count, ()))) if size is None else index(size)


def check_sizes(reader: Reader, sizes: Sequence[Index], wanted: Sequence[Index]) -> None:
    """A routine checks no access of its own, so it has to know that its operands agree."""
    for pair in zip(sizes, wanted, strict=True):
        reader.check(equal(*pair), "its operands differ in size for inputs of these shapes.")


@contextmanager
def routine(
    reader: Reader, rows: Indexable, cost: Indexable, matmuls: Sequence[Matmul] = ()
) -> Iterator[Writer]:
    """Add the routine that is written inside."""
    row = Var(index(rows))
    yield (writer := Writer(reader, index(row)))
    if writer.body:
        reader.statements.append(
            Routine(
                reader.node,
                row,
                tuple(writer.body),
                tuple(writer.scratch),
                index(cost),
                matmuls=tuple(matmuls),
            )
        )


class Writer:
    def __init__(self, reader: Reader, row: Index) -> None:
        self.row = row
        self.body: list[Instruction] = []
        self.scratch: list[Tensor] = []
        self._reader = reader

    # Memory

    def array(self, size: Indexable, dtype: DType) -> Tensor:
        self.scratch.append(Variable(dtype) if index(size) is ONE else Tensor((index(size),), dtype))
        return self.scratch[-1]

    def matrix(self, rows: Indexable, columns: Indexable, dtype: DType) -> Matrix:
        array = self.array(index(rows) * columns, dtype)
        return lambda row, column: array[(row * columns + column,)]

    def let(self, value: Expr) -> Load:
        """A new variable, which starts as `value`."""
        place = self.array(1, value.dtype)[(0,)]
        self.store(place, value)
        return place

    def counter(self, value: Indexable) -> Index:
        """`let`, for a variable that is used as an index."""
        return index_of(self.let(value_of(value)))

    def store(self, place: Load | Index, value: Expr | Indexable) -> None:
        self._store((), place, value)

    def _store(
        self,
        loops: tuple[Var, ...],
        place: Load | Index,
        value: Expr | Indexable,
        unrolled: tuple[Var, ...] = (),
    ) -> None:
        target = value_of(place) if isinstance(place, Index) else place
        assert isinstance(target, Load)
        self.body.append(
            Nest(
                loops,
                target,
                value if isinstance(value, Expr) else value_of(value).to(target.dtype),
                unrolled,
            )
        )

    def fill(self, count: Indexable, assignment: Callable[[Index], tuple[Load, Expr | Indexable]]) -> None:
        """`count` stores that do not depend on one another, and so can be vectorized."""
        self.nest([count], 1, lambda at, _: assignment(at))

    def nest(
        self,
        counts: Sequence[Indexable],
        together: int,
        assignment: Callable[..., tuple[Load, Expr | Indexable]],
    ) -> None:
        """`fill` with several loops, and within them a last one whose iterations are computed `together`."""
        variables = [*map(self._var, counts), Var(together)]
        loops, unrolled = (
            tuple(var for var in part if var.size is not ONE) for part in (variables[:-1], variables[-1:])
        )
        self._store(loops, *assignment(*map(index, variables)), unrolled)

    def reduce(self, combiner: str, count: Indexable, term: Callable[[Index], Expr]) -> Load:
        var = self._var(count)
        body = term(index(var))
        return self.let(Reduce(combiner, (var,), body, identity(combiner, body.dtype)))

    def prefetch(self, value: Expr) -> None:
        self.body.append(Prefetch(value))

    # Control flow

    def _var(self, count: Indexable) -> Var:
        count = index(count)
        return Var(self.counter(greatest(count, 0)) if count.vars or find(Computed, count) else count)

    @contextmanager
    def _block(self, make: Callable[[tuple[Instruction, ...]], Block]) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        outer.append(make(tuple(self.body)))
        self.body = outer

    @contextmanager
    def loop(self, count: Indexable) -> Iterator[Index]:
        var = self._var(count)
        with self._block(lambda body: For(body, var)):
            yield index(var)

    @contextmanager
    def blocks(self, start: Indexable, stop: Index, length: int) -> Iterator[tuple[Index, Index]]:
        """A loop over the parts of a range. Gives the start and the size of each."""
        with self.loop((stop - start).ceil_div(length)) as block:
            first = block * length + start
            yield first, least(stop - first, length)

    def while_(self, condition: Expr) -> AbstractContextManager[None]:
        return self._block(lambda body: While(body, condition))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return nullcontext() if condition is TRUE else self._block(lambda body: If(body, condition))

    def checked(self, condition: Expr, problem: str) -> AbstractContextManager[None]:
        """`when`, but the call fails if `condition` does not hold."""
        return self.when(guard(condition, TRUE, Fault(self._reader.complaint(problem), BOOL)))
