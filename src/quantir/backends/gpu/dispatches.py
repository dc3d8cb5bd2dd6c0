"""Deciding what forms a kernel, where IREE's own choice would be wrong or very slow."""

from __future__ import annotations

import math
from itertools import count

from torch_mlir import ir

from quantir.backends.gpu.long_loops import LoopLimit
from quantir.backends.gpu.nests import is_tensor_loop, view_chain
from quantir.backends.gpu.scalars import DEQUANTIZES
from quantir.backends.gpu.serial_kernels import carry_bools_as_bytes, dispatch_serial_loop, start_from_copies
from quantir.backends.gpu.structured import Structured, host_ops, kernels
from quantir.ir import builders
from quantir.ir.rewriting import replace_op
from quantir.ir.scalars import multiply
from quantir.ir.traversal import name_of, producer, terminator, walk
from quantir.ir.types import element_of, shape_of
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.analysis.parameters import runs

_THREADS = 32
_VECTOR = 4
_TILE = 8
"""The most rows and columns for a thread. On Mesa, 16 by 4 took nearly twice as long for int8 weights."""

_MOST_SHARED_STEPS = 2048
_FUSED_SOURCES = ("linalg.generic", "linalg.transpose", "linalg.broadcast", "linalg.fill")


def _dispatch(op: ir.OpView) -> None:
    """Make `op`, whose last operands have the sizes of its results, a kernel of its own."""
    with ir.InsertionPoint(op), op.location:
        inits = list(op.operands)[-len(op.results) :]
        dynamic = [size for init in inits for size in builders.sizes(init) if not isinstance(size, int)]
        segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(dynamic), 0])}
        region = ir.Operation.create("flow.dispatch.region", op.results.types, dynamic, segments, regions=2)
        for old, new in zip(op.results, region.results, strict=True):
            old.replace_all_uses_with(new)
        with ir.InsertionPoint(region.regions[0].blocks.append()):
            op.operation.move_before(ir.Operation.create("flow.return", [], list(op.results)))


def _keep_axes(kernel: Structured, position: int, kept: list[int]) -> list[range]:
    """Collapse an operand to its `kept` axes, when each other has one element. Returns the merged groups."""
    indices = kernel.indices[position]
    groups = runs(kept, len(indices)) if kept else []
    collapsed = builders.collapse(kernel.operands[position], groups)
    kernel.set_access(position, collapsed, [indices[axis] for axis in kept])
    return groups


def drop_broadcast_axes(kernel: Structured) -> None:
    """Beside a transposed input, IREE takes a constant in a map for a loop's number, and may crash.

    It drops such axes itself first, but not in the kernels that are formed here.
    """
    for position, value in enumerate(kernel.inputs):
        indices = kernel.indices[position]
        kept = [
            axis
            for axis, index in enumerate(indices)
            if not isinstance(index, ir.AffineConstantExpr) or shape_of(value)[axis] != 1
        ]
        if len(kept) < len(indices):
            with ir.InsertionPoint(kernel.op), kernel.op.location:
                _keep_axes(kernel, position, kept)


def inline_uniform_inputs(function: ir.OpView) -> None:
    """Put each input that is one constant into its kernel's body, so that `max(x, 0)` and the like fold.

    Not in a reduction: for ROCm, IREE cannot distribute a contraction that no longer reads an operand.
    """
    for kernel in map(Structured, walk(function, "linalg.generic")):
        for value, argument in zip(kernel.inputs, kernel.body.arguments, strict=False):
            if not kernel.reductions and (number := uniform_value(value)) is not None:
                with ir.InsertionPoint(kernel.op), kernel.op.location:
                    argument.replace_all_uses_with(builders.scalar(number.item(), argument.type))


def _copied_input(op: ir.OpView) -> list[ir.Value] | None:
    kernel = Structured(op)
    for value, argument, indices in zip(kernel.inputs, kernel.body.arguments, kernel.indices, strict=False):
        if list(terminator(op).operands) == [argument] and indices == kernel.indices[-1]:
            return [value] if value.type == op.result.type and not kernel.reductions else None
    return None


def drop_copies(function: ir.OpView) -> None:
    """IREE folds one away inside a kernel that is formed here, and cannot compile what is left."""
    for op in walk(function, "linalg.generic"):
        replace_op(op, _copied_input)


def _dispatch_sources(kernel: Structured) -> None:
    """Keep the ops that compute the inputs of `kernel` out of the kernels that read them."""
    for position in range(len(kernel.inputs)):
        *_, value = view_chain(kernel.op.operands[position])
        if (source := producer(value, *_FUSED_SOURCES)) is not None:
            if name_of(source) == "linalg.generic":
                drop_broadcast_axes(Structured(source))
            elif name_of(source) == "linalg.transpose":  # IREE would copy a widening op in, with no barrier.
                _dispatch_sources(Structured(source))
            _dispatch(source)


