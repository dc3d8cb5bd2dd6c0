"""Running totals, and the compaction that is built on them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from quantir.graph.ordering import ArgScan
from quantir.graph.reductions import Scan
from quantir.graph.selection import NonZero
from quantir.loops.combiners import identity
from quantir.loops.expr import (
    BOOL,
    F64,
    I32,
    I64,
    DType,
    Expr,
    apply,
    at_least,
    const,
    is_float,
    least,
    select,
)
from quantir.loops.index import ONE, ZERO, Index, Indexable, delinearize, index, product
from quantir.loops.reader.routines.writer import as_index, below, counted, routine
from quantir.loops.reader.state import Reader
from quantir.loops.tensors import Load, Tensor

_FEWEST_COLUMNS, _COLUMNS = 8, 8192
"""How many scans along an outer axis go side by side, in vectors."""

_RUN = 16
"""Reading and writing take turns after this many columns, so that memory does both at once."""

_BLOCK = 2048
"""How many elements of a mask make one row."""

# For floats, integers and booleans.
_COMBINERS = {
    "add": ("addf", "addi", "addi"),
    "multiply": ("mulf", "muli", "muli"),
    "maximum": ("maximumf", "maxsi", "ori"),
    "minimum": ("minimumf", "minsi", "andi"),
}


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    low, high = apply("arith.minimumf", a, b), apply("arith.maximumf", a, b)
    distance = select(low.compare("oeq", high), low.like(0), low - high)  # Equal infinities are 0 apart.
    return high + apply("math.log1p", apply("math.exp", distance))


def _step(function: str, dtype: DType) -> tuple[Expr, Callable[[Expr, Expr], Expr]]:
    """The total of no elements, and the function from an element and the total before it to the next."""
    if function == "log_add_exp":
        return const(-math.inf, F64), _log_add_exp
    name = f"arith.{_COMBINERS[function][0 if is_float(dtype) else 2 if dtype == BOOL else 1]}"
    rounds = name in ("arith.addf", "arith.mulf") or dtype.itemsize < 4
    return identity(name, F64 if is_float(dtype) and rounds else dtype), partial(apply, name)


def scan(reader: Reader, op: Scan, x: Tensor) -> Tensor:
    before, size, after = x.shape[: op.axis], x.shape[op.axis], x.shape[op.axis + 1 :]
    result, (start, combine) = Tensor(x.shape, x.dtype, reader.node), _step(op.function, x.dtype)
    columns = product(after)
    room = index(min(columns.static or _COLUMNS, _COLUMNS))
    room = room if room.estimate() >= _FEWEST_COLUMNS else ONE
    rows = [*before, columns.ceil_div(room)]
    with routine(reader, product(rows), size * (4 + room.estimate() // 2)) as r:
        *outer, block = delinearize(r.row, rows)
        totals, width = (
            r.array(room, start.dtype),
            room if room is ONE else least(room, columns - block * room),
        )
        r.fill(width, lambda j: (totals[(j,)], start))

        def step(i: Index, first: Index, count: Indexable) -> None:
            def at(tensor: Tensor, j: Index) -> Load:
                return tensor[[*outer, i, *delinearize(block * room + first + j, after)]]

            def total(j: Index) -> Load:
                return totals[(first + j,)]

            r.fill(count, lambda j: (total(j), combine(at(x, j).to(start.dtype), total(j))))
            r.fill(count, lambda j: (at(result, j), total(j).to(x.dtype)))

        with r.loop(size) as i:
            if room.estimate() >= _RUN:
                with r.loop(width // _RUN) as run:
                    step(i, run * _RUN, _RUN)
            if width % _RUN is not ZERO:
                step(i, width - width % _RUN, width % _RUN)
    return result


def arg_scan(reader: Reader, op: ArgScan, x: Tensor) -> Tensor:
    result, others = Tensor(x.shape, I64, reader.node), [*x.shape[: op.axis], *x.shape[op.axis + 1 :]]
    kind = "o" if is_float(x.dtype) else "u" if op.unsigned or x.dtype == BOOL else "s"
    relation = "ge" if op.function == "maximum" else "le"
    with routine(reader, product(others), x.shape[op.axis] * 8) as r:
        row = delinearize(r.row, others)
        best, position = r.let(const(0, x.dtype)), r.counter(0)

        def at(tensor: Tensor, i: Index) -> Load:
            return tensor[[*row[: op.axis], i, *row[op.axis :]]]

        with r.when(below(0, x.shape[op.axis])):
            r.store(best, at(x, ZERO))
        with r.loop(x.shape[op.axis]) as i:
            value = r.let(at(x, i))
            wins = may_win = value.compare(kind + relation, best)
            if is_float(x.dtype):  # The second test is seldom reached.
                may_win, wins = value.compare("u" + relation, best), wins | value.compare("uno", value)
            with r.when(may_win), r.when(wins):
                r.store(best, value)
                r.store(position, i)
            r.store(at(result, i), position)
    return result


def nonzero(reader: Reader, op: NonZero, mask: Tensor, count: Tensor) -> Tensor:
    """Count each block of the mask. The running total then tells each block where to write."""
    size, blocks = mask.size, mask.size.ceil_div(_BLOCK)
    counts = Tensor((blocks,), I64, reader.node)
    with routine(reader, blocks, _BLOCK // 8) as r:
        first = r.row * _BLOCK
        found = r.reduce(
            "arith.addi", least(size - first, _BLOCK), lambda i: mask[(first + i,)].cast("extui", I32)
        )
        r.store(counts[(r.row,)], as_index(found))
    ends = counts if blocks is ONE else scan(reader, Scan("add", 0), counts)
    result = Tensor((counted(reader, op.shape[0], count),), I64, reader.node)
    with routine(reader, blocks, _BLOCK * 4) as r:
        end = r.counter(as_index(ends[(r.row,)]))
        at, slot = r.counter(r.row * _BLOCK), r.counter(end - as_index(counts[(r.row,)]))
        fits = at_least(result.size, end)
        with r.checked(fits, "its count is too small."), r.while_(below(slot, end) & below(at, size)):
            r.store(result[(slot,)], at)  # The next position overwrites this one, unless it is chosen.
            r.store(slot, slot + as_index(mask[(at,)]))
            r.store(at, at + 1)
    return result
