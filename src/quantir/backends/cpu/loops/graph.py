"""A model as a list of tensors, each defined by a formula over earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from quantir.backends.cpu.loops.expr import DType, Expr, Load
from quantir.backends.cpu.loops.index import (
    Index,
    Indexable,
    Symbol,
    Var,
    index,
    linearize,
    product,
    substitute,
)
from quantir.backends.cpu.loops.node import Node, find, next_serial

if TYPE_CHECKING:
    from quantir.backends.cpu.contractions.product import Product


@dataclass(eq=False, repr=False)
class Tensor:
    """An array. A plain `Tensor` is filled from outside: an input, or a scratch area.

    `node` names the model's node that it comes from. `order` lists its axes from the outermost in memory to
    the innermost, and is None while the layout is free to choose.
    """

    shape: tuple[Index, ...]
    dtype: DType
    node: str = ""
    order: tuple[int, ...] | None = None
    serial: int = field(default_factory=next_serial)

    def __getitem__(self, indices: Sequence[Indexable]) -> Load:
        return Load(self, tuple(map(index, indices)))

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def bytes(self) -> Index:
        return self.size * self.dtype.itemsize

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape))) if self.order is None else self.order

    def position(self, indices: Sequence[Indexable]) -> Index:
        """How many elements into memory the one at `indices` lies."""
        return linearize([indices[axis] for axis in self.axes], [self.shape[axis] for axis in self.axes])

    def fix_row_major(self) -> None:
        self.order = tuple(range(len(self.shape)))


class Constant(Tensor):
    """An array whose contents are known at compile time."""

    def __init__(self, data: NDArray[Any]) -> None:
        super().__init__(tuple(map(index, data.shape)), data.dtype)
        self.data = data


class Ragged(Constant):
    """A flat constant whose length only other constants tell. Kernels that differ in it share code."""


class Stage(Tensor):
    """The tensor whose element at `vars` is `expr`. One that is `stored` is never fused into its readers.

    If it has `products`, it is their epilogue, and `placement` gives `vars` in terms of their
    loops. The elements along its `unrolled` axes share work, and so are computed together.
    """

    def __init__(self, variables: Sequence[Var], expr: Expr, node: str, *, stored: bool = False) -> None:
        super().__init__(tuple(var.size for var in variables), expr.dtype, node)
        self.vars, self.expr, self.stored = tuple(variables), expr, stored
        self.origin: Origin | None = None
        self.products: tuple[Product, ...] = ()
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
class Size:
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


Step = Tensor | Check | Size


@dataclass
class Graph:
    """`steps` are in an order in which they can run. Each output is a stored stage of its own."""

    inputs: list[Tensor] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[Stage] = field(default_factory=list)


def tensors_read(*roots: Node) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in find(Load, *roots)))
