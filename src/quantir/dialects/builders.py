"""A function that builds each op, with result types from the shape library.

Operands are builtin tensors; an array or a number becomes a constant. Operands that an op cannot take raise
`ShapeError`, and the op is not built.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from torch_mlir import ir

from quantir import shape_library as rules
from quantir.arithmetic import Scheme, numpy_dtype
from quantir.dialects import ops
from quantir.dialects.attributes import encode, scheme_attribute, window_attribute
from quantir.errors import ShapeError
from quantir.ir import builders
from quantir.ir.constants import constant, value_of
from quantir.ir.types import dtype_of, element_of, shape_of, tensor_type
from quantir.shape_library import Shape, Window

Operand: TypeAlias = ir.Value | ArrayLike


def _create(op_class: type[ops.QuantirOp], *fields: object) -> ir.OpView:
    """Build an op from its fields, in order. The generated constructors lose falsy attributes."""
    ops.load()
    names = [field.name for field in op_class._fields]
    return ir.Operation.create(
        op_class.OPERATION_NAME,
        [field for field in fields if isinstance(field, ir.Type)],
        [field for field in fields if isinstance(field, ir.Value)],
        {name: field for name, field in zip(names, fields, strict=True) if isinstance(field, ir.Attribute)},
    ).opview


def _tensor(operand: Operand, dtype: DTypeLike = np.float32) -> ir.Value:
    """`dtype` is for a Python number, which has none of its own."""
    if isinstance(operand, ir.Value):
        return operand
    return constant(np.asarray(operand, dtype) if type(operand) in (int, float) else operand)


def _zero_point(operand: Operand | None, codes: DTypeLike) -> ir.Value:
    if operand is None:
        return constant(np.zeros((), codes))
    return _tensor(operand, np.int32 if isinstance(operand, int) else np.float32)


def _name(dtype: DTypeLike | ir.Type) -> str:
    return (dtype_of(dtype) if isinstance(dtype, ir.Type) else numpy_dtype(dtype)).name


def _along(parameter: ir.Value, axis: int | None, rank: int) -> ir.Value:
    """Give a parameter of one element rank 0, and a vector along `axis` the input's rank."""
    shape = shape_of(parameter)
    if shape and len(shape) != rank and all(size == 1 for size in shape):
        array = value_of(parameter)
        return builders.collapse(parameter, []) if array is None else constant(array.reshape(()))
    if axis is None or len(shape) != 1 or rank == 1:
        return parameter
    if not -rank <= axis < rank:
        raise ShapeError(f"the quantization axis is {axis}, but the input has rank {rank}")
    size = builders.size(parameter, 0)
    return builders.expand(parameter, [[size if i == axis % rank else 1 for i in range(rank)]])


class _Quantization:
    """The operands and attributes that the four quantization ops share."""

    def __init__(
        self,
        x: Operand,
        scale: Operand,
        zero_point: Operand | None,
        scheme: Scheme,
        block: Sequence[int] | None,
        axis: int | None,
    ) -> None:
        x = _tensor(x)
        parameters = [_tensor(scale), _zero_point(zero_point, scheme.storage.container)]
        scale, zero_point = (_along(parameter, axis, x.type.rank) for parameter in parameters)
        shapes = shape_of(x), shape_of(scale), shape_of(zero_point)
        if block is None and axis is not None:
            block = [int(i == axis % x.type.rank and any(shapes[1:])) for i in range(x.type.rank)]
        block = rules.infer_block(*shapes) if block is None else tuple(map(int, block))
        self.shape = rules.quantize_shape(*shapes, block)
        self.dtypes = dtype_of(x).name, dtype_of(scale).name, dtype_of(zero_point).name
        self.arguments = [x, scale, zero_point, scheme_attribute(scheme), encode(block)]


def quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
) -> ir.Value:
    """Vector parameters lie along `axis`. `block` is needed only where the shapes leave it open."""
    parts = _Quantization(x, scale, zero_point, scheme, block, axis)
    result = tensor_type(parts.shape, rules.quantize_dtype(*parts.dtypes, scheme))
    return _create(ops.QuantizeOp, *parts.arguments, result).output


def dequantize(
    codes: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
    dtype: DTypeLike | ir.Type = "float32",
) -> ir.Value:
    parts = _Quantization(codes, scale, zero_point, scheme, block, axis)
    result = tensor_type(parts.shape, rules.dequantize_dtype(*parts.dtypes, scheme, _name(dtype)))
    return _create(ops.DequantizeOp, *parts.arguments, result).output


def fake_quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
) -> ir.Value:
    parts = _Quantization(x, scale, zero_point, scheme, block, axis)
    result = tensor_type(parts.shape, rules.fake_quantize_dtype(*parts.dtypes, scheme))
    return _create(ops.FakeQuantizeOp, *parts.arguments, result).output


