"""The ops of the layers that `quantir.quantize` and `quantir.load_checkpoint` make."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from quantir.arithmetic import Scheme
from quantir.frontend import narrow_ops  # noqa: F401  (registers the ops, which a .pt2 file may name)
from quantir.frontend.torch.dtypes import name_of
from quantir.frontend.torch.rules import affine, quantization
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Quantir's own layers", folds=False)


def _scheme(dtype: torch.dtype, low: int | None = None, high: int | None = None) -> Scheme:
    if dtype.is_floating_point:
        return Scheme(name_of(dtype), low, high)
    return Scheme(name_of(dtype), low, high, zero_point_first=True, nan="zero")


@rules("quantir.quantize")
def quantize(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    parameters = replace(affine.by_shape(x, scale), zero_point=zero_point)
    return quantization.quantize(t, x, parameters, _scheme(dtype, low, high), dtype)


@rules("quantir.dequantize")
def dequantize(t: Tracer, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    parameters = replace(affine.by_shape(codes, scale), zero_point=zero_point)
    return quantization.dequantize(t, codes, parameters, Scheme(name_of(codes.dtype)), torch.float32)
