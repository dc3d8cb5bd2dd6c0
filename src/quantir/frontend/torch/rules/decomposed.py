"""The `quantized_decomposed` ops that PT2E emits.

They are written in Python, so their arithmetic follows type promotion: a float64 tensor of scales makes the
whole op float64, while a Python float only has its reciprocal taken in float64. NaN quantizes to code 0.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic import Scheme
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.torch.dtypes import FLOAT8, compute_dtype, name_of
from quantir.frontend.torch.rules import affine, quantization
from quantir.frontend.torch.rules.quantization import Parameters, without_widening
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("PT2E", folds=False)

Pair = tuple[Tensor, Tensor]


def _named(*names: str) -> Any:
    return rules(*(f"quantized_decomposed.{name}" for name in names))


def _limit(t: Tracer, bound: int | Tensor) -> int:
    value = t.fill(bound) if isinstance(bound, Tensor) else bound
    if value is None:
        raise UnsupportedError("quant_min and quant_max must be constants")
    return int(value)


def _dequantize(t: Tracer, codes: Tensor, parameters: Parameters, dtype: torch.dtype | None) -> Tensor:
    """A code times a float32 number is exact in float64, so rounding that equals multiplying in float32."""
    dtype = dtype or torch.float32
    if codes.dtype.itemsize <= 2 and dtype == torch.float32:
        parameters = without_widening(t, parameters)
    return quantization.dequantize(t, codes, parameters, dtype, parameters.scale.dtype)


@_named("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_tensor.tensor2")
def quantize_per_tensor(
    t: Tracer, x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype
) -> Tensor:
    parameters = Parameters.per_tensor(x, scale, zero_point)
    low, high = _limit(t, low), _limit(t, high)
    if dtype in FLOAT8:  # Even these are rounded to whole numbers first.
        factor = parameters.scale.reshape(()).double().reciprocal().float()
        return ((x.float() * factor).round() + zero_point).clamp(low, high).to(dtype)
    scheme = Scheme(name_of(dtype), low, high, "reciprocal", nan="zero")
    return quantization.quantize(t, x, without_widening(t, parameters), scheme)


@_named("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_tensor.tensor2")
def dequantize_per_tensor(t: Tracer, codes: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Tensor:
    *_, declared, dtype = rest
    _check_codes(codes, declared)
    dtype = dtype or torch.float32
    parameters = without_widening(t, Parameters.per_tensor(codes, scale, zero_point))
    return quantization.dequantize(t, codes, parameters, dtype, compute_dtype(dtype))


def _check_codes(codes: Tensor, declared: torch.dtype) -> None:
    if codes.dtype != declared:
        raise InvalidModelError(f"the codes are {name_of(codes.dtype)}, but are declared {name_of(declared)}")


@_named("quantize_per_channel")
def quantize_per_channel(
    t: Tracer,
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor,
    axis: int,
    low: int,
    high: int,
    dtype: torch.dtype,
) -> Tensor:
    parameters = Parameters.per_axis(x, scales, zero_points, axis)
    return affine.quantize_promoted(t, x.to(compute_dtype(x.dtype)), parameters, low, high, dtype)


@_named("dequantize_per_channel")
def dequantize_per_channel(
    t: Tracer, codes: Tensor, scales: Tensor, zero_points: Tensor | None, axis: int, *rest: Any
) -> Tensor:
    *_, declared, dtype = rest
    _check_codes(codes, declared)
    return _dequantize(t, codes, Parameters.per_axis(codes, scales, zero_points, axis), dtype)


def _per_group(x: Tensor, scales: Tensor, zero_points: Tensor | None, group: int = 0) -> Parameters:
    """Without a `group`, each token has its own parameters."""
    whole_rows = not group or (scales.shape[-1] == 1 and group >= x.shape[-1])
    return Parameters(scales, zero_points, [*[1] * (x.ndim - 1), 0 if whole_rows else group])


@_named("quantize_per_token", "quantize_per_channel_group")
def quantize_per_group(t: Tracer, x: Tensor, scales: Tensor, zero_points: Tensor, *rest: Any) -> Tensor:
    low, high, dtype, *group = rest
    parameters = _per_group(x, scales, zero_points, *group)
    return affine.quantize_promoted(t, x, parameters, low, high, dtype, first=True)


@_named("dequantize_per_token", "dequantize_per_channel_group")
def dequantize_per_group(t: Tracer, codes: Tensor, scales: Tensor, zero_points: Any, *rest: Any) -> Tensor:
    _low, _high, _declared, *group, dtype = rest
    return _dequantize(t, codes, _per_group(codes, scales, zero_points, *group), dtype)


@_named("convert_element_type.no_fuse")
def convert_element_type(t: Tracer, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


# Parameters chosen at run time. A zero point passes through the codes' dtype, which records its range.


def _range_with_zero(x: Tensor, axes: list[int]) -> Pair:
    return x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)


@_named("choose_qparams.tensor")
def choose(t: Tracer, x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> Pair:
    least, most = (bound.reshape(1) for bound in _range_with_zero(x, []))
    scale = ((most - least) / float(high - low)).float().clamp(min=eps)
    zero_point = (low - torch.round(least / scale)).clamp(low, high)
    return scale.double(), zero_point.to(dtype).long()


@_named("choose_qparams_symmetric.tensor")
def choose_symmetric(t: Tracer, x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> Pair:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).float().clamp(min=eps)
    return scale.double(), torch.full((1,), 128 if dtype == torch.uint8 else 0)


@_named("choose_qparams_per_token")
def choose_per_token(t: Tracer, x: Tensor, dtype: torch.dtype) -> Pair:
    largest = x.abs().amax(-1, keepdim=True)
    scales = (largest.float() if x.dtype == torch.float16 else largest).clamp(min=1e-5) / 127
    return scales, torch.zeros_like(scales)


@_named("choose_qparams_per_token_asymmetric", "_choose_qparams_per_token_asymmetric_impl")
def choose_per_token_asymmetric(t: Tracer, x: Tensor, dtype: torch.dtype) -> Pair:
    """The zero point comes from whichever end of the range it fits with less error."""
    least, most = _range_with_zero(x, [-1])
    scales = ((most - least) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    least, most = least / scales, most / scales
    zero_points = torch.where((-128 + least) + (127 + most) > 0, -128 - least, 127 - most)
    return scales.double(), zero_points.clamp(-128, 127).round().to(torch.int8).long()
