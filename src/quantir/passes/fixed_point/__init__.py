"""Replace the float arithmetic between a model's quantized layers by 32-bit integers. It must be asked for.

    %real  = quantir.rescale %sum, %scale, %bias            %biased = quantir.elementwise "add" %sum, %b
    %codes = quantir.quantize %real, %step, %zero     =>    %codes  = quantir.requantize %biased, %m, %shift

A code may then differ by one step. Sums and scalings become `requantize`, and a function of one tensor a
`table`. Softmax, norms and the matmuls that the model left in floats are computed with about 15 bits. Floats
remain before the first `quantize` of a float input, and after the last integer op. Anything else that cannot
be converted is an error. All sizes must be fixed.
"""

from __future__ import annotations

from torch_mlir import ir

from quantir.dialects import definition_of
from quantir.errors import UnsupportedError
from quantir.ir.rewriting import apply_patterns
from quantir.ir.types import is_float
from quantir.passes.analysis.static import static_ops
from quantir.passes.clean_up import clean_up
from quantir.passes.fixed_point import preparation
from quantir.passes.fixed_point.converter import Converter
from quantir.passes.fixed_point.rules import RULES
from quantir.passes.fold_constants import fold_constants
from quantir.passes.lowering import CONTRACTION, decompose_ops
from quantir.passes.options import PipelineOptions

_SUBJECT = "Fixed-point arithmetic"


def rescale_in_fixed_point(module: ir.Module, options: PipelineOptions) -> None:
    if any(CONTRACTION in op.attributes for op in static_ops(module, _SUBJECT)):
        raise UnsupportedError(
            f"{_SUBJECT} starts from the graph, and this module is lowered to linalg already."
        )
    decompose_ops(module, lambda op: any(map(is_float, op.operands)) and type(definition_of(op)) not in RULES)
    apply_patterns(module, preparation.PATTERNS)
    fold_constants(module, options)
    converter = Converter(ops := static_ops(module, _SUBJECT))
    for op in ops[:-1]:
        if op.results and isinstance(op.results[0].type, ir.RankedTensorType):
            with ir.InsertionPoint(op), op.location:
                converter.convert(op)
    converter.release(ops)
    clean_up(module, options)
    fold_constants(module, options)
