"""Storing a table whose rows are looked up, such as an embedding, in as little room as it allows.

One that a contraction has packed already takes none. The codes of any other are packed tightly.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from quantir.loops.bit_fields import packed_rows
from quantir.loops.expr import I8, Computed, Expr
from quantir.loops.graph import Graph, Stage, Statement, TiledStage
from quantir.loops.node import N, Node, find, rewrite
from quantir.loops.routines import Routine
from quantir.loops.tensors import Constant, Load, Tensor
from quantir.loops.transforms.tying import Read, read_from_weight

_FEWEST_ELEMENTS, _FEWEST_CODES = 1 << 9, 1 << 14


def _is_table(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and tensor.data.size >= _FEWEST_ELEMENTS


def pack_tables(graph: Graph) -> Graph:
    contractions = [x for each in graph.walk() if isinstance(each, TiledStage) for x in each.contractions]

    @cache
    def shared(table: Constant) -> Read | None:
        return read_from_weight(table, contractions)

    @cache
    def packed(table: Constant) -> Read | None:
        return packed_rows(table.data) if table.dtype == I8 and table.data.size >= _FEWEST_CODES else None

    def unpacked(load: Node) -> Expr | None:
        if not isinstance(load, Load) or not _is_table(load.tensor) or not find(Computed, load):
            return None
        is_row = find(Computed, *load.indices[:-1]) and not find(Computed, load.indices[-1])
        read = shared(load.tensor) or (packed(load.tensor) if is_row else None)
        return read(load.indices) if read else None

    def change(root: N) -> N:
        return rewrite(root, unpacked)

    def changed(statement: Statement) -> Statement:
        if not isinstance(statement, Stage | Routine) or not any(map(_is_table, statement.reads)):
            return statement
        return (
            statement.map(change)
            if isinstance(statement, Routine)
            else replace(statement, expr=change(statement.expr))
        )

    return graph.everywhere(lambda region: region.with_statements(map(changed, region.statements)))
