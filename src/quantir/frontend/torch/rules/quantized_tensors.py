"""The codes of a quantized tensor, such as one of `torch.quint8`, as an op that torch.export can trace."""

from __future__ import annotations

import torch
from torch import Tensor

from quantir.arithmetic import Scheme
from quantir.frontend.torch.dtypes import name_of
from quantir.frontend.torch.rules import quantization
from quantir.frontend.torch.rules.quantization import Parameters
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Quantized tensors", folds=False)

QUANTIZED_DTYPES = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}


@torch.library.custom_op("quantir::int_repr", mutates_args=())
def int_repr(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, dtype: torch.dtype) -> Tensor:
    if axis is None:
        return torch.quantize_per_tensor(x, scale, zero_point, QUANTIZED_DTYPES[dtype]).int_repr()
    return torch.quantize_per_channel(x, scale, zero_point, axis, QUANTIZED_DTYPES[dtype]).int_repr()


int_repr.register_fake(lambda x, scale, zero_point, axis, dtype: torch.empty_like(x, dtype=dtype))


@rules("quantir.int_repr")
def quantize(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, dtype: torch.dtype
) -> Tensor:
    """Eager mode adds the zero point before rounding: per tensor, in a fused multiply-add."""
    scheme = Scheme(name_of(dtype), scaling="reciprocal", zero_point_first=True, fused=axis is None)
    if axis is None:
        parameters = Parameters.per_tensor(t, x, scale.float(), zero_point)
    else:
        parameters = Parameters.per_axis(x, scale.float(), zero_point, axis)
    return quantization.quantize(t, x, parameters, scheme, dtype)
