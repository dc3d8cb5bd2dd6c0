"""Making ONNX Runtime's integer operators exact, by giving them unsigned codes.

On x86 without VNNI it saturates sums of products with a signed operand. Its `session.x64quantprecision`
setting avoids that only as a graph optimization, and a simulator runs none. Adding 128 to codes and to their
zero point changes no value that they stand for.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from quantir.accuracy.onnx.layers import QUANTIZED_OPS, Contraction
from quantir.frontend.onnx.graphs import Builder, literal, name_of, operand

_OPERATORS = {name: op for name, op in QUANTIZED_OPS.items() if any(op.zero_points)}
_OPERATORS["QAttention"] = Contraction("attention", zero_points=(6, 7))


def make_codes_unsigned(graph: ir.Graph) -> None:
    """It computes the same afterwards. Codes are signed if they or their zero point are int8 constants."""
    nodes = [node for node in graph if node.op_type in _OPERATORS]
    if not nodes:
        return
    builder = Builder(graph)
    offset, default_zero_point = (builder.constant(np.array(128, dtype)) for dtype in (np.int32, np.uint8))

    def shift(operator: str, dtype: ir.DataType, value: ir.Value | None) -> ir.Value:
        wide = builder.node("Cast", [value], name_of(value), to=ir.DataType.INT32)
        shifted = builder.node(operator, [*wide, offset], name_of(value))
        return builder.node("Cast", shifted, name_of(value), to=dtype)[0]

    unsigned, signed = partial(shift, "Add", ir.DataType.UINT8), partial(shift, "Sub", ir.DataType.INT8)
    for node in nodes:
        op = _OPERATORS[node.op_type]
        for position, zero_point in zip(op.operands, op.zero_points, strict=True):
            value, given = operand(node, position), operand(node, zero_point) if zero_point else None
            if zero_point and (_is_signed(value) or _is_signed(given)):
                node.resize_inputs(max(len(node.inputs), zero_point + 1))
                node.replace_input_with(position, unsigned(value))
                node.replace_input_with(zero_point, unsigned(given) if given else default_zero_point)
        if op.output_scale and _is_signed(given := operand(node, op.output_scale + 1)):
            node.replace_input_with(op.output_scale + 1, unsigned(given))
            builder.transform(node.outputs[0], signed)
    graph.sort()


def _is_signed(value: ir.Value | None) -> bool:
    tensor = literal(value)
    return tensor is not None and tensor.dtype == ir.DataType.INT8
