"""Gathering neighbouring nests into one kernel, which keeps what they pass to each other in registers.

    for r: m[r] = max(x[r, :])                    for r, c:
    for r, c: e[r, c] = exp(x[r, c] - m[r])   ->      e = exp(x[r, c] - max(x[r, :]))
    for r, c: y[r, c] = e[r, c] / sum(e[r, :])        y[r, c] = e / sum(e)

This is valid when each nest reads, of the others, only its own element, or reduces its own row. A tile then
holds whole rows, so nothing is read twice. Elementwise nests over the same data, such as a fake-quantize and
its mask, are joined in the same way. A result that nothing outside the group reads is never stored.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from quantir.backends.triton.schedule.kernels import NestKernel
from quantir.backends.triton.schedule.lanes import main_load, nest_kernel, stride
from quantir.loops.expr import Expr, Fault, Fold, Guard, Op, Reduce
from quantir.loops.graph import Graph, Statement
from quantir.loops.index import ONE, Index, Var, extent, flatten, substitute, unflatten
from quantir.loops.nests import Nest
from quantir.loops.node import Node, find, rewrite, walk
from quantir.loops.reindex import merge_loops, split_loops
from quantir.loops.tensors import Load, Tensor, tensors_read
from quantir.loops.transforms.accesses import accesses

_LARGEST_GROUP, _WIDEST_ROW, _PARAMETER_OPS = 24, 8192, 16


class _Group:
    """`position` numbers the iterations of a nest that has one for each row and column."""

    def __init__(self, row: Var, column: Var, position: Index, *, whole_rows: bool, transposes: bool) -> None:
        self.members: dict[Tensor, Nest] = {}
        self._row, self._column, self._position = row, column, position
        self._whole_rows, self._transposes = whole_rows, transposes
        self._reads: Counter[Tensor] = Counter()

    @staticmethod
    def of_rows(rows: Index, width: Index) -> _Group:
        row, column = Var(rows), Var(width)
        return _Group(row, column, flatten([row, column]), whole_rows=True, transposes=False)

    @staticmethod
    def shaped_like(nest: Nest) -> _Group:
        """The columns are the last loop. Next comes the loop along which the largest operand lies."""
        loops, values = split_loops(nest.loops, nest.expressions)
        position, tidy = substitute(flatten(nest.loops), values), nest.over(loops, values)
        loops, values = merge_loops(loops, [tidy.place, tidy.expr])
        position, load = substitute(position, values), main_load(substitute(tidy.expr, values))
        *outer, last = loops or [Var(1)]
        across = [var for var in outer if stride(load, var) == 1 and stride(load, last) > 1][-1:]
        outer = [*(var for var in outer if var not in across), *across]
        row = Var(extent(outer))
        position = substitute(position, unflatten(row, outer))
        return _Group(row, last, position, whole_rows=False, transposes=bool(across))

    def admit(self, nest: Nest) -> bool:
        shared = [x for x in nest.reads if x in self.members or (x in self._reads and x.size is not ONE)]
        if self.members and not shared:
            return False
        if extent(nest.loops) is extent([self._row, self._column]):
            cut = nest.over([self._column], unflatten(self._position, nest.loops))
        elif self._whole_rows and extent(nest.loops) is self._row.size:
            cut = nest.over([], unflatten(self._row, nest.loops))
        else:
            return False
        repeated = {load.tensor for load, loops, _ in accesses(cut.expr) if loops}
        if any(self._has_loop(member) for tensor, member in self.members.items() if tensor in repeated):
            return False
        values: dict[Node, Expr] = {member.place: member.expr for member in self.members.values()}
        expr = rewrite(rewrite(cut.expr, self._across_row) if self._whole_rows else cut.expr, values.get)
        if not self.members.keys().isdisjoint(tensors_read(expr)):
            return False
        self.members[nest.place.tensor] = replace(cut, expr=expr)
        self._reads.update(nest.reads)
        return True

    def _has_loop(self, member: Nest) -> bool:
        """A loop would run again in each step of a reduction that it was substituted into."""
        return any(isinstance(x, Reduce | Fold) and x.over != (self._column,) for x in walk(member.expr))

    def _across_row(self, node: Node) -> Node | None:
        """A reduction that every lane of a row would run, as one over the row's own lanes."""
        if (
            isinstance(node, Reduce)
            and extent(node.over) is self._column.size
            and self._column not in node.vars
        ):
            body = substitute(node.body, unflatten(self._column, node.over))
            return Reduce(node.combiner, (self._column,), body, node.initial)
        return node if isinstance(node, Reduce | Fold | Guard) else None

    def kernel(self, readers: Mapping[Tensor, int]) -> NestKernel:
        last = next(reversed(self.members))
        stores = [nest for x, nest in self.members.items() if x is last or self._reads[x] < readers[x]]
        return nest_kernel(stores, self._row, self._column, transposes=self._transposes)


