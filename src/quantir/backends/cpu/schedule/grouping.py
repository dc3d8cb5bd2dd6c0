"""Gathering neighbouring nests that work row by row into one kernel, as in a softmax or a layer norm.

    for r: m[r] = max(x[r, :])                       for r:
    for r: e[r, :] = exp(x[r, :] - m[r])     ->          m = max(x[r, :]); e[:] = exp(x[r, :] - m)
    for r: y[r, :] = e[r, :] / sum(e[r, :])              y[r, :] = e[:] / sum(e[:])

This is valid when each nest reads, of the others, only its own row. What nothing outside the group reads
shrinks to one row of scratch. Nests too small to share out count as one row, and so also run as one kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, deque
from collections.abc import Callable, Mapping

from quantir.backends.cpu.legalize.rewrites import legalize
from quantir.backends.cpu.schedule import nests
from quantir.backends.cpu.schedule.routines import routine_kernel
from quantir.loops.graph import Compound, Graph, Move, Scalar, Statement
from quantir.loops.index import ONE, Index, Var, extent, flatten, is_within, substitute, unflatten
from quantir.loops.nests import LoopKernel, Nest, TiledNest
from quantir.loops.node import Node, rewrite
from quantir.loops.routines import Routine
from quantir.loops.tensors import Load, Tensor
from quantir.loops.transforms.accesses import guarded_loads
from quantir.runtime.targets import Target

_LARGEST_GROUP = 12

_FEWEST_ROWS = 8
"""To share out. Fixed, since a cut decides the order of a float sum, which no thread count may change."""

_LONGEST_UNROLLED_ROW = 2**14
"""The passes of a short Fourier transform gain from staying in the cache. Winograd's images would not fit."""

_LARGEST_UNSHARED = 2**16
"""A nest that stores more elements than this is worth sharing out, with no need to work out its cost."""

_LOOKAHEAD = 4
"""How many statements a nest may move up to join a group."""


