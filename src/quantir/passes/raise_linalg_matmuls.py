"""Turn the matmuls that torch-mlir's own decompositions make into quantir ops.

    %zeros = linalg.fill ins(%zero)                          %y = quantir.matmul %a, %b
    %y = linalg.batch_matmul ins(%a, %b) outs(%zeros)   =>

Einsum and attention arrive this way. A product with a transposed matrix reads that matrix as it is, so that a
tied weight is not stored a second time.
"""

from __future__ import annotations

from torch_mlir import ir
from torch_mlir.dialects import linalg

from quantir import dialects
from quantir.dialects.emitter import IrBuilder
from quantir.graph.contractions import Matmul, matmul
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.options import PipelineOptions

_LOOPS = {
    "linalg.dot": [(0,), (0,), ()],
    "linalg.matvec": [(0, 1), (1,), (0,)],
    "linalg.vecmat": [(1,), (1, 0), (0,)],
    "linalg.matmul": [(0, 2), (2, 1), (0, 1)],
    "linalg.batch_matmul": [(0, 1, 3), (0, 3, 2), (0, 1, 2)],
}
"""The loops that index each operand of a named matmul, unless the op overrides them."""


@replacement(*_LOOPS)
def raise_named_matmul(op: ir.OpView) -> list[ir.Value] | Declined:
    maps = [each.value.results for each in linalg.get_indexing_maps(op.operation)]
    if [tuple(getattr(index, "position", None) for index in each) for each in maps] != _LOOPS[name_of(op)]:
        return Declined("the op has indexing maps of its own")
    lhs, rhs, init = op.operands
    if uniform_value(init) != 0:
        return Declined("the sum does not start from zero")
    operand, total = dtype_of(lhs), dtype_of(init)
    if operand == dtype_of(rhs) and is_float(lhs) and total in (operand, "float32"):
        return [dialects.build(Matmul(total), lhs, rhs)]
    if operand == dtype_of(rhs) == total and operand.kind == "i":
        g = IrBuilder()
        return [g.unwrap(matmul(g, g.wrap(lhs), g.wrap(rhs)))]
    return Declined("the op converts its operands")


@replacement("quantir.matmul")
def absorb_transposed_matrix(op: ir.OpView) -> list[ir.Value] | Declined:
    transpose = producer(op.rhs, "linalg.transpose")
    if transpose is None or list(transpose.permutation) != [1, 0] or op.transpose_rhs:
        return Declined("the right operand is not a transposed matrix")
    return [dialects.build(Matmul(dtype_of(op.output), True, op.why), op.lhs, transpose.input)]


def raise_linalg_matmuls(module: ir.Module, options: PipelineOptions) -> None:
    apply_patterns(module, [raise_named_matmul, absorb_transposed_matrix])
