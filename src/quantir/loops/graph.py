"""A function as a list of statements. Until layouts are chosen, most are stages: a formula for a tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, Self

from quantir.loops.expr import Expr
from quantir.loops.index import Index, Indexable, Symbol, Var, index, substitute
from quantir.loops.nests import C, LoopKernel, Nest, TiledNest
from quantir.loops.routines import Routine
from quantir.loops.tensors import Load, Tensor, tensors_read
from quantir.runtime.signature import Update


@dataclass(frozen=True)
class Origin:
    """Marks a stage as one of the model's matmuls or convolutions. `why` says what kept it in floats."""

    op: str
    why: str


@dataclass(frozen=True, eq=False)
class Stage:
    """`tensor[vars] = expr`. One that is `stored` is row-major, and is never fused into its readers."""

    tensor: Tensor
    vars: tuple[Var, ...]
    expr: Expr
    stored: bool = False
    origin: Origin | None = None

    @classmethod
    def of(cls, variables: Sequence[Var], expr: Expr, node: str, **fields: Any) -> Self:
        """A stage that defines a new tensor."""
        tensor = Tensor(tuple(var.size for var in variables), expr.dtype, node)
        return cls(tensor, tuple(variables), expr, **fields)

    def __getitem__(self, indices: Sequence[Indexable]) -> Load:
        return self.tensor[indices]

    def at(self, indices: Sequence[Indexable]) -> Expr:
        return substitute(self.expr, dict(zip(self.vars, indices, strict=True)))

    @cached_property
    def reads(self) -> list[Tensor]:
        return tensors_read(self.expr)

    @property
    def writes(self) -> list[Tensor]:
        return [self.tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class UnrolledStage(Stage):
    """A stage whose elements along the `unrolled` axes share work, and so are computed together."""

    unrolled: tuple[Var, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledStage(Stage, Generic[C]):
    """The epilogue of `contractions`. `placement` gives `vars` in terms of their loops."""

    contractions: tuple[C, ...]
    placement: Mapping[Var, Index]

    @classmethod
    def holding(cls, contraction: C) -> TiledStage[C]:
        """The stage of a contraction's own sums, with no epilogue yet."""
        loops, sums = contraction.loops, contraction.sums
        placement = {var: index(var) for var in loops}
        return cls.of(loops, sums[loops], sums.node, contractions=(contraction,), placement=placement)

    @cached_property
    def reads(self) -> list[Tensor]:
        return TiledNest(self.contractions, Nest(self.vars, self[self.vars], self.expr)).reads


@dataclass(frozen=True, eq=False)
class Scalar:
    """A statement that evaluates `expr` once in a call."""

    expr: Expr

    @property
    def reads(self) -> list[Tensor]:
        return tensors_read(self.expr)

    @property
    def writes(self) -> list[Tensor]:
        return []


@dataclass(frozen=True, eq=False)
class Check(Scalar):
    """Fail the call with `message` unless `expr` holds."""

    message: str


@dataclass(frozen=True, eq=False)
class SizeBinding(Scalar):
    """Give `symbol` the value of `expr`."""

    symbol: Symbol


@dataclass(frozen=True, eq=False)
class Move:
    """`result` takes over the memory and the contents of `source`. The next statement may write to it."""

    source: Tensor
    result: Tensor

    @property
    def reads(self) -> list[Tensor]:
        return [self.source]

    @property
    def writes(self) -> list[Tensor]:
        return [self.result]


@dataclass(frozen=True, eq=False)
class Compound:
    """A statement that holds graphs, which may read the tensors and sizes before it. See `loops.regions`."""

    regions: tuple[Graph, ...]
    variables: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]

    @cached_property
    def reads(self) -> list[Tensor]:
        inside = [each for region in self.regions for each in region.statements]
        own = {tensor for each in (self, *inside) for tensor in each.writes}
        return list(dict.fromkeys(tensor for each in inside for tensor in each.reads if tensor not in own))

    @property
    def writes(self) -> list[Tensor]:
        return list(self.variables)

    def map(self, step: Callable[[Graph], Graph]) -> Self:
        return replace(self, regions=tuple(map(step, self.regions)))


Statement = Compound | Stage | Scalar | Move | Routine | Nest | TiledNest[Any] | LoopKernel

Stages = Mapping[Tensor, Stage]
"""The stage that defines each tensor. Inputs, constants and the results of routines have none."""


def through_stages(expr: Expr, stages: Stages) -> Expr:
    """The formula that `expr` comes to, if it only loads an element of a stage, or of a view of one."""
    while isinstance(expr, Load) and expr.tensor in stages:
        expr = stages[expr.tensor].at(expr.indices)
    return expr


@dataclass(frozen=True, eq=False)
class Graph:
    """`statements` are in an order in which they can run. Each output has a statement of its own.

    `updates` say which outputs go into which inputs.
    """

    inputs: tuple[Tensor, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Tensor, ...]
    updates: tuple[Update, ...] = ()

    @cached_property
    def stages(self) -> Stages:
        return {stage.tensor: stage for stage in self.statements if isinstance(stage, Stage)}

    def count_readers(self) -> Counter[Tensor]:
        """How many statements read each tensor. The caller counts as a reader of the outputs."""
        return Counter([*self.outputs, *(tensor for each in self.statements for tensor in set(each.reads))])

    def walk(self) -> Iterator[Statement]:
        """Every statement, those of regions too."""
        for statement in self.statements:
            yield statement
            for region in statement.regions if isinstance(statement, Compound) else ():
                yield from region.walk()

    def everywhere(self, step: Callable[[Graph], Graph]) -> Graph:
        """Apply a step to each region, from the innermost, and then to this graph."""
        return step(
            self.with_statements(
                each.map(lambda region: region.everywhere(step)) if isinstance(each, Compound) else each
                for each in self.statements
            )
        )

    def with_statements(self, statements: Iterable[Statement]) -> Graph:
        return replace(self, statements=tuple(statements))

    def with_stages(self, changed: Mapping[Tensor, Stage | None]) -> Graph:
        """Replace the stages of the `changed` tensors, and drop those that have None."""
        new = (
            changed.get(each.tensor, each) if isinstance(each, Stage) else each for each in self.statements
        )
        return self.with_statements(filter(None, new))