class _Member:
    """A nest. `depths` maps each number of rows it can be cut into to the loops that make them."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.tensor, self.reads, self.nest = nest.place.tensor, set(nest.reads), nests.prepare(nest, target)
        depths = filter(self._has_rows, range(len(self.nest.loops) + 1))
        self.depths = {extent(self.nest.loops[:depth]): depth for depth in depths}
        self._target = target
        self._costs: dict[Index, float] = {}

    @functools.cached_property
    def loads(self) -> list[tuple[Load, dict[Var, Index]]]:
        return list(guarded_loads(self.nest.expr))

    def _has_rows(self, depth: int) -> bool:
        """Whether the outer loops cut memory into runs. An unrolled loop may lie outside them there."""
        nest = self.nest
        if not nest.unrolled or not depth:
            return True
        size = extent(nest.loops[depth:] + nest.unrolled)
        offset = nest.place.indices[0] - flatten(nest.loops[:depth]) * size
        return size.estimate() <= _LONGEST_UNROLLED_ROW and is_within(offset, size)

    def row_size(self, rows: Index) -> Index:
        return extent(self.nest.loops[self.depths[rows] :] + self.nest.unrolled)

    def cut(self, row: Var) -> Nest:
        """The work in one row."""
        loops, depth = self.nest.loops, self.depths[row.size]
        return self.nest.over(list(loops[depth:]), unflatten(row, loops[:depth]))

    def cost(self, rows: Index = ONE) -> float:
        """Cutting a loop that was vectorized into rows makes it scalar, so the cost depends on the cut."""
        if rows not in self._costs:
            self._costs[rows] = nests.vectorize(self.cut(Var(rows)), self._target)[1] * rows.estimate()
        return self._costs[rows]


class _Group:
    def __init__(self, first: _Member, threads: int) -> None:
        self.members: dict[Tensor, _Member] = {first.tensor: first}
        self._row_counts, self._threads = list(first.depths), threads

    def admit(self, member: _Member) -> bool:
        """Add `member`, if some way to cut the group into rows stays valid and worthwhile with it."""
        counts = [rows for rows in self._row_counts if rows in member.depths]
        counts = [
            rows for rows in counts if self._is_valid(member, rows) and self._is_worthwhile(member, rows)
        ]
        if counts:
            self.members[member.tensor], self._row_counts = member, counts
        return bool(counts)

    def _is_valid(self, member: _Member, rows: Index) -> bool:
        row = flatten(member.nest.loops[: member.depths[rows]])

        def stays_in_row(load: Load, ranges: Mapping[Var, Index]) -> bool:
            size = self.members[load.tensor].row_size(rows)
            return is_within(substitute(load.indices[0] - row * size, ranges), size)

        return rows is ONE or all(
            stays_in_row(load, ranges) for load, ranges in member.loads if load.tensor in self.members
        )

    def _is_worthwhile(self, member: _Member, rows: Index) -> bool:
        everyone = [*self.members.values(), member]
        if rows is ONE:
            tensors = (tensor for each in everyone for tensor in (each.tensor, *each.reads))
            return (
                all(tensor.size.static is not None for tensor in tensors)
                and all(each.tensor.size.estimate() < _LARGEST_UNSHARED for each in everyone)
                and sum(each.cost() for each in everyone) < 2 * nests.TASK_COST
            )
        touched = {tensor for each in self.members.values() for tensor in (each.tensor, *each.reads)}
        shares_data = any(tensor.size.estimate() >= rows.estimate() for tensor in member.reads & touched)
        parallel = rows.estimate() >= _FEWEST_ROWS
        return shares_data and parallel and sum(each.cost(rows) - 1.25 * each.cost() for each in everyone) < 0

    def kernel(self, readers: Mapping[Tensor, int], target: Target) -> LoopKernel:
        members = list(self.members.values())
        if len(members) == 1:
            return nests.single_kernel(members[0].nest, target, self._threads)
        row, inside = Var(self._row_counts[-1]), Counter(tensor for each in members for tensor in each.reads)
        scratch = {
            tensor: Tensor((member.row_size(row.size),), tensor.dtype)
            for tensor, member in self.members.items()
            if inside[tensor] == readers[tensor]
        }

        def shrink(load: Node) -> Load | None:
            if isinstance(load, Load) and (local := scratch.get(load.tensor)):
                return local[(rewrite(load.indices[0], shrink) - local.size * row,)]
            return None

        cuts = [member.cut(row) for member in members]
        cuts = [Nest(x.loops, rewrite(x.place, shrink), rewrite(x.expr, shrink), x.unrolled) for x in cuts]
        return LoopKernel(
            max(members, key=_Member.cost).tensor.node,
            row,
            tuple(nests.vectorize(cut, target)[0] for cut in cuts),
            tuple(scratch.values()),
            nests.rows_per_task(row, sum(member.cost() for member in members), self._threads),
        )


def form_kernels(graph: Graph, target: Target, threads: int) -> Graph:
    readers = graph.count_readers()
    member_for = functools.cache(lambda nest: _Member(nest, target))
    pending = deque(graph.statements)
    kernels: list[Statement] = []
    while pending:
        match statement := pending.popleft():
            case Compound() | Move():
                kernels.append(statement)
            case Scalar():
                kernels.append(dataclasses.replace(statement, expr=legalize(statement.expr, target)))
            case Routine():
                kernels.append(routine_kernel(statement, target, threads))
            case TiledNest():
                kernels.append(nests.tiled_kernel(statement, target))
            case Nest():
                group = _Group(member_for(statement), threads)
                _gather(group, pending, member_for)
                kernels.append(group.kernel(readers, target))
    return graph.with_statements(kernels)


def _gather(group: _Group, pending: deque[Statement], member_for: Callable[[Statement], _Member]) -> None:
    """Move into `group` the next nests that can join it, and need nothing that they would overtake."""
    overtaken: list[Statement] = []
    while pending and len(overtaken) < _LOOKAHEAD and len(group.members) < _LARGEST_GROUP:
        if not isinstance(nest := pending[0], Nest | TiledNest):
            break
        pending.popleft()
        unwritten = {tensor for each in overtaken for tensor in each.writes}
        is_stuck = isinstance(nest, TiledNest) or not unwritten.isdisjoint(nest.reads)
        if is_stuck or not group.admit(member_for(nest)):
            overtaken.append(nest)
    pending.extendleft(reversed(overtaken))