def lone_kernel(nest: Nest) -> NestKernel:
    group = _Group.shaped_like(nest)
    group.admit(nest)
    return group.kernel({})


def group_nests(graph: Graph) -> Graph:
    """Each nest becomes part of a kernel. The other statements stay as they are."""
    graph = _inline_parameters(graph.with_statements(map(_rolled, graph.statements)))
    readers, pending = graph.count_readers(), list(reversed(graph.statements))
    statements: list[Statement] = []
    while pending:
        run = [
            each
            for each in takewhile(_is_nest, reversed(pending[-_LARGEST_GROUP:]))
            if isinstance(each, Nest)
        ]
        if not run:
            statements.append(pending.pop())
            continue
        group = _by_rows(run) or _gather(_Group.shaped_like(run[0]), run)
        pending[-len(run) :] = [nest for nest in reversed(run) if nest.place.tensor not in group.members]
        statements.append(group.kernel(readers))
    return graph.with_statements(statements)


def _is_nest(statement: Statement) -> bool:
    return isinstance(statement, Nest)


def _rolled(statement: Statement) -> Statement:
    if isinstance(statement, Nest) and statement.unrolled:
        return Nest((*statement.loops, *statement.unrolled), statement.place, statement.expr)
    return statement


def _gather(group: _Group, run: Sequence[Nest]) -> _Group:
    """Add the nests that can join, and that need nothing that they would overtake."""
    overtaken: set[Tensor] = set()
    for nest in run:
        if not overtaken.isdisjoint(nest.reads) or not group.admit(nest):
            overtaken.add(nest.place.tensor)
    return group


def _by_rows(run: Sequence[Nest]) -> _Group | None:
    """The first nest with the next one that reduces rows, if they can be joined."""
    for nest in run:
        for reduce in find(Reduce, nest.expr)[:1]:
            width = extent(reduce.over)
            if 1 < (width.static or 0) <= _WIDEST_ROW and stride(main_load(reduce), reduce.over[-1]) == 1:
                group = _gather(_Group.of_rows(extent(nest.loops), width), run)
                is_joined = len(group.members) > 1 and {run[0].place.tensor, nest.place.tensor} <= set(
                    group.members
                )
                return group if is_joined else None
    return None


def _inline_parameters(graph: Graph) -> Graph:
    """A little work on a scale, such as its reciprocal, costs less in each tile than a launch does."""
    readers: dict[Tensor, list[Statement]] = defaultdict(list)
    for statement in graph.statements:
        for tensor in statement.reads:
            readers[tensor].append(statement)
    inlined: dict[Tensor, Nest] = {}
    statements = []
    for each in graph.statements:
        if isinstance(each, Nest):
            each = replace(each, expr=rewrite(each.expr, functools.partial(_element_of, inlined)))
            if (tensor := each.place.tensor) not in graph.outputs and _is_parameter(each, readers[tensor]):
                inlined[tensor] = each
                continue
        statements.append(each)
    return graph.with_statements(statements)


def _is_parameter(nest: Nest, readers: Sequence[Statement]) -> bool:
    size = extent(nest.loops).estimate()
    return (
        sum(var.size is not ONE for var in nest.loops) <= 1
        and all(isinstance(each, Nest) and extent(each.loops).estimate() > size for each in readers)
        and not any(isinstance(node, Reduce | Fold | Fault) for node in walk(nest.expr))
        and len(find(Op, nest.expr)) <= _PARAMETER_OPS
    )


def _element_of(inlined: Mapping[Tensor, Nest], node: Node) -> Expr | None:
    if not isinstance(node, Load) or node.tensor not in inlined:
        return None
    nest, position = inlined[node.tensor], rewrite(node.indices[0], functools.partial(_element_of, inlined))
    return substitute(nest.expr, unflatten(position, nest.loops))
