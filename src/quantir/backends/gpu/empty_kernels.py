"""IREE cannot compile a kernel that binds a tensor whose static size is 0, so no kernel is left to."""

from __future__ import annotations

from torch_mlir import ir

from quantir.backends.gpu.structured import Structured, kernels
from quantir.ir import builders
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import walk
from quantir.ir.types import shape_of


def drop_empty_kernels(function: ir.OpView) -> bool:
    """Drop the kernels with no iterations and the reads of empty tensors, and say whether there was any.

    Such a read either never runs or is out of range, which `guard_indices` has seen to.
    """
    idle = [kernel.op for kernel in kernels(function) if 0 in kernel.extents]
    for op in idle:
        replace_op(op, lambda op: Structured(op).inits)
    reads = [op for op in walk(function, "tensor.extract") if 0 in shape_of(op.operands[0])]
    for op in reads:
        replace_op(op, lambda op: [builders.scalar(0, op.result.type)])
    return bool(idle or reads)
