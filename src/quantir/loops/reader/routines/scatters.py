"""Reading a nest of `scf.for` that ends in one `tensor.insert` into the tensor that it carries.

A loop is independent if its counter is the index on some axis in every access of that tensor. The first such
loops become the routine's rows, and the last ones a nest that can be vectorized. The rest keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from quantir.loops.expr import I64, Expr, Fault, at_least, guard, index_of, value_of, within
from quantir.loops.index import ONE, Index, Var, extent, product, unflatten
from quantir.loops.nests import Instruction, Nest
from quantir.loops.node import find, rewrite
from quantir.loops.reader.state import Reader
from quantir.loops.reader.views import in_bounds, out_of_range
from quantir.loops.routines import COPIES_PER_INSTRUCTION, For, Routine
from quantir.loops.tensors import Load, Tensor

_UPDATE_COST = 4


def scatter(reader: Reader, initial: Tensor, loops: Sequence[Var], place: Load, value: Expr) -> None:
    """Add the routine that copies `initial`, and then stores `value` at `place` for each value of `loops`."""
    result = place.tensor
    accesses = [load.indices for load in find(Load, place, value) if load.tensor is result]
    owned = {
        axis: var
        for axis in range(len(result.shape))
        for var in loops
        if all(indices[axis].atom is var for indices in accesses)
    }

    def is_row(axis: int) -> bool:
        size = loops[axis].size
        return size is result.shape[axis] and (size is ONE or owned.get(axis) is loops[axis])

    rows = len([*takewhile(is_row, range(min(len(loops), len(result.shape))))])
    inner = [*takewhile(lambda var: var.size is ONE or var in owned.values(), loops[rows:][::-1])][::-1]
    row, axes = Var(extent(loops[:rows])), [Var(size) for size in result.shape[rows:]]
    column = owned.get(len(result.shape) - 1)
    if column is not None and column in inner and axes and column.size is axes[-1].size:
        axes[-1] = column
    values, everywhere = unflatten(row, loops[:rows]), [*loops[:rows], *axes]
    checked = _checked(reader, place, owned, extent(loops))
    unchecked = guard(in_bounds(result, place.indices), place, out_of_range(reader, result))
    value = rewrite(value, lambda node: checked if node is unchecked else None)
    updates: Instruction = Nest((), checked, value).over(inner, values)
    for var in reversed(loops[rows : len(loops) - len(inner)]):
        updates = For((updates,), var)
    copy = Nest((), result[everywhere], initial[everywhere]).over(axes, values)
    cost = extent(loops[rows:]) * _UPDATE_COST + product(result.shape[rows:]) // COPIES_PER_INSTRUCTION
    reader.statements.append(
        Routine(reader.node, row, (copy, updates), (), cost, column if column in axes else None)
    )


def _checked(reader: Reader, place: Load, owned: dict[int, Var], count: Index) -> Load:
    """A bad index becomes 0. That is harmless, since the call fails."""
    tensor = place.tensor
    fault, indices = Fault(out_of_range(reader, tensor).message, I64), []
    for axis, (at, size) in enumerate(zip(place.indices, tensor.shape, strict=True)):
        needed = owned[axis].size if axis in owned else ONE
        reader.check(at_least(0, count) | at_least(size, needed), "an index is out of range.")
        indices.append(at if axis in owned else index_of(guard(within(at, size), value_of(at), fault)))
    return tensor[indices]
