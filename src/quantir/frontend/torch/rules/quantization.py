"""The quantir dialect's quantization ops on traced tensors, for the rules of each quantization library."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from quantir import dialects
from quantir.arithmetic import Scheme, Storage, numpy_dtype
from quantir.arithmetic.scheme import Precision
from quantir.errors import ShapeError
from quantir.frontend.torch.dtypes import name_of, to_numpy
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import Value, quantization
from quantir.graph.views import Alias


@dataclass(frozen=True)
class Parameters:
    """Scales and zero points, in any shape that has one element for each block.

    `block` says for each axis of the data how many elements share them, with 0 for the whole axis.
    """

    scale: Tensor
    zero_point: Tensor | None
    block: Sequence[int]

    @staticmethod
    def per_tensor(x: Tensor, scale: Any, zero_point: Any) -> Parameters:
        """Numbers become tensors. A Python float keeps all of its precision."""
        if not isinstance(scale, Tensor):
            scale = torch.scalar_tensor(scale, dtype=torch.float64)
        if not isinstance(zero_point, Tensor | None):
            zero_point = torch.scalar_tensor(zero_point, dtype=torch.int32)
        return Parameters(scale, zero_point, [0] * x.ndim)

    @staticmethod
    def per_axis(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int | None) -> Parameters:
        """Without an axis, they are per tensor."""
        if axis is not None and not -x.ndim <= axis < x.ndim:
            raise ShapeError(f"the channel axis is {axis}, but the input has rank {x.ndim}")
        return Parameters(scale, zero_point, [int(axis in (i, i - x.ndim)) for i in range(x.ndim)])


def precision(dtype: torch.dtype) -> Precision:
    return cast(Precision, name_of(dtype))


def quantize(t: Tracer, x: Tensor, parameters: Parameters, scheme: Scheme) -> Tensor:
    """The codes of a type that PyTorch lacks, such as e2m1, are bytes."""
    value, scale, zero_point = _operands(t, x, parameters, scheme)
    codes = quantization.quantize(t.g, value, scale, zero_point, scheme, parameters.block)
    dtype = to_numpy(getattr(torch, scheme.storage.dtype, torch.uint8))
    return t.traced(t.g.apply(Alias(codes.shape, dtype), codes), x.shape)


def dequantize(
    t: Tracer, codes: Tensor, parameters: Parameters, dtype: torch.dtype, wide: torch.dtype | None = None
) -> Tensor:
    """Round the product to `dtype`. Ops that follow type promotion give the `wide` dtype that it is in."""
    scheme = Scheme(name_of(codes.dtype))
    if wide is not None:
        scheme = replace(scheme, scaling="reciprocal", precision=precision(wide))
    return dequantize_under(t, codes, parameters, scheme, dtype)


def dequantize_under(
    t: Tracer, codes: Tensor, parameters: Parameters, scheme: Scheme, dtype: torch.dtype
) -> Tensor:
    operands = _operands(t, codes, parameters, scheme)
    operands[0] = t.g.apply(Alias(operands[0].shape, numpy_dtype(f"int{8 * codes.itemsize}")), operands[0])
    return t.build(codes.shape, quantization.dequantize, *operands, scheme, parameters.block, to_numpy(dtype))


def fake_quantize(t: Tracer, x: Tensor, parameters: Parameters, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The value and the mask."""
    op = quantization.FakeQuantizeCachemask(scheme, tuple(parameters.block))
    results = dialects.build(op, *map(t.g.unwrap, _operands(t, x, parameters, scheme))).owner.results
    value, mask = (t.traced(t.g.wrap(result), x.shape) for result in results)
    return value, mask


def without_widening(t: Tracer, parameters: Parameters) -> Parameters:
    """With a float64 scale as float32, if that is known to lose nothing."""
    if (scale := parameters.scale).dtype != torch.float64:
        return parameters
    with np.errstate(over="ignore"):
        if (array := t.array(scale)) is not None and np.array_equal(array.astype(np.float32), array):
            return replace(parameters, scale=t.constant(array.astype(np.float32)))
    narrow = t.narrowest(scale)
    return parameters if narrow.dtype == scale.dtype else replace(parameters, scale=narrow.float())


def _operands(t: Tracer, x: Tensor, parameters: Parameters, scheme: Scheme) -> list[Value]:
    with t.folding():
        scale = _shaped(t, x, parameters.scale, parameters.block, "scales")
        zero_point = parameters.zero_point
        zero_point = zero_point if scheme.offset else _zero_point(t, zero_point, scheme.storage)
        zero = None if zero_point is None else _shaped(t, x, zero_point, parameters.block, "zero points")
    return [t.value(x), scale, zero or t.g.constant(0, scheme.storage.container)]


def _blocks(size: Any, step: int) -> Any:
    """The last block of a fixed size may be short."""
    return 1 if not step else -(-size // step) if isinstance(size, int) else size // step


def _shaped(t: Tracer, x: Tensor, parameter: Tensor, block: Sequence[int], what: str) -> Value:
    count = parameter.numel()
    if isinstance(count, int) and count == 1:
        return t.value(parameter.reshape(()))
    shape = [_blocks(size, step) for size, step in zip(x.shape, block, strict=True)]
    if all(isinstance(n, int) for n in (count, *shape)) and count != np.prod(shape):
        raise ShapeError(f"an input of shape {list(x.shape)} needs {np.prod(shape)} {what}, but has {count}")
    return t.value(parameter.reshape(shape))


def _zero_point(t: Tracer, zero_point: Tensor | None, storage: Storage) -> Tensor | None:
    """In the codes' own dtype where it is known to fit, since kernels rely on that bound. None for zero."""
    if zero_point is None or t.fill(zero_point) == 0:
        return None
    zero_point = t.narrowest(zero_point)
    if storage.is_float:
        return zero_point.float()
    codes = getattr(torch, storage.container.name)
    if zero_point.dtype == codes:
        return zero_point
    if (array := t.array(zero_point.double())) is not None:
        limits = np.iinfo(storage.container)
        if np.all((array == np.rint(array)) & (limits.min <= array) & (array <= limits.max)):
            return zero_point.to(codes)
    return zero_point if zero_point.is_floating_point() else zero_point.to(torch.int32)
