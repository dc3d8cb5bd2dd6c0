"""`torch.ops.quantir`: the ops of the layers that `quantir.quantize` and `quantir.load_checkpoint` make, and
one that torch.export can trace for the codes of a quantized tensor, such as one of `torch.quint8`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic import Scheme
from quantir.arithmetic.scheme import Scaling
from quantir.errors import UnsupportedError
from quantir.frontend import narrow_ops  # noqa: F401  (registers the ops, which a .pt2 file may name)
from quantir.frontend.torch.dtypes import name_of
from quantir.frontend.torch.rules import affine, quantization
from quantir.frontend.torch.rules.quantization import Parameters
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Quantir's own ops", folds=False)

QUANTIZED_DTYPES = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}


@rules("quantir.quantize")
def quantize(t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor | None, *format_: Any) -> Tensor:
    low, high, dtype, block, storage = format_
    parameters = Parameters(scale, zero_point, block) if block else affine.by_shape(x, scale, zero_point)
    scheme = Scheme(storage or name_of(dtype), low, high)
    if not dtype.is_floating_point:
        scheme = replace(scheme, zero_point_first=not scheme.storage.is_float, nan="zero")
    if zero_point is not None and scheme.storage.dtype != name_of(dtype):
        raise UnsupportedError(f"codes of {storage} take no zero point")
    return quantization.quantize(t, x, parameters, scheme)


@rules("quantir.dequantize")
def dequantize(t: Tracer, codes: Tensor, scale: Tensor, zero_point: Tensor | None, *format_: Any) -> Tensor:
    block, storage, table, offset, divides = format_
    parameters = Parameters(scale, zero_point, block) if block else affine.by_shape(codes, scale, zero_point)
    scaling: Scaling = "multiply" if divides else "divide"
    offset = offset and zero_point is not None
    scheme = Scheme(storage or name_of(codes.dtype), scaling=scaling, table=table or (), offset=offset)
    return quantization.dequantize_under(t, codes, parameters, scheme, torch.float32)


@torch.library.custom_op("quantir::int_repr", mutates_args=())
def int_repr(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, dtype: torch.dtype) -> Tensor:
    if axis is None:
        return torch.quantize_per_tensor(x, scale, zero_point, QUANTIZED_DTYPES[dtype]).int_repr()
    return torch.quantize_per_channel(x, scale, zero_point, axis, QUANTIZED_DTYPES[dtype]).int_repr()


int_repr.register_fake(lambda x, scale, zero_point, axis, dtype: torch.empty_like(x, dtype=dtype))


@rules("quantir.int_repr")
def quantize_as_tensor(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, dtype: torch.dtype
) -> Tensor:
    """Eager mode adds the zero point before rounding: per tensor, in a fused multiply-add."""
    scheme = Scheme(name_of(dtype), scaling="reciprocal", zero_point_first=True, fused=axis is None)
    return quantization.quantize(t, x, Parameters.per_axis(x, scale.float(), zero_point, axis), scheme)
