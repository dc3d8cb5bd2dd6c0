"""Deciding what forms a kernel, where IREE's own choice would be wrong or very slow."""

from __future__ import annotations

from itertools import pairwise

from torch_mlir import ir

from quantir.ir import builders
from quantir.ir.serial_loops import update_in_order
from quantir.ir.traversal import name_of, producer, walk
from quantir.ir.types import element_of
from quantir.passes.analysis.structured import Structured

_VIEWS = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.extract_slice")


def _dispatch(op: ir.OpView, *, serial: bool = False) -> None:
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
        if serial:
            with ir.InsertionPoint(region.regions[1].blocks.append()):
                ir.Operation.create("flow.return", [], [builders.index(1)] * 3)


def _dispatch_source(value: ir.Value) -> None:
    """Keep the op that computes `value` out of the kernels that read it."""
    while (view := producer(value, *_VIEWS)) is not None:
        value = view.operands[0]
    if (source := producer(value, "linalg.generic", "linalg.transpose", "linalg.broadcast")) is not None:
        _dispatch(source)


def _start_from_a_copy(loop: ir.OpView) -> None:
    """A loop on a kernel's input would need a temporary. One on a new tensor runs in the output."""
    initial = loop.initArgs[0]
    with ir.InsertionPoint(loop.operation.parent), loop.location:
        sizes = builders.sizes(initial)
    with ir.InsertionPoint(loop), loop.location:
        fresh = builders.empty(sizes, element_of(initial))
        copy = update_in_order(fresh, sizes, lambda _, at: (builders.extract(initial, at), at))
    loop.operands[len(loop.operands) - 1] = copy


def dispatch_serial_loops(function: ir.OpView) -> None:
    """Run each scan or scatter on one thread of the device. IREE would step through it on the host.

    It would also copy a widening op into the loop's kernel, and keep that op's whole result in shared memory.
    """
    for op in list(function.regions[0].blocks[0].operations):
        if name_of(op) == "scf.for" and isinstance(op.results[0].type, ir.ShapedType):
            for reader in walk(op, "tensor.extract"):
                _dispatch_source(reader.operands[0])
            _dispatch_source(op.initArgs[0])
            _dispatch(op, serial=True)
            _start_from_a_copy(op)


def _drop_kept_axes(kernel: Structured) -> None:
    """IREE leaves most of a result unwritten if its map has a constant, as a sum with `keepdim` may."""
    op, maps = kernel.op, list(kernel.maps)
    for position, result in enumerate(op.results, len(kernel.inputs)):
        indices = kernel.indices[position]
        kept = [axis for axis, index in enumerate(indices) if isinstance(index, ir.AffineDimExpr)]
        if len(kept) == len(indices):
            continue
        groups = [range(*ends) for ends in pairwise([0, *kept[1:], len(indices)])] if kept else []
        with ir.InsertionPoint(op), op.location:
            sizes = builders.sizes(op.operands[position])
            op.operands[position] = builders.collapse(op.operands[position], groups)
            uses = list(result.uses)
            result.set_type(op.operands[position].type)
            restored = builders.expand(
                result, [[sizes[axis] for axis in group] for group in groups] or [sizes]
            )
        restored.owner.move_after(op)
        for use in uses:
            use.owner.operands[use.operand_number] = restored
        maps[position] = ir.AffineMap.get(kernel.loop_count, 0, [indices[axis] for axis in kept])
    op.attributes["indexing_maps"] = ir.ArrayAttr.get([*map(ir.AffineMapAttr.get, maps)])


def isolate_reductions(function: ir.OpView) -> None:
    """Keep IREE from fusing anything with a reduction, which for SPIR-V it gets wrong in two ways.

    A fused op that it does not vectorize goes through shared memory, with no barrier before other threads
    read it. And a matmul into which it has folded a transpose extends its signed bytes with zeros.
    """
    for op in list(function.regions[0].blocks[0].operations):
        kernel = Structured.of(op)
        if kernel is not None and kernel.reductions:
            if name_of(op) == "linalg.generic":
                _drop_kept_axes(kernel)
            for position in range(len(kernel.inputs)):
                _dispatch_source(op.operands[position])
            _dispatch(op)
