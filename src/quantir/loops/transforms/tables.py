"""Packing the codes of a table whose rows are looked up, such as an embedding, as tightly as they allow."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from quantir.loops.bit_fields import packed_rows
from quantir.loops.expr import I8, Computed, Expr
from quantir.loops.graph import Graph, Stage, Statement
from quantir.loops.node import N, Node, find, rewrite
from quantir.loops.routines import Routine
from quantir.loops.tensors import Constant, Load, Tensor

_FEWEST_CODES = 1 << 14


def _is_table(tensor: Tensor) -> bool:
    if not isinstance(tensor, Constant):
        return False
    return len(tensor.shape) > 1 and tensor.dtype == I8 and tensor.data.size >= _FEWEST_CODES


def pack_tables(graph: Graph) -> Graph:
    reader_of = cache(lambda table: packed_rows(table.data))

    def unpacked(load: Node) -> Expr | None:
        if not isinstance(load, Load) or not _is_table(load.tensor):
            return None
        is_row = find(Computed, *load.indices[:-1]) and not find(Computed, load.indices[-1])
        read = reader_of(load.tensor) if is_row else None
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

    return graph.with_statements(map(changed, graph.statements))
