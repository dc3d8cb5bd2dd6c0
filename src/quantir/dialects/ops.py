"""The ops of the quantir dialect. All work on builtin tensors and have no side effects.

Integers in IR have no sign. A quantization op's scheme says how to read its codes, and an integer contraction
has an attribute for each operand. A zero point as wide as the codes it belongs to has their sign; any other
is signed.

An attribute of a dynamically defined op cannot be optional, so schemes and windows are dictionaries.
`op.scheme` and `op.window` give them as dataclasses, and other attributes as plain Python values.
"""

# mypy: disable-error-code="call-arg, name-defined"
# The bindings read the annotations at run time, so this file cannot postpone their evaluation.
import threading
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import ext

from quantir import shape_library as rules
from quantir.dialects.attributes import decode, scheme_from, window_from
from quantir.errors import Error, ShapeError
from quantir.ir.types import dtype_of, shape_of
from quantir.shape_library import Shape

Inferred = list[tuple[Shape, str]]
"""The shape and dtype of each result."""

if TYPE_CHECKING:
    Tensor: TypeAlias = Any
    Result: TypeAlias = Any
else:
    Tensor = ext.Operand[ir.RankedTensorType]
    Result = ext.Result[ir.RankedTensorType]


class Quantir(ext.Dialect, name="quantir"):
    """Quantization, with each framework's arithmetic, and the contractions that it turns into integers."""


_loading = threading.Lock()


def load(context: ir.Context | None = None) -> None:
    """Load the dialect into a context, by default the current one, unless it is there already."""
    context = context or ir.Context.current
    if not context.is_dialect_loaded(Quantir.name):
        with _loading, context, ir.Location.unknown():
            Quantir.load()
            del Quantir._mlir_module  # It would keep the context, and so the weights, alive.


def _shapes(*values: ir.Value) -> list[Any]:
    return [shape_of(value) for value in values]


def _dtypes(*values: ir.Value) -> list[Any]:
    return [dtype_of(value).name for value in values]


class QuantirOp(Quantir.Operation, traits=[ext.Pure]):
    """An op whose results are checked against its shape and dtype rules."""

    def infer(self) -> Inferred:
        raise NotImplementedError

    @staticmethod
    def verify_invariants(op: Any) -> bool:
        try:
            for result, (shape, dtype) in zip(op.results, op.opview.infer(), strict=True):
                if not rules.compatible(shape_of(result), shape):
                    raise ShapeError(f"the result is {result.type}, but must have shape {rules.show(shape)}")
                if dtype_of(result) != dtype:
                    raise ShapeError(f"the result is {result.type}, but must hold {dtype}")
        except (Error, TypeError) as error:
            op.location.emit_error(f"'{op.operation.name}' op {error}")
            return False
        return True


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

    def _shape(self) -> Shape:
        return rules.quantize_shape(*_shapes(*self.operands), self.block)


class QuantizeOp(QuantizationOp, name="quantize"):
    """Turn floats into the codes of the scheme's storage type: scale, round, add the zero point and clamp.

    Codes narrower than a byte are extended to `i8`, and the codes of a small float are its bit patterns.
    """

    output: Result

    def infer(self) -> Inferred:
        rules.quantize_dtype(*_dtypes(*self.operands), self.scheme)
        return [(self._shape(), f"int{8 * self.scheme.storage.container.itemsize}")]


class DequantizeOp(QuantizationOp, name="dequantize"):
    """Turn codes into floats: subtract the zero point exactly, scale, and round to the result's type."""

    output: Result

    def infer(self) -> Inferred:
        dtype = rules.dequantize_dtype(*_dtypes(*self.operands), self.scheme, dtype_of(self.output).name)
        return [(self._shape(), dtype)]


class FakeQuantizeOp(QuantizationOp, name="fake_quantize"):
    """`dequantize(quantize(input))` with one scheme and one set of parameters, in the input's type."""

    output: Result

    def infer(self) -> Inferred:
        return [(self._shape(), rules.fake_quantize_dtype(*_dtypes(*self.operands), self.scheme))]


class FakeQuantizeCachemaskOp(QuantizationOp, name="fake_quantize_cachemask"):
    """`fake_quantize`, with the mask that its gradient needs.

    The mask is true where the rounded code lies in [quant_min, quant_max] before clamping, and false for NaN.
    """

    output: Result
    mask: Result

    def infer(self) -> Inferred:
        shapes = rules.fake_quantize_cachemask_shapes(*_shapes(*self.operands), self.block)
        dtypes = rules.fake_quantize_cachemask_dtypes(*_dtypes(*self.operands), self.scheme)
        return list(zip(shapes, dtypes, strict=True))


class MatmulOp(QuantirOp, name="matmul"):
    """A float matmul as in NumPy: batch axes broadcast and either operand may be a vector.

    With `transpose_rhs` the right operand is [..., columns, depth]. Half operands are summed in float32.
    `why` says what keeps this op from running on integers.
    """

    lhs: Tensor
    rhs: Tensor
    transpose_rhs: ir.IntegerAttr
    why: ir.StringAttr
    output: Result

    def infer(self) -> Inferred:
        shape = rules.matmul_shape(*_shapes(*self.operands), self.transpose_rhs)
        return [(shape, rules.float_contraction_dtype(*_dtypes(*self.operands, self.output)))]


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

    def infer(self) -> Inferred:
        shape = rules.conv_shape(*_shapes(*self.operands), self.window)
        return [(shape, rules.float_contraction_dtype(*_dtypes(*self.operands, self.output)))]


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

    def infer(self) -> Inferred:
        shape = rules.int_matmul_shape(*_shapes(*self.operands), self.transpose_rhs)
        return [(shape, rules.int_contraction_dtype(*_dtypes(*self.operands, self.output)))]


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

    def infer(self) -> Inferred:
        shape = rules.int_conv_shape(*_shapes(*self.operands), self.window)
        return [(shape, rules.int_contraction_dtype(*_dtypes(*self.operands, self.output)))]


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

    def infer(self) -> Inferred:
        if not self.low <= self.high:
            raise ShapeError(f"the clamp [{self.low}, {self.high}] is empty")
        dtype = rules.rescale_dtype(*_dtypes(*self.operands), output=dtype_of(self.output).name)
        return [(rules.rescale_shape(*_shapes(*self.operands)), dtype)]


def _plain(op: QuantirOp, name: str) -> Any:
    attribute = op.attributes[name]
    if name == "scheme":
        return scheme_from(attribute)
    if name == "window":
        return window_from(attribute, op.operands[0].type.rank - 2)
    return decode(attribute)


for _op in Quantir.operations:
    for _field in _op._fields:
        if isinstance(_field, ext.AttributeDef):
            setattr(_op, _field.name, property(partial(_plain, name=_field.name)))
