"""ATen's fake-quantize ops. All compute `x * (1f / scale)` in float32, and send NaN to `quant_min`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantir.arithmetic import Scheme, storage_for_range
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.torch.rules import quantization
from quantir.frontend.torch.rules.quantization import Parameters
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.tracer import Tracer

rules = Rules("Fake quantization", folds=False)

FREEZE_ADVICE = (
    "Freeze the observers with `model.apply(torch.ao.quantization.disable_observer)`, or for a PT2E model "
    "with `model.apply(torchao.quantization.pt2e.disable_observer)`."
)

Pair = tuple[Tensor, Tensor]


def _fake_quantize(
    t: Tracer, x: Tensor, parameters: Parameters, low: int, high: int, first: bool = False
) -> Pair:
    """With `first`, the zero point is added before rounding."""
    scheme = Scheme(storage_for_range(min(low, high), high), low, high, "reciprocal", zero_point_first=first)
    with t.folding():
        parameters = replace(parameters, scale=parameters.scale.float())
    if x.dtype == torch.float64:
        return _in_double(x, parameters, scheme)
    return quantization.fake_quantize(t, x, parameters, scheme)


def _in_double(x: Tensor, parameters: Parameters, scheme: Scheme) -> Pair:
    """A float64 input meets the float32 reciprocal. Only the per-tensor op unscales its codes in float32."""
    assert parameters.zero_point is not None
    shape = [size if step else 1 for size, step in zip(x.shape, parameters.block, strict=True)]
    scale, zero_point = parameters.scale.reshape(shape), parameters.zero_point.reshape(shape)
    scaled = x * scale.reciprocal().double()
    codes = (scaled + zero_point).round() if scheme.zero_point_first else scaled.round() + zero_point
    mask = (codes >= scheme.quant_min) & (codes <= scheme.quant_max)
    codes = torch.where(codes.isnan(), scheme.quant_min, codes.clamp(scheme.quant_min, scheme.quant_max))
    centred = codes - zero_point
    return ((centred if any(parameters.block) else centred.float()) * scale).double(), mask


def _check_zero_point(t: Tracer, zero_point: Any, low: int, high: int) -> None:
    values = t.array(zero_point) if isinstance(zero_point, Tensor) else zero_point
    if values is not None and not all(low <= value <= high for value in getattr(values, "flat", [values])):
        raise InvalidModelError(f"a zero point lies outside the quantized range [{low}, {high}]")


@rules("aten.fake_quantize_per_tensor_affine", first=True)
@rules("aten.fake_quantize_per_tensor_affine_cachemask")
def per_tensor_cachemask(t: Tracer, x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> Pair:
    if isinstance(zero_point, int):
        _check_zero_point(t, zero_point, low, high)
    return _fake_quantize(t, x, Parameters.per_tensor(x, scale, zero_point), low, high)


@rules("aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def tensor_parameters_cachemask(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int
) -> Pair:
    on = enabled.reshape(()).long() >= 1
    if t.fill(on) is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    if zero_point.is_floating_point():
        zero_point = zero_point.int()
    value, mask = per_tensor_cachemask(t, x, scale, zero_point, low, high)
    return (value, mask) if t.fill(on) else (torch.where(on, value, x), mask | ~on)


@rules("aten.fake_quantize_per_channel_affine", "quantized_decomposed.fake_quant_per_channel", first=True)
@rules("aten.fake_quantize_per_channel_affine_cachemask")
def per_channel_cachemask(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int
) -> Pair:
    is_float = zero_point.is_floating_point()
    if not is_float:
        _check_zero_point(t, zero_point, low, high)
    return _fake_quantize(t, x, Parameters.per_axis(x, scale, zero_point, axis), low, high, is_float)


@rules("aten.fake_quantize_per_tensor_affine.tensor_qparams")
def tensor_parameters(t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    return tensor_parameters_cachemask(t, x, scale, zero_point, t.constant(1), low, high)[0]


@rules("aten._fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, _gradient_factor: float
) -> Tensor:
    return per_tensor_cachemask(t, x, scale[0], zero_point[0].round().clamp(low, high).int(), low, high)[0]


@rules("aten._fake_quantize_learnable_per_channel_affine")
def learnable_per_channel(
    t: Tracer, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int, _factor: float
) -> Tensor:
    return per_channel_cachemask(t, x, scale, zero_point.round().clamp(low, high).int(), axis, low, high)[0]


@rules("aten.fused_moving_avg_obs_fake_quant", first=True)
@rules("aten._fused_moving_avg_obs_fq_helper")
def fused_cachemask(t: Tracer, x: Tensor, observing: Tensor, enabled: Tensor, *rest: Any) -> Pair:
    """Even with its observer off, this op derives its parameters afresh from the recorded range."""
    *state, _, low, high, axis, per_row, _ = rest
    recorded = [t.data(tensor) for tensor in state]
    if t.fill(observing) != 0 or any(data is None for data in recorded):
        raise UnsupportedError(f"its observer is still collecting statistics. {FREEZE_ADVICE.rstrip('.')}")
    if t.fill(enabled) == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    with t.eagerly():
        copies = [data.clone() for data in recorded if data is not None]
        probe = torch.zeros(
            [int(size) if per_row and i == axis % x.ndim else 1 for i, size in enumerate(x.shape)]
        )
        flags = torch.zeros(1, dtype=torch.int64), torch.ones(1, dtype=torch.int64)
        torch.ops.aten.fused_moving_avg_obs_fake_quant(probe, *flags, *copies, *rest[len(state) :])
    scale, zero_point = map(t.constant, copies[2:])
    if not per_row:
        return tensor_parameters_cachemask(t, x, scale, zero_point, enabled, low, high)
    value, mask = per_channel_cachemask(t, x, scale, zero_point, axis, low, high)
    on = enabled.reshape(()) != 0
    return (value, mask) if t.fill(on) else (torch.where(on, value, x), mask | ~on)


@rules("aten._fused_moving_avg_obs_fq_helper_functional")
def fused_functional(t: Tracer, *arguments: Any) -> tuple[Tensor, ...]:
    """The state comes back as it was: the parameters that the op writes are never read."""
    return (*fused_cachemask(t, *arguments), *arguments[3:7])
