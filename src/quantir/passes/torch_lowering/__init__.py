"""Lower the torch dialect to linalg on tensors, leaving the quantir ops between them as they are.

torch-mlir decomposes and converts the long tail of ATen ops. The ops that `raise-torch-ops` knows are lowered
as the graph's ops are, because torch-mlir gets some of them wrong and others slow.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.errors import CompilerError
from quantir.ir.context import run_upstream
from quantir.ir.locations import describe
from quantir.ir.rewriting import apply_patterns
from quantir.ir.traversal import name_of, op_names, walk
from quantir.passes.contract import is_graph_or_lowered
from quantir.passes.lowering import graph_ops, lower_ops
from quantir.passes.options import PipelineOptions
from quantir.passes.raise_torch_ops import raise_torch_ops
from quantir.passes.torch_lowering import tm_tensor
from quantir.passes.torch_lowering.diagnosis import unsupported_ops
from quantir.passes.torch_lowering.narrow_types import widen_narrow_types

_STRICT_SHAPES = "torch.assume_strict_symbolic_shapes"
"""Tells torch-mlir that a dynamic size does not broadcast, as every importer guarantees."""

_DECOMPOSE = """func.func(
    torch-reduce-op-variants, canonicalize,
    torch-recompose-complex-ops, torch-decompose-complex-ops, canonicalize
)"""

# torch-backend-to-linalg-on-tensors-backend-pipeline, without its quantization passes and its verifier.
_CONVERT = """
func.func(
    torch-restructure-non-constant-axes, convert-torch-to-tmtensor, canonicalize, convert-torch-to-linalg,
    canonicalize, convert-torch-to-scf, convert-torch-to-arith, convert-torch-to-tensor,
    canonicalize, resolve-shaped-type-result-dims, cse
),
torch-func-backend-type-conversion,
func.func(canonicalize, torch-finalizing-backend-type-conversion)
"""


def _lower_own_ops(module: ir.Module) -> None:
    kept = {op.results[0] for op in graph_ops(module)}  # The hash of an op itself changes with its operands.
    raise_torch_ops(module, PipelineOptions())
    widen_narrow_types(module)
    raise_torch_ops(module, PipelineOptions())
    lower_ops(module, kept)


def _lower(module: ir.Module) -> None:
    for function in walk(module, "func.func"):
        function.attributes[_STRICT_SHAPES] = ir.UnitAttr.get()
    _lower_own_ops(module)
    run_upstream(module, _DECOMPOSE, verify=False)
    _lower_own_ops(module)
    run_upstream(module, _CONVERT, verify=False)
    apply_patterns(module, [tm_tensor.lower_scatter], fold=False)
    for op in walk(module):
        if not is_graph_or_lowered(op):
            raise CompilerError(f"{name_of(op)} is left, from {describe(op.location)}")
    module.operation.verify()


def _lowers(module: ir.Module) -> bool:
    try:
        _lower(module)
    except (ir.MLIRError, CompilerError):
        return False
    return True


def lower_torch(module: ir.Module, options: PipelineOptions) -> None:
    """Lower torch ops to linalg, or raise `UnsupportedError` with all those that cannot be."""
    has_types = any("!torch" in str(function.type) for function in walk(module, "func.func"))
    if not has_types and not any(name.startswith(("torch", "tm_tensor")) for name in op_names(module)):
        return
    before = module.operation.clone(ip=False)
    try:
        _lower(module)
    except (ir.MLIRError, CompilerError) as error:
        if (unsupported := unsupported_ops(before, _lowers)) is not None:
            raise unsupported from error
        raise
