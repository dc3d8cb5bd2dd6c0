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
import math
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike
from torch_mlir import ir

from quantir import graph
from quantir.arithmetic import Scheme, numpy_dtype
from quantir.arithmetic.storage import dtype_name
from quantir.dialects.attributes import attribute_for
from quantir.dialects.base import Operand, QuantirOp, Result, Tensor, as_value, build, declare, load, typed
from quantir.errors import ShapeError
from quantir.graph.op import Type
from quantir.graph.quantization import FakeQuantize
from quantir.ir.types import dtype_of, shape_of, tensor_type
from quantir.shape_library.dtypes import rescale_dtype
from quantir.shape_library.shapes import rescale_shape

for _definition in graph.OPS.values():
    declare(_definition)


def fake_quantize(
    x: Operand, scale: Operand, zero_point: Operand, scheme: Scheme, *, block: Sequence[int]
) -> ir.Value:
    return build(FakeQuantize(scheme, tuple(block)), x, scale, zero_point)


# A record has one result and at most one optional operand, so these two ops are written out.


class FakeQuantizeCachemaskOp(QuantirOp, name="fake_quantize_cachemask"):
    """`fake_quantize`, with the mask that its gradient needs.

    The mask is true where the rounded code lies in [quant_min, quant_max] before clamping, and false for NaN.
    """

    input: Tensor
    scale: Tensor
    zero_point: Tensor
    scheme: ir.DictAttr
    block: Any
    output: Result
    mask: Result

    def infer(self) -> list[Type]:
        shape, dtype = FakeQuantize(self.scheme, self.block).infer(*map(typed, self.operands))
        return [(shape, dtype), (shape, numpy_dtype(bool))]


def fake_quantize_cachemask(
    x: Operand, scale: Operand, zero_point: Operand, scheme: Scheme, *, block: Sequence[int]
) -> list[ir.Value]:
    load()
    op, operands = FakeQuantize(scheme, tuple(block)), [*map(as_value, (x, scale, zero_point))]
    shape, dtype = op.infer(*map(typed, operands))
    attributes = (attribute_for(field, len(shape)) for field in (scheme, block))
    types = tensor_type(shape, dtype), tensor_type(shape, bool)
    return list(FakeQuantizeCachemaskOp(*operands, *attributes, *types).results)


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
        return [_rescale_type(self.operands, dtype_of(self.output))]


def _rescale_type(operands: Sequence[ir.Value], dtype: DTypeLike) -> Type:
    name = rescale_dtype(*(dtype_name(dtype_of(x)) for x in operands), output=dtype_name(numpy_dtype(dtype)))
    return rescale_shape(*map(shape_of, operands)), numpy_dtype(name)


def rescale(
    accumulator: ir.Value,
    scale: Operand | None = None,
    second_scale: Operand | None = None,
    *,
    bias: Operand | None = None,
    residual: Operand | None = None,
    low: float = -math.inf,
    high: float = math.inf,
    dtype: DTypeLike = "float32",
) -> ir.Value:
    load()
    terms = [None if term is None else as_value(term) for term in (scale, second_scale, bias, residual)]
    type_ = tensor_type(*_rescale_type([accumulator, *(term for term in terms if term is not None)], dtype))
    bounds = (ir.FloatAttr.get(ir.F32Type.get(), bound) for bound in (low, high))
    return RescaleOp(accumulator, *terms, *bounds, type_).output
