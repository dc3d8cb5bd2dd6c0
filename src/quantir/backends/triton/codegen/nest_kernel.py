"""Writing a kernel that computes a tile of rows and columns without matrix instructions."""

from __future__ import annotations

from quantir.backends.triton.codegen.emitter import Emitter, is_wide
from quantir.backends.triton.codegen.reductions import Reductions
from quantir.backends.triton.codegen.source import KernelSource
from quantir.backends.triton.schedule.kernels import NestKernel
from quantir.loops.expr import Reduce
from quantir.loops.index import Var
from quantir.loops.node import find
from quantir.runtime.triton.code import BLOCKS, KernelCode


def count_blocks(emit: Emitter, var: Var, block: str) -> str:
    return f"(({emit.text(var.size)} + {block} - 1) // {block})"


def program_number(source: KernelSource, *loops: Var) -> str:
    """In 64 bits where a multiple of it may need them."""
    return source.let("tl.program_id(0)" + ".to(tl.int64)" * any(map(is_wide, loops)), "program")


def write_nest_kernel(source: KernelSource, kernel: NestKernel) -> KernelCode:
    axes = [block for block in BLOCKS if any(tile.blocks[block] > 1 for tile in kernel.tiles)]
    emit = Emitter(source, kernel.tiles, axes)
    emit.special.append(Reductions(emit))
    number = program_number(source, kernel.row, kernel.column)
    if emit.is_one_step(kernel.column, "COLUMNS"):
        row, column = f"{number} * ROWS", "0"
    elif emit.is_one_step(kernel.row, "ROWS"):
        row, column = "0", f"{number} * COLUMNS"
    else:
        across = source.let(count_blocks(emit, kernel.column, "COLUMNS"), "across")
        row, column = f"{number} // {across} * ROWS", f"{number} % {across} * COLUMNS"
    emit.spread(kernel.row, row, "ROWS")
    emit.spread(kernel.column, column, "COLUMNS")
    reductions = find(Reduce, *kernel.expressions)
    for reduce in reductions:
        if reduce.over == (kernel.column,):  # Now, before a guard on one lane could mask the others.
            emit.value(reduce)
    for nest in kernel.nests:
        emit.store(nest.place, nest.expr)
    return source.finish("reduce" if reductions else "map", kernel.tiles)
