"""Making ONNX Runtime's integer operators exact, by giving them unsigned codes.

On x86 without VNNI it saturates sums of products with a signed operand. Its `session.x64quantprecision`
setting avoids that only as a graph optimization, and a simulator runs none. Adding 128 to codes and to their
zero point changes no value that they stand for.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantir.frontend.onnx.graphs import Builder, literal, name_of, operand


class _Codes(NamedTuple):
    """The inputs that hold each operand's codes and zero point, and the result's zero point."""

    operands: tuple[tuple[int, int], ...]
    result: int | None = None


_OPERATORS = {
    "ConvInteger": _Codes(((0, 2), (1, 3))),
    "DynamicQuantizeMatMul": _Codes(((1, 3),)),
    "MatMulInteger": _Codes(((0, 2), (1, 3))),
    "MatMulIntegerToFloat": _Codes(((0, 4), (1, 5))),
    "QAttention": _Codes(((0, 6), (1, 7))),
    "QGemm": _Codes(((0, 2), (3, 5)), result=8),
    "QLinearConv": _Codes(((0, 2), (3, 5)), result=7),
    "QLinearMatMul": _Codes(((0, 2), (3, 5)), result=7),
}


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
        codes = _OPERATORS[node.op_type]
        for position, zero_point in codes.operands:
            value, given = operand(node, position), operand(node, zero_point)
            if _is_signed(value) or _is_signed(given):
                node.resize_inputs(max(len(node.inputs), zero_point + 1))
                node.replace_input_with(position, unsigned(value))
                node.replace_input_with(zero_point, unsigned(given) if given else default_zero_point)
        if codes.result is not None and _is_signed(given := operand(node, codes.result)):
            node.replace_input_with(codes.result, unsigned(given))
            builder.transform(node.outputs[0], signed)
    graph.sort()


def _is_signed(value: ir.Value | None) -> bool:
    tensor = literal(value)
    return tensor is not None and tensor.dtype == ir.DataType.INT8
