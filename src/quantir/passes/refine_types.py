"""Give each quantir op the most precise types that its operands and the shape library allow.

    %a = tensor.cast %x : tensor<4x8xf32> to tensor<?x8xf32>
    %q = "quantir.quantize"(%a, ...) -> tensor<?x?xi8>

becomes

    %p = "quantir.quantize"(%x, ...) -> tensor<4x8xi8>
    %q = tensor.cast %p : tensor<4x8xi8> to tensor<?x?xi8>

The new cast is absorbed by the next op in the same way, so known sizes travel through the whole model.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.dialects import Quantir, QuantirOp
from quantir.ir.rewriting import Declined, apply_patterns, replacement
from quantir.ir.traversal import producer
from quantir.ir.types import element_of, shape_of, tensor_type
from quantir.passes.options import PipelineOptions
from quantir.shape_library import meet


def _most_precise(value: ir.Value) -> ir.Value:
    """The value before a cast that only forgets sizes."""
    cast = producer(value, "tensor.cast")
    if cast is None or not isinstance(cast.source.type, ir.RankedTensorType):
        return value
    forgets = all(
        after in (None, before) for before, after in zip(shape_of(cast.source), shape_of(value), strict=True)
    )
    return cast.source if forgets else value


def _refined_types(op: QuantirOp) -> list[ir.Type]:
    return [
        tensor_type([*map(meet, shape_of(result), shape)], element_of(result))
        for result, (shape, _) in zip(op.results, op.infer(), strict=True)
    ]


def refine(op: QuantirOp) -> list[ir.Value] | Declined:
    operands = [_most_precise(operand) for operand in op.operands]
    is_static = all(result.type.has_static_shape for result in op.results)
    if operands == list(op.operands) and (is_static or _refined_types(op) == list(op.results.types)):
        return Declined("nothing more is known")
    refined = op.operation.clone().opview
    for position, operand in enumerate(operands):
        refined.operands[position] = operand
    for result, type_ in zip(refined.results, _refined_types(refined), strict=True):
        result.set_type(type_)
    return list(refined.results)


def refine_types(module: ir.Module, options: PipelineOptions) -> None:
    """Apply the shape library's rules until no op learns another size."""
    apply_patterns(module, [replacement(*Quantir.operations)(refine)], fold=False)
