"""The ops of the quantir dialect. All work on builtin tensors and have no side effects.

Integers in IR have no sign. A quantization op's scheme says how to read its codes, an integer contraction has
an attribute for each operand, and other ops have `unsigned`. A zero point as wide as the codes it belongs to
has their sign; any other is signed. A dynamic size never broadcasts.

An attribute of a dynamically defined op cannot be optional, so schemes and windows are dictionaries.
`op.scheme` and `op.window` give them as dataclasses, and other attributes as plain Python values.

Reshapes, transposes, broadcasts, slices, pads and concatenations are upstream's named ops, in the tensor and
linalg dialects. A branch is an `scf.if`.
"""

# mypy: disable-error-code="call-arg, name-defined"
# The bindings read the annotations at run time, so this file cannot postpone their evaluation.
from typing import Any

from torch_mlir import ir

from quantir import graph
from quantir import shape_library as rules
from quantir.arithmetic import numpy_dtype
from quantir.dialects.base import Quantir, QuantirOp, Result, Tensor, declare
from quantir.errors import ShapeError
from quantir.graph.op import Type
from quantir.ir.types import dtype_of, shape_of


def _shapes(*values: ir.Value) -> list[Any]:
    return [shape_of(value) for value in values]


def _dtypes(*values: ir.Value) -> list[Any]:
    return [dtype_of(value).name for value in values]


class QuantizationOp(QuantirOp):
    """An elementwise op under a scheme.

    The scale and zero point have rank 0 or the input's rank. `block[axis]` consecutive elements share one of
    them, and 0 means the whole axis. That covers per-tensor, per-channel, per-token and blockwise parameters.
    """

    input: Tensor
    scale: Tensor
    zero_point: Tensor
    scheme: ir.DictAttr
    block: Any


class QuantizeOp(QuantizationOp, name="quantize"):
    """Turn floats into the codes of the scheme's storage type: scale, round, add the zero point and clamp.

    Codes narrower than a byte are extended to `i8`, and the codes of a small float are its bit patterns.
    """

    output: Result


class DequantizeOp(QuantizationOp, name="dequantize"):
    """Turn codes into floats: subtract the zero point exactly, scale, and round to the result's type."""

    output: Result


class FakeQuantizeOp(QuantizationOp, name="fake_quantize"):
    """`dequantize(quantize(input))` with one scheme and one set of parameters, in the input's type."""

    output: Result


class FakeQuantizeCachemaskOp(QuantizationOp, name="fake_quantize_cachemask"):
    """`fake_quantize`, with the mask that its gradient needs.

    The mask is true where the rounded code lies in [quant_min, quant_max] before clamping, and false for NaN.
    """

    output: Result
    mask: Result

    def infer(self) -> list[Type]:
        shapes = rules.fake_quantize_cachemask_shapes(*_shapes(*self.operands), self.block)
        dtypes = rules.fake_quantize_cachemask_dtypes(*_dtypes(*self.operands), self.scheme)
        return list(zip(shapes, map(numpy_dtype, dtypes), strict=True))


class MatmulOp(QuantirOp, name="matmul"):
    """A float matmul as in NumPy: batch axes broadcast and either operand may be a vector.

    With `transpose_rhs` the right operand is [..., columns, K]. Half operands are summed in float32.
    `why` says what keeps this op from running on integers.
    """

    lhs: Tensor
    rhs: Tensor
    transpose_rhs: ir.IntegerAttr
    why: ir.StringAttr
    output: Result


class ConvOp(QuantirOp, name="conv"):
    """A float convolution of [batch, spatial..., channels] by [outputs, kernel..., channels / groups].

    A transposed convolution has the same layouts, and its kernel is not flipped. Half operands are summed in
    float32. `why` says what keeps this op from running on integers.
    """

    input: Tensor
    weight: Tensor
    window: ir.DictAttr
    why: ir.StringAttr
    output: Result


class IntMatmulOp(QuantirOp, name="int_matmul"):
    """`matmul` of `lhs - lhs_zero_point` and `rhs - rhs_zero_point`, with no rounding or saturation.

    Each zero point broadcasts to its operand. The sum is `i32` or `i64`, and wraps if it does not fit: a pass
    that forms this op from float arithmetic chooses a type in which it cannot.
    """

    lhs: Tensor
    rhs: Tensor
    lhs_zero_point: Tensor
    rhs_zero_point: Tensor
    lhs_signed: ir.IntegerAttr
    rhs_signed: ir.IntegerAttr
    transpose_rhs: ir.IntegerAttr
    output: Result


class IntConvOp(QuantirOp, name="int_conv"):
    """`conv` of `input - input_zero_point` and `weight - weight_zero_point`, summed as in `int_matmul`.

    The input's zero point has rank 0, and padding stands for it, so that padding adds nothing to the sum.
    """

    input: Tensor
    weight: Tensor
    input_zero_point: Tensor
    weight_zero_point: Tensor
    input_signed: ir.IntegerAttr
    weight_signed: ir.IntegerAttr
    window: ir.DictAttr
    output: Result


class RescaleOp(QuantirOp, name="rescale"):
    """The epilogue of an integer contraction.

    It is `clamp(float(accumulator) * scale * second_scale + bias + residual, low, high)`, in float32 from
    left to right, and then rounded to the result's type. Every other operand is optional, and broadcasts to
    the accumulator. An infinite bound does nothing, and NaN passes through the clamp.
    """

    accumulator: Tensor
    scale: Tensor | None
    second_scale: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    low: ir.FloatAttr
    high: ir.FloatAttr
    output: Result

    @property
    def scales(self) -> list[ir.Value]:
        return [scale for scale in (self.scale, self.second_scale) if scale is not None]

    def infer(self) -> list[Type]:
        if not self.low <= self.high:
            raise ShapeError(f"the clamp [{self.low}, {self.high}] is empty")
        dtype = rules.rescale_dtype(*_dtypes(*self.operands), output=dtype_of(self.output).name)
        return [(rules.rescale_shape(*_shapes(*self.operands)), numpy_dtype(dtype))]


_WRITTEN_OUT = {op.OPERATION_NAME for op in Quantir.operations}
for _definition in graph.OPS.values():
    if f"quantir.{_definition.name}" not in _WRITTEN_OUT:
        declare(_definition)
