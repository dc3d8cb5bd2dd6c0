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
from quantir.dialects.attributes import attribute_for
from quantir.dialects.base import build, load, typed
from quantir.errors import ShapeError
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul
from quantir.graph.op import DType
from quantir.graph.quantization import Dequantize, FakeQuantize, Quantize
from quantir.ir import builders
from quantir.ir.constants import constant, value_of
from quantir.ir.types import dtype_of, shape_of, tensor_type
from quantir.shape_library import Window

Operand: TypeAlias = ir.Value | ArrayLike


def _tensor(operand: Operand, dtype: DTypeLike = np.float32) -> ir.Value:
    """`dtype` is for a Python number, which has none of its own."""
    if isinstance(operand, ir.Value):
        return operand
    return constant(np.asarray(operand, dtype) if type(operand) in (int, float) else operand)


def _zero_point(operand: Operand | None, codes: DTypeLike) -> ir.Value:
    if operand is None:
        return constant(np.zeros((), codes))
    return _tensor(operand, np.int32 if isinstance(operand, int) else np.float32)


def _dtype(dtype: DTypeLike | ir.Type) -> DType:
    return dtype_of(dtype) if isinstance(dtype, ir.Type) else numpy_dtype(dtype)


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


def _quantization(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    block: Sequence[int] | None,
    axis: int | None,
) -> tuple[list[ir.Value], tuple[int, ...]]:
    """The operands and the block of any of the four quantization ops."""
    x = _tensor(x)
    parameters = [_tensor(scale), _zero_point(zero_point, scheme.storage.container)]
    operands = [x, *(_along(parameter, axis, x.type.rank) for parameter in parameters)]
    shapes = [shape_of(operand) for operand in operands]
    if block is None and axis is not None:
        block = [int(i == axis % x.type.rank and any(shapes[1:])) for i in range(x.type.rank)]
    return operands, rules.infer_block(*shapes) if block is None else tuple(map(int, block))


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
    operands, block = _quantization(x, scale, zero_point, scheme, block, axis)
    return build(Quantize(scheme, block), *operands)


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
    operands, block = _quantization(codes, scale, zero_point, scheme, block, axis)
    return build(Dequantize(scheme, block, _dtype(dtype)), *operands)


def fake_quantize(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
) -> ir.Value:
    operands, block = _quantization(x, scale, zero_point, scheme, block, axis)
    return build(FakeQuantize(scheme, block), *operands)


def fake_quantize_cachemask(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None,
    scheme: Scheme,
    *,
    block: Sequence[int] | None = None,
    axis: int | None = None,
) -> tuple[ir.Value, ir.Value]:
    load()
    operands, block = _quantization(x, scale, zero_point, scheme, block, axis)
    shape, dtype = FakeQuantize(scheme, block).infer(*map(typed, operands))
    attributes = {"scheme": attribute_for(scheme, len(shape)), "block": attribute_for(block, len(shape))}
    results = [tensor_type(shape, dtype), tensor_type(shape, bool)]
    op = ir.Operation.create(ops.FakeQuantizeCachemaskOp.OPERATION_NAME, results, operands, attributes).opview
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
    return build(Matmul(dtype_of(lhs) if dtype is None else _dtype(dtype), transpose_rhs, why), lhs, rhs)


def conv(
    x: Operand, weight: Operand, window: Window, *, why: str = "", dtype: DTypeLike | ir.Type | None = None
) -> ir.Value:
    x, weight = _tensor(x), _tensor(weight)
    return build(Conv(dtype_of(x) if dtype is None else _dtype(dtype), window, why), x, weight)


def _integer_operands(
    lhs: Operand, rhs: Operand, lhs_zero_point: Operand | None, rhs_zero_point: Operand | None
) -> list[ir.Value]:
    lhs, rhs = _tensor(lhs), _tensor(rhs)
    return [lhs, rhs, _zero_point(lhs_zero_point, dtype_of(lhs)), _zero_point(rhs_zero_point, dtype_of(rhs))]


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
    op = IntMatmul(_dtype(accumulator), lhs_signed, rhs_signed, transpose_rhs)
    return build(op, *_integer_operands(lhs, rhs, lhs_zero_point, rhs_zero_point))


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
    op = IntConv(_dtype(accumulator), input_signed, weight_signed, window)
    return build(op, *_integer_operands(x, weight, input_zero_point, weight_zero_point))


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
    load()
    terms = [None if term is None else _tensor(term) for term in (scale, second_scale, bias, residual)]
    operands = [accumulator, *(term for term in terms if term is not None)]
    shape = rules.rescale_shape(*map(shape_of, operands))
    element = rules.rescale_dtype(
        *(dtype_of(operand).name for operand in operands), output=_dtype(dtype).name
    )
    bounds = (ir.FloatAttr.get(ir.F32Type.get(), bound) for bound in (low, high))
    return ops.RescaleOp(accumulator, *terms, *bounds, tensor_type(shape, element)).output
