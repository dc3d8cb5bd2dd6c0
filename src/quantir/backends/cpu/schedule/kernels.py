"""The two kinds of kernel, each ready to be emitted as a function that runs one task."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

from quantir.backends.cpu.contractions.packed import PackedContraction
from quantir.loops.expr import Expr
from quantir.loops.graph import Check, SizeBinding
from quantir.loops.index import ONE, Index, Indexable, Var, substitute
from quantir.loops.tensors import Load, Tensor, tensors_read


@dataclass(frozen=True)
class Nest:
    """For each value of `loops`, store `expr` at `place`.

    `axis` is a further, innermost loop, which is vectorized. It stops at `count` if that is less than its
    size. The `unrolled` loops are written out inside that one.
    """

    loops: tuple[Var, ...]
    place: Load
    expr: Expr
    axis: Var | None = None
    count: Index | None = None
    unrolled: tuple[Var, ...] = ()

    def over(self, loops: list[Var], values: Mapping[Var, Indexable]) -> Nest:
        """The same stores, made by other loops. `values` gives the old variables in terms of the new."""
        place, expr = substitute(self.place, values), substitute(self.expr, values)
        return dataclasses.replace(self, loops=tuple(loops), place=place, expr=expr)


@dataclass(frozen=True)
class LoopKernel:
    """Runs all `nests` for each `row`. Each thread has its own copy of the `scratch` tensors."""

    node: str
    row: Var
    rows_per_task: int
    nests: tuple[Nest, ...]
    scratch: tuple[Tensor, ...] = ()

    @property
    def tasks(self) -> Index:
        return self.row.size.ceil_div(self.rows_per_task)

    @property
    def writes(self) -> list[Tensor]:
        return [
            tensor
            for tensor in dict.fromkeys(nest.place.tensor for nest in self.nests)
            if tensor not in self.scratch
        ]

    @property
    def reads(self) -> list[Tensor]:
        read = tensors_read(*(root for nest in self.nests for root in (nest.expr, *nest.place.indices)))
        return [tensor for tensor in read if tensor not in self.scratch]


@dataclass(frozen=True)
class TiledKernel:
    """Computes `contractions`, which share their loops, a tile at a time, and runs `epilogue` on each."""

    node: str
    contractions: tuple[PackedContraction, ...]
    epilogue: Nest

    @property
    def blocks(self) -> dict[str, Index]:
        """How many tasks there are along each loop, from the outermost to the innermost."""
        lead = self.contractions[0]
        counts = {
            "batch": ONE if lead.all_batches else lead.batch.size,
            "rows": lead.row.size.ceil_div(lead.tile.rows * lead.blocking.tiles),
            "columns": lead.rhs.panel.size.ceil_div(lead.blocking.panels),
        }
        return {loop: counts[loop] for loop in lead.blocking.order}

    @property
    def tasks(self) -> Index:
        return math.prod(self.blocks.values(), start=ONE)

    @property
    def writes(self) -> list[Tensor]:
        return [self.epilogue.place.tensor]

    @property
    def reads(self) -> list[Tensor]:
        operands = (tensor for product in self.contractions for tensor in product.reads)
        read = dict.fromkeys([*operands, *tensors_read(self.epilogue.expr)])
        return [tensor for tensor in read if all(tensor is not product.sums for product in self.contractions)]


Kernel = LoopKernel | TiledKernel
Action = Kernel | Check | SizeBinding
