"""The operators of ONNX Runtime's QOperator and dynamic formats, which take and give quantized tensors.

Each is written as what it abbreviates: dequantize, compute, quantize. A product or a convolution sums its
integers first, and scales that sum in float32.
"""

from __future__ import annotations

import numpy as np

from quantir.errors import InvalidModelError
from quantir.frontend.calls import OPSET, Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.contractions import gemm_operands, int_conv, int_matmul, per_row, scaled
from quantir.frontend.onnx.ops.quantization import quantize_dynamically
from quantir.frontend.onnx.ops.reductions import softmax_operator
from quantir.frontend.onnx.ops.windows import average_pool_operator
from quantir.graph import DType, Value
from quantir.graph.casts import cast, widened
from quantir.graph.contractions import add_bias, matmul
from quantir.graph.movement import concatenate, move_axis


def _real(g: OnnxBuilder, call: Call, first: int, axis: int = 1) -> Value:
    """The input at `first`, dequantized with the two that follow it."""
    scale = cast(g, call[first + 1], np.float32)
    return g.op("DequantizeLinear", call[first], scale, call.optional(first + 2), axis=axis)


def _codes(g: OnnxBuilder, x: Value, call: Call, first: int, dtype: DType, axis: int = 1) -> Value:
    """`x` quantized with the inputs at `first` and after it. `dtype` serves where there is no zero point."""
    zero_point = call.optional(first + 1) or g.constant(0, dtype)
    return g.op("QuantizeLinear", x, cast(g, call[first], np.float32), zero_point, axis=axis)


def rescale(g: OnnxBuilder, sums: Value, a_scale: Value, b_scale: Value, bias: Value | None = None) -> Value:
    """Integer sums as real numbers. An integer bias is in the same units as they are."""
    a_scale, b_scale = (
        cast(g, g.reshape(s, []) if s.count == 1 else s, np.float32) for s in (a_scale, b_scale)
    )
    scale = a_scale * b_scale
    if bias is not None:
        bias = cast(g, bias, np.float32) if bias.is_float else cast(g, bias, np.float32) * scale
    return add_bias(g, cast(g, sums, np.float32) * scale, bias)


def _matmul(g: OnnxBuilder, call: Call) -> Value:
    a, b = call[0], call[3]
    if a.is_float or b.is_float:
        result = matmul(g, _real(g, call, 0, axis=-2), _real(g, call, 3, axis=-1))
    else:
        result = rescale(g, int_matmul(g, a, b, call[2], call[5]), per_row(g, call[1], a), call[4])
    return _codes(g, result, call, 6, a.dtype, axis=-2)


def _conv(g: OnnxBuilder, call: Call) -> Value:
    channels = -1 if call.get("channels_last", 0) else 1
    sums = int_conv(g, call, move_axis(g, call[0], channels, -1), call[3], call[2], call[5])
    result = rescale(g, sums, call[1], call[4], call.optional(8))
    return move_axis(g, _codes(g, result, call, 6, call[0].dtype, axis=-1), -1, channels)


def _gemm(g: OnnxBuilder, call: Call) -> Value:
    """With float8 codes, the bias is a plain float."""
    transposed, alpha, bias = bool(call.get("transB", 0)), call.get("alpha", 1), call.optional(6)
    if call[0].is_float:
        a, b = gemm_operands(g, call, _real(g, call, 0), _real(g, call, 3, axis=int(not transposed)))
        result = add_bias(g, scaled(matmul(g, a, b, transposed), alpha), bias and widened(g, bias))
    else:
        a, b = gemm_operands(g, call, call[0], call[3])
        sums = int_matmul(g, a, b, call[2], call[5], transpose_rhs=transposed)
        result = rescale(g, sums, scaled(call[1], alpha), call[4], bias)
    return result if call.optional(7) is None else _codes(g, result, call, 7, call[0].dtype)


def _integer_to_float(g: OnnxBuilder, call: Call) -> Value:
    sums = int_matmul(g, call[0], call[1], call.optional(4), call.optional(5))
    return cast(g, rescale(g, sums, call[2], call[3], call.optional(6)), call[2].dtype)


def dynamic_matmul(
    g: OnnxBuilder, a: Value, b: Value, scale: Value, zero_point: Value | None, bias: Value | None = None
) -> Value:
    codes, a_scale, a_zero = quantize_dynamically(g, a)
    return cast(g, rescale(g, int_matmul(g, codes, b, a_zero, zero_point), a_scale, scale, bias), a.dtype)


def _unary(g: OnnxBuilder, call: Call) -> Value:
    attributes = {name: call.get(name) for name in call.attributes}
    channels_last, x = attributes.pop("channels_last", 0), _real(g, call, 0)
    op, x = call.op.removeprefix("QLinear"), move_axis(g, x, -1, 1) if channels_last else x
    if op == "AveragePool":  # ONNX Runtime's kernel counts otherwise than the float operator does.
        plain = Call("", op, OPSET, [x], attributes)
        result = average_pool_operator(g, plain, whole_windows=True)
        plain.check_read()
    else:
        result = g.op(op, x, **attributes)
    return _codes(g, move_axis(g, result, 1, -1) if channels_last else result, call, 3, call[0].dtype)


def _binary(g: OnnxBuilder, call: Call) -> Value:
    result = g.op(call.op.removeprefix("QLinear"), _real(g, call, 0), _real(g, call, 3))
    return _codes(g, result, call, 6, call[0].dtype)


def _softmax(g: OnnxBuilder, call: Call) -> Value:
    plain = Call("", "Softmax", call.need("opset"), [_real(g, call, 0)], {"axis": call.get("axis", -1)})
    return _codes(g, softmax_operator(g, plain), call, 3, call[0].dtype)


def _concat(g: OnnxBuilder, call: Call) -> Value:
    if len(call.inputs) < 5 or len(call.inputs) % 3 != 2:
        raise InvalidModelError("it takes a scale, a zero point, and then three inputs for each tensor")
    parts = [_codes(g, _real(g, call, i), call, 0, call[i].dtype) for i in range(2, len(call.inputs), 3)]
    return concatenate(g, parts, call.need("axis"))


def _where(g: OnnxBuilder, call: Call) -> Value:
    return _codes(g, g.where(call[0], _real(g, call, 1), _real(g, call, 4)), call, 7, call[1].dtype)


_UNARY = "AveragePool GlobalAveragePool LeakyRelu ReduceMean Sigmoid"

OPERATORS: dict[str, Operator] = {"QLinearConv": _conv, "QLinearMatMul": _matmul}

MICROSOFT_OPERATORS: dict[str, Operator] = {
    **{f"QLinear{name}": _unary for name in _UNARY.split()},
    "DynamicQuantizeMatMul": lambda g, call: dynamic_matmul(
        g, call[0], call[1], call[2], call.optional(3), call.optional(4)
    ),
    "MatMulInteger16": lambda g, call: int_matmul(g, call[0], call[1], None, None, exact=False),
    "MatMulIntegerToFloat": _integer_to_float,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QLinearMul": _binary,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
