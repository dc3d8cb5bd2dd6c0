"""A model as a list of tensors, each defined by a formula over earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantir.loops.expr import Expr
from quantir.loops.index import (
    Index,
    Indexable,
    Symbol,
    Var,
    index,
    substitute,
)
from quantir.loops.tensors import Tensor


class Stage(Tensor):
    """The tensor whose element at `vars` is `expr`. One that is `stored` is never fused into its readers.

    If it has `products`, it is their epilogue, and `placement` gives `vars` in terms of their
    loops. The elements along its `unrolled` axes share work, and so are computed together.
    """

    def __init__(self, variables: Sequence[Var], expr: Expr, node: str, *, stored: bool = False) -> None:
        super().__init__(tuple(var.size for var in variables), expr.dtype, node)
        self.vars, self.expr, self.stored = tuple(variables), expr, stored
        self.origin: Origin | None = None
        self.contractions: tuple[Any, ...] = ()
        self.placement: dict[Var, Index] = {}
        self.unrolled: tuple[Var, ...] = ()
        if stored:
            self.fix_row_major()

    def at(self, indices: Sequence[Indexable]) -> Expr:
        return substitute(self.expr, dict(zip(self.vars, indices, strict=True)))


@dataclass(frozen=True)
class Origin:
    """Marks a stage as one of the model's matmuls or convolutions. `why` says what kept it in floats."""

    op: str
    why: str


def define(shape: Sequence[Indexable], element: Callable[[tuple[Index, ...]], Expr], node: str) -> Stage:
    variables = [Var(index(size)) for size in shape]
    return Stage(variables, element(tuple(map(index, variables))), node)


@dataclass(eq=False)
class Check:
    """Fail the call with `message` unless `expr` holds."""

    expr: Expr
    message: str


@dataclass(eq=False)
class SizeBinding:
    """Give `symbol` the value of `expr`."""

    expr: Expr
    symbol: Symbol


class Scatter(Tensor):
    """A copy of `initial` in which, for each value of `over` in turn, `expr` is stored at `indices`.

    Both may read the tensor itself, and then see the writes made so far. `initial` is the element at `vars`.
    """

    def __init__(self, source: Tensor, node: str) -> None:
        super().__init__(source.shape, source.dtype, node)
        self.vars = tuple(map(Var, source.shape))
        self.initial: Expr = source[self.vars]
        self.expr: Expr = self.initial
        self.over: tuple[Var, ...] = ()
        self.indices: tuple[Index, ...] = ()
        self.fix_row_major()


Statement = Tensor | Check | SizeBinding


@dataclass
class Graph:
    """`statements` are in an order in which they can run. Each output is a stored stage of its own."""

    inputs: list[Tensor] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[Stage] = field(default_factory=list)
