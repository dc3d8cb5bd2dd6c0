"""Loop nests that store to memory: what stages become once their layouts are chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

from quantir.loops.expr import Expr
from quantir.loops.index import ONE, Index, Indexable, Var, substitute
from quantir.loops.node import Node
from quantir.loops.tensors import Load, Tensor, tensors_read


@dataclass(frozen=True)
class Nest:
    """For each value of `loops`, store `expr` at `place`. The `unrolled` loops are written out innermost."""

    loops: tuple[Var, ...]
    place: Load
    expr: Expr
    unrolled: tuple[Var, ...] = ()

    @property
    def expressions(self) -> list[Node]:
        """All that it evaluates."""
        return [self.expr, *self.place.indices]

    @cached_property
    def reads(self) -> list[Tensor]:
        return tensors_read(*self.expressions)

    @property
    def writes(self) -> list[Tensor]:
        return [self.place.tensor]

    @property
    def stores_runs(self) -> bool:
        """Whether it has one unrolled loop, whose stores are neighbours in memory."""
        return len(self.unrolled) == 1 and self.place.indices[0].stride(self.unrolled[0]) is ONE

    def over(self, loops: Sequence[Var], values: Mapping[Var, Indexable]) -> Self:
        """The same stores, made by other loops. `values` gives the old variables in terms of the new."""
        place, expr = substitute(self.place, values), substitute(self.expr, values)
        return replace(self, loops=tuple(loops), place=place, expr=expr)


@dataclass(frozen=True, kw_only=True)
class VectorNest(Nest):
    """A nest with a further loop inside `loops`, which is vectorized: `axis`, from 0 up to `count`.

    One that `streams` stores past the caches.
    """

    axis: Var
    count: Index
    streams: bool = False

    def over(self, loops: Sequence[Var], values: Mapping[Var, Indexable]) -> Self:
        return replace(super().over(loops, values), count=substitute(self.count, values))


@dataclass(frozen=True)
class Block:
    """An instruction that decides how often those of its `body` run. See `loops.routines`."""

    body: tuple[Instruction, ...]

    @property
    def expressions(self) -> list[Node]:
        return [root for each in self.body for root in each.expressions]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for each in self.body for tensor in each.writes]


@dataclass(frozen=True)
class Prefetch:
    """A hint that what `expr` reads will be needed soon."""

    expr: Expr

    @property
    def expressions(self) -> list[Node]:
        return [self.expr]

    @property
    def writes(self) -> list[Tensor]:
        return []


Instruction = Nest | Prefetch | Block


@dataclass(frozen=True)
class Matmul:
    """A matmul of the model, by its batch, rows, columns and K. `why` says what kept it in floats."""

    sizes: tuple[Index, ...]
    why: str


@dataclass(frozen=True)
class Rows:
    """Runs `body` for each `row`, in any order. No row reads or writes an element that another writes.

    Each thread has its own copy of the `scratch` tensors. `matmuls` are for reports: those that it computes.
    """

    node: str
    row: Var
    body: tuple[Instruction, ...]
    scratch: tuple[Tensor, ...]
    matmuls: tuple[Matmul, ...] = field(default=(), kw_only=True)

    @property
    def expressions(self) -> list[Node]:
        return Block(self.body).expressions

    @cached_property
    def reads(self) -> list[Tensor]:
        own = {*self.scratch, *self.writes}
        return [tensor for tensor in tensors_read(*self.expressions) if tensor not in own]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in dict.fromkeys(Block(self.body).writes) if tensor not in self.scratch]


@dataclass(frozen=True)
class LoopKernel(Rows):
    """Rows, cut into tasks."""

    rows_per_task: int

    @property
    def tasks(self) -> Index:
        return self.row.size.ceil_div(self.rows_per_task)


@dataclass(frozen=True)
class TiledContraction(ABC):
    """`sums[batch, row, column]`, which exists only a tile at a time, for an epilogue to read.

    It sums over `k`. A convolution's windows are simply in the index of `lhs`, so no patch is ever copied.
    Each back end has a subclass, which says how the right side is laid out and how the tiles are computed.

    With `all_batches`, the epilogue reads a tile of every batch. `matmuls` are those that it fuses, if any.
    """

    sums: Tensor
    batch: Var
    row: Var
    column: Var
    k: tuple[Var, ...]
    lhs: Load
    all_batches: bool = field(default=False, kw_only=True)
    matmuls: tuple[Matmul, ...] = field(default=(), kw_only=True)

    @property
    def loops(self) -> tuple[Var, Var, Var]:
        return self.batch, self.row, self.column

    @property
    def reads(self) -> list[Tensor]:
        return tensors_read(self.lhs, self.right_side()[1])

    @abstractmethod
    def right_side(self) -> tuple[tuple[Var, ...], Expr]:
        """The loops that run over the right side of one batch, and its element."""

    def weight_parts(self, column: Var, place: Var) -> list[Expr]:
        """What is read for a weight's `column`, with K cut into equal parts and at the start of `place`."""
        return []

    @abstractmethod
    def map(self, change: Callable[[Expr], Expr]) -> Self:
        """This contraction with each of its expressions changed."""

    @abstractmethod
    def beside(self, lead: Self) -> Self | None:
        """This contraction in the loops of `lead`, if their tiles cover the same sums."""

    @abstractmethod
    def explain(self) -> str:
        """How the tiles are computed, for the printer."""


C = TypeVar("C", bound=TiledContraction)


@dataclass(frozen=True)
class TiledNest(Generic[C]):
    """Computes `contractions`, which share their loops, a tile at a time, and runs `epilogue` on each."""

    contractions: tuple[C, ...]
    epilogue: Nest

    @property
    def node(self) -> str:
        return " + ".join(contraction.sums.node for contraction in self.contractions)

    @property
    def expressions(self) -> list[Node]:
        return self.epilogue.expressions

    @property
    def reads(self) -> list[Tensor]:
        operands = (tensor for contraction in self.contractions for tensor in contraction.reads)
        sums = [contraction.sums for contraction in self.contractions]
        return [tensor for tensor in dict.fromkeys([*operands, *self.epilogue.reads]) if tensor not in sums]

    @property
    def writes(self) -> list[Tensor]:
        return self.epilogue.writes
