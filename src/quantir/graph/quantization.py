"""The quantization ops, which `quantir.arithmetic` computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from quantir import arithmetic
from quantir.arithmetic import Array, Scheme, numpy_dtype
from quantir.arithmetic.storage import dtype_name
from quantir.graph.builder import Builder
from quantir.graph.op import DType, Op, Type, Value
from quantir.shape_library import dtypes
from quantir.shape_library.movement import placed
from quantir.shape_library.shapes import quantize_shape


@dataclass(frozen=True)
class Quantization(Op):
    """An elementwise op under a scheme.

    The scale and zero point have rank 0 or the input's rank. `block[axis]` consecutive elements share one of
    them, and 0 means the whole axis. That covers per-tensor, per-channel, per-token and blockwise parameters.
    """

    scheme: Scheme
    block: tuple[int, ...]

    def infer(self, input: Value, scale: Value, zero_point: Value) -> Type:
        dtype = self._dtype(*(dtype_name(x.dtype) for x in (input, scale, zero_point)))
        return quantize_shape(input.shape, scale.shape, zero_point.shape, self.block), numpy_dtype(dtype)

    def _dtype(self, x: str, scale: str, zero_point: str) -> str:
        raise NotImplementedError

    def relaid(self, order: Sequence[int]) -> Self:
        return replace(self, block=placed(self.block, order))


class Quantize(Quantization):
    """Turn floats into the codes of the scheme's storage type: scale, round, add the zero point and clamp.

    Codes narrower than a byte are extended to `i8`, and the codes of a small float are its bit patterns.
    """

    name = "quantize"

    def _dtype(self, x: str, scale: str, zero_point: str) -> str:
        return dtypes.quantize_dtype(x, scale, zero_point, self.scheme)

    def evaluate(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return arithmetic.quantize(x, scale, zero_point, self.scheme, self.block)


@dataclass(frozen=True)
class Dequantize(Quantization):
    """Turn codes into floats: subtract the zero point exactly, scale, and round to the result's type.

    The scheme may look each code up in a table first, or make `zero_point` an offset that is added last.
    """

    dtype: DType

    name = "dequantize"

    def _dtype(self, x: str, scale: str, zero_point: str) -> str:
        return dtypes.dequantize_dtype(x, scale, zero_point, self.scheme, dtype_name(self.dtype))

    def evaluate(self, codes: Array, scale: Array, zero_point: Array) -> Array:
        return arithmetic.dequantize(codes, scale, zero_point, self.scheme, self.block, self.dtype)


class FakeQuantize(Quantization):
    """`dequantize(quantize(input))` with one scheme and one set of parameters, in the input's type."""

    name = "fake_quantize"

    def _dtype(self, x: str, scale: str, zero_point: str) -> str:
        return dtypes.fake_quantize_dtype(x, scale, zero_point, self.scheme)

    def evaluate(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return arithmetic.fake_quantize(x, scale, zero_point, self.scheme, self.block)


class FakeQuantizeCachemask(FakeQuantize):
    """`fake_quantize`, with the mask that its gradient needs.

    The mask is true where the rounded code lies in [quant_min, quant_max] before clamping, and false for NaN.
    """

    name = "fake_quantize_cachemask"


def _checked(g: Builder, op: Quantization, x: Value, *parameters: Value) -> Value:
    result = g.apply(op, x, *parameters)
    for parameter in parameters:
        for size, count, each in zip(x.shape, parameter.shape, op.block, strict=False):
            if count != 1 and each:
                g.same(count, (size + each - 1) // each, "the parameters do not match the input's blocks")
    return result


def quantize(
    g: Builder, x: Value, scale: Value, zero_point: Value | None, scheme: Scheme, block: Sequence[int] = ()
) -> Value:
    """Parameters have rank 0 or that of `x`. No `zero_point` means 0, and no `block` means per tensor."""
    op = Quantize(scheme, tuple(block) or (0,) * x.rank)
    return _checked(g, op, x, scale, zero_point or g.constant(0, scheme.storage.dtype))


def dequantize(
    g: Builder,
    x: Value,
    scale: Value,
    zero_point: Value | None,
    scheme: Scheme,
    block: Sequence[int] = (),
    dtype: DType | None = None,
) -> Value:
    """The result has the scale's dtype unless one is given."""
    op = Dequantize(scheme, tuple(block) or (0,) * x.rank, scale.dtype if dtype is None else dtype)
    return _checked(g, op, x, scale, zero_point or g.constant(0, x.dtype))
