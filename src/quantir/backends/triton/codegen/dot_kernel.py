"""Writing a kernel on matrix instructions: a loop that makes a tile of sums, and then its epilogue.

A convolution is an implicit GEMM: its windows are only in the addresses that the left side is loaded from.
"""

from __future__ import annotations

from functools import partial

from quantir.backends.triton.codegen.attention import write_attention
from quantir.backends.triton.codegen.emitter import Emitter, Lanes, Value, lanes_of
from quantir.backends.triton.codegen.nest_kernel import count_blocks, program_number
from quantir.backends.triton.codegen.products import multiply, operand
from quantir.backends.triton.codegen.reductions import Reductions, add_compensated
from quantir.backends.triton.codegen.source import KernelSource
from quantir.backends.triton.contractions.attention import FusedAttention
from quantir.backends.triton.contractions.dot import Dot
from quantir.backends.triton.schedule.kernels import DotKernel
from quantir.loops.expr import I64, Expr, const
from quantir.loops.index import ONE, Var, extent, substitute, unflatten
from quantir.loops.nests import TiledContraction
from quantir.loops.node import Node
from quantir.loops.tensors import Load
from quantir.runtime.triton.code import KernelCode
from quantir.runtime.triton.targets import TritonTarget

_BAND = 8
"""Programs go down this many tiles and then across, so that those that run together share operands in L2."""


def write_dot_kernel(source: KernelSource, kernel: DotKernel, target: TritonTarget) -> KernelCode:
    emit, lead = Emitter(source, kernel.tiles, ["ROWS", "COLUMNS"]), kernel.contractions[0]
    contractions = {each.sums: each for each in kernel.contractions}
    first_row = _place_tile(emit, lead)
    tile = lanes_of(map(emit.value, (lead.row, lead.column)))

    def sums(node: Node) -> Value | None:
        if not isinstance(node, Load) or not (contraction := contractions.get(node.tensor)):
            return None
        batch, guards = emit.value(node.indices[0]), emit.guards
        with emit.scope():
            emit.bind(contraction.batch, batch)
            emit.guards = []
            if isinstance(contraction, FusedAttention):
                total = write_attention(emit, contraction, first_row, target)
            else:
                assert isinstance(contraction, Dot)
                total = _write_dot(emit, contraction, tile, target)
            emit.guards = guards
        return total

    emit.special += [sums, Reductions(emit, tile, compensates=False)]
    if not lead.all_batches:  # So that none of the epilogue's values is live in the main loop.
        for each in kernel.contractions:
            emit.value(each.sums[lead.loops])
    emit.store(kernel.epilogue.place, kernel.epilogue.expr)
    return source.finish("attention" if lead.matmuls else "dot", kernel.tiles)


def _place_tile(emit: Emitter, lead: TiledContraction) -> str:
    """Bind the contraction's loops to this program's tile, and give its first row."""
    let, number = emit.source.let, program_number(emit.source, *lead.loops)
    down, across = (let(count_blocks(emit, *pair)) for pair in ((lead.row, "ROWS"), (lead.column, "COLUMNS")))
    if not lead.all_batches and lead.batch.size is not ONE:
        emit.spread(lead.batch, f"{number} // ({down} * {across})", "")
        number = let(f"{number} % ({down} * {across})")
    top = let(f"{number} // ({_BAND} * {across}) * {_BAND}")
    height, within = let(f"tl.minimum({down} - {top}, {_BAND})"), let(f"{number} % ({_BAND} * {across})")
    first_row = let(f"({top} + {within} % {height}) * ROWS")
    emit.spread(lead.row, first_row, "ROWS")
    emit.spread(lead.column, f"{within} // {height} * COLUMNS", "COLUMNS")
    return first_row


def _write_dot(emit: Emitter, dot: Dot, tile: frozenset[Lanes], target: TritonTarget) -> Value:
    """All summed loops are one loop, which Triton can then pipeline."""
    *outer, inner = dot.k
    zero, source, taps = const(0, dot.sums.dtype), emit.source, Var(extent(outer))
    total = emit.filled(zero, tile)
    lost = emit.filled(zero, tile) if dot.is_compensated else None
    chunks, step = source.let(count_blocks(emit, inner, "DEPTH"), "chunks"), source.fresh("j")
    start = f"{step} % {chunks} * DEPTH" if outer else f"{step} * DEPTH"

    def side(element: Expr, kept: Var, axis: int, float8: str) -> str:
        with emit.scope():
            summed = emit.spread(inner, start, "DEPTH", axis)
            return operand(
                emit, substitute(element, unflatten(taps, outer)), summed, emit.value(kept), float8
            ).text

    steps = f"{emit.text(taps.size)} * {chunks}"
    with emit.block(f"for {step} in tl.range({steps}, loop_unroll_factor={dot.unrolling(target)})"):
        if outer:
            emit.spread(taps, f"{step} // {chunks}", "")
        types = dot.float8 or ("", "")
        a, b = side(dot.lhs, dot.row, 1, types[0]), side(dot.rhs, dot.column, 0, types[1])
        product = partial(multiply, a, b, dtype=dot.lhs.dtype, target=target, float8=dot.float8)
        if lost:
            add_compensated(emit, total, lost, product(None))
        elif dot.sums.dtype == I64:
            source.line(f"{total.text} += {product(None)}.to(tl.int64)")
        else:
            source.line(f"{total.text} = {product(total.text)}")
    return total