def dispatch_serial_loops(function: ir.OpView, limit: LoopLimit | None, zero: ir.Value) -> None:
    """Run each scan or scatter on one thread of the device."""
    zeros = (multiply(zero, odd) for odd in count(3, 2))
    for op in filter(is_tensor_loop, host_ops(function)):
        carry_bools_as_bytes(op)
        start_from_copies(op, zeros)
        dispatch_serial_loop(op, limit.serial_pieces(op) if limit else [], function.operation.block)


def is_wide_reduction(kernel: Structured) -> bool:
    return bool(kernel.reductions) and element_of(kernel.inits[0]).width == 64


def isolate_reduced_operands(function: ir.OpView) -> None:
    """Keep IREE from copying a widening op into two kinds of reduction, for CUDA and ROCm.

    For one result, it keeps the op's whole tensor in shared memory. In 64 bits, compiling may never end.
    """
    for kernel in kernels(function):
        if is_wide_reduction(kernel) or (kernel.reductions and set(shape_of(kernel.inits[0])) <= {1}):
            _dispatch_sources(kernel)


def _drop_kept_axes(kernel: Structured) -> None:
    """IREE leaves most of a result unwritten if its map has a constant, as a sum with `keepdim` may."""
    op = kernel.op
    for position, result in enumerate(op.results, len(kernel.inputs)):
        indices = kernel.indices[position]
        kept = [axis for axis, index in enumerate(indices) if isinstance(index, ir.AffineDimExpr)]
        if len(kept) == len(indices):
            continue
        with ir.InsertionPoint(op), op.location:
            sizes = builders.sizes(op.operands[position])
            groups = _keep_axes(kernel, position, kept)
            result.set_type(op.operands[position].type)
            restored = builders.expand(
                result, [[sizes[axis] for axis in group] for group in groups] or [sizes]
            )
        restored.owner.move_after(op)
        result.replace_all_uses_except(restored, restored.owner.operation)


def _set_tiles(op: ir.OpView, pipeline: str, tiles: list[list[int]], threads: int) -> None:
    """`tiles` has the loops' sizes for a workgroup, for a thread, and perhaps for one step of the sum."""
    op.attributes["compilation_info"] = ir.Attribute.parse(
        "#iree_codegen.compilation_info<"
        f"lowering_config = #iree_codegen.lowering_config<tile_sizes = {tiles}>, "
        "translation_info = #iree_codegen.translation_info<"
        f"pipeline = #iree_gpu.spirv_pipeline<{pipeline}> workgroup_size = [{threads}, 1, 1]>>"
    )


def _give_each_result_a_thread(op: ir.OpView) -> None:
    """IREE may spread only the last three parallel loops of a reduction, and run the rest on each thread."""
    kernel = Structured(op)
    parallel = [loop for loop, n in enumerate(kernel.extents) if n != 1 and loop not in kernel.reductions]
    serial = [kernel.extents[loop] for loop in (*parallel[:-3], *kernel.reductions)]
    steps = math.prod(math.inf if extent is None else extent for extent in serial)
    if len(parallel) <= 3 or steps <= _MOST_SHARED_STEPS:
        return
    workgroup = [*(int(loop not in kernel.reductions) for loop in range(parallel[-1])), _THREADS]
    thread = [*[0] * parallel[-1], 1]
    _set_tiles(op, "BaseDistribute", [workgroup, thread], _THREADS)


def _give_each_thread_a_tile(op: ir.OpView) -> None:
    """IREE tiles only a plain matmul. In one that dequantizes, it would compute the weight for each row."""
    kernel = Structured(op)
    kept, summed = kernel.extents[: kernel.reductions[0]], kernel.extents[kernel.reductions[0] :]
    if not kept:
        return
    *outer, columns = kept
    if columns is None or columns % _VECTOR or summed[-1] is None:
        ones = [1] * len(outer)
        _set_tiles(op, "BaseDistribute", [[*ones, _THREADS], [*ones, 1]], _THREADS)
        return
    width = _TILE if columns % (_TILE * _THREADS) == 0 else _VECTOR
    threads = math.gcd(columns // width, _THREADS)
    rows: list[int] = []
    for extent in reversed(outer):
        rows.insert(0, math.gcd(extent or 1, _TILE // math.prod(rows)))
    steps = [*[0] * len(kept), *[1] * (len(summed) - 1), math.gcd(summed[-1], _VECTOR)]
    _set_tiles(op, "BaseVectorize", [[*rows, width * threads], [*rows, width], steps], threads)


def isolate_reductions(function: ir.OpView, limit: LoopLimit | None) -> None:
    """Keep IREE from fusing anything with a reduction, which for SPIR-V it gets wrong in two ways.

    A fused op that it does not vectorize goes through shared memory, with no barrier before other threads
    read it. And a matmul into which it has folded a transpose extends its signed bytes with zeros.
    """
    for kernel in kernels(function):
        op = kernel.op
        if kernel.reductions:
            if name_of(op) == "linalg.generic":
                _drop_kept_axes(kernel)
            _dispatch_sources(kernel)
        pieces = limit.cut_kernel(op) if limit else [op]
        for piece in pieces if kernel.reductions else []:
            if DEQUANTIZES in piece.attributes:
                _give_each_thread_a_tile(piece)
            else:
                _give_each_result_a_thread(piece)
            _dispatch(piece)