def fake_quantize_cachemask(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
) -> tuple[ir.Value, ir.Value]:
    parts = _Quantization(x, scale, zero_point, scheme, block, axis)
    dtypes = rules.fake_quantize_cachemask_dtypes(*parts.dtypes, scheme)
    op = _create(
        ops.FakeQuantizeCachemaskOp, *parts.arguments, *(tensor_type(parts.shape, dtype) for dtype in dtypes)
    )
    return op.output, op.mask


def matmul(
    lhs: Operand,
    rhs: Operand,
    *,
    transpose_rhs: bool = False,
    why: str = "",
    dtype: DTypeLike | ir.Type | None = None,
) -> ir.Value:
    """`dtype="float32"` keeps the sum of half operands unrounded."""
    lhs, rhs = _tensor(lhs), _tensor(rhs)
    shape = rules.matmul_shape(shape_of(lhs), shape_of(rhs), transpose_rhs)
    element = rules.float_contraction_dtype(
        dtype_of(lhs).name, dtype_of(rhs).name, _name(element_of(lhs) if dtype is None else dtype)
    )
    return _create(
        ops.MatmulOp, lhs, rhs, encode(transpose_rhs), encode(why), tensor_type(shape, element)
    ).output


def conv(
    x: Operand, weight: Operand, window: Window, *, why: str = "", dtype: DTypeLike | ir.Type | None = None
) -> ir.Value:
    x, weight = _tensor(x), _tensor(weight)
    shape = rules.conv_shape(shape_of(x), shape_of(weight), window)
    element = rules.float_contraction_dtype(
        dtype_of(x).name, dtype_of(weight).name, _name(element_of(x) if dtype is None else dtype)
    )
    attribute = window_attribute(window, len(shape) - 2)
    return _create(ops.ConvOp, x, weight, attribute, encode(why), tensor_type(shape, element)).output


def _integer_operands(
    lhs: Operand,
    rhs: Operand,
    lhs_zero_point: Operand | None,
    rhs_zero_point: Operand | None,
    accumulator: DTypeLike | ir.Type,
) -> tuple[list[ir.Value], tuple[Shape, Shape, Shape, Shape], str]:
    """The four operands of an integer contraction, their shapes, and the dtype of the result."""
    lhs, rhs = _tensor(lhs), _tensor(rhs)
    operands = [
        lhs,
        rhs,
        _zero_point(lhs_zero_point, dtype_of(lhs)),
        _zero_point(rhs_zero_point, dtype_of(rhs)),
    ]
    a, b, a_zero, b_zero = (dtype_of(operand).name for operand in operands)
    shapes = shape_of(lhs), shape_of(rhs), shape_of(operands[2]), shape_of(operands[3])
    return operands, shapes, rules.int_contraction_dtype(a, b, a_zero, b_zero, _name(accumulator))


def int_matmul(
    lhs: Operand,
    rhs: Operand,
    lhs_zero_point: Operand | None = None,
    rhs_zero_point: Operand | None = None,
    *,
    lhs_signed: bool,
    rhs_signed: bool,
    transpose_rhs: bool = False,
    accumulator: DTypeLike | ir.Type = "int32",
) -> ir.Value:
    operands, shapes, element = _integer_operands(lhs, rhs, lhs_zero_point, rhs_zero_point, accumulator)
    shape = rules.int_matmul_shape(*shapes, transpose_rhs)
    flags = map(encode, (lhs_signed, rhs_signed, transpose_rhs))
    return _create(ops.IntMatmulOp, *operands, *flags, tensor_type(shape, element)).output


def int_conv(
    x: Operand,
    weight: Operand,
    input_zero_point: Operand | None,
    weight_zero_point: Operand | None,
    window: Window,
    *,
    input_signed: bool,
    weight_signed: bool,
    accumulator: DTypeLike | ir.Type = "int32",
) -> ir.Value:
    operands, shapes, element = _integer_operands(x, weight, input_zero_point, weight_zero_point, accumulator)
    shape = rules.int_conv_shape(*shapes, window)
    attributes = (encode(input_signed), encode(weight_signed), window_attribute(window, len(shape) - 2))
    return _create(ops.IntConvOp, *operands, *attributes, tensor_type(shape, element)).output


def rescale(
    accumulator: ir.Value,
    scale: Operand | None = None,
    second_scale: Operand | None = None,
    *,
    bias: Operand | None = None,
    residual: Operand | None = None,
    low: float = -math.inf,
    high: float = math.inf,
    dtype: DTypeLike | ir.Type = "float32",
) -> ir.Value:
    ops.load()
    terms = [None if term is None else _tensor(term) for term in (scale, second_scale, bias, residual)]
    operands = [accumulator, *(term for term in terms if term is not None)]
    shape = rules.rescale_shape(*map(shape_of, operands))
    element = rules.rescale_dtype(*(dtype_of(operand).name for operand in operands), output=_name(dtype))
    bounds = encode(float(low)), encode(float(high))
    return ops.RescaleOp(accumulator, *terms, *bounds, tensor_type(shape, element)).output
