"""Normalization and softmax. Half inputs are computed in float32 and rounded once, as in eager mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantir.frontend.torch.dtypes import compute_dtype
from quantir.frontend.torch.rules.table import Rules
from quantir.frontend.torch.symbols import Size
from quantir.frontend.torch.tracer import Tracer
from quantir.graph import composites, normalization
from quantir.torch_internals import OpOverload

aten = torch.ops.aten
rules = Rules("Normalization")


def _wide(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _normalize(t: Tracer, x: Tensor, axes: Sequence[int], eps: float, centre: bool = True) -> Tensor:
    return t.build(x.shape, composites.normalize, _wide(x), axes, eps, centre)


def _affine(
    t: Tracer, x: Tensor, weight: Tensor | None, bias: Tensor | None, axis: int | None = None
) -> Tensor:
    return t.build(x.shape, normalization.affine, x, weight, bias, axis)


@rules("aten.layer_norm")
def layer_norm(
    t: Tracer, x: Tensor, shape: list[Size], weight: Tensor | None, bias: Tensor | None, eps: float, *_: Any
) -> Tensor:
    return _affine(t, _normalize(t, x, range(-len(shape), 0), eps), weight, bias).to(x.dtype)


@rules("aten.native_layer_norm")
def native_layer_norm(t: Tracer, x: Tensor, shape: list[Size], *options: Any) -> tuple[Tensor, ...]:
    kept = [*x.shape[: -len(shape)], *[1] * len(shape)]
    statistics = composites.statistics(t.g, t.value(x), range(-len(shape), 0), options[-1])
    return layer_norm(t, x, shape, *options), *(t.traced(each, kept).to(x.dtype) for each in statistics)


@rules("aten.rms_norm")
def rms_norm(t: Tracer, x: Tensor, shape: list[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    eps = torch.finfo(compute_dtype(x.dtype)).eps if eps is None else eps
    return _affine(t, _normalize(t, x, range(-len(shape), 0), eps, centre=False), weight, None).to(x.dtype)


@rules("aten.group_norm")
def group_norm(
    t: Tracer, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _cudnn: bool
) -> Tensor:
    t.symbols.require(x.shape[1] % groups == 0)
    normal = t.build(x.shape, normalization.normalize_groups, _wide(x), groups, 1, eps)
    return _affine(t, normal, weight, bias, axis=1).to(x.dtype)


@rules.each("batch_norm instance_norm")
def by_statistics(op: OpOverload, t: Tracer, x: Tensor, *arguments: Any) -> Tensor:
    """One that updates its running statistics is functionalized into another op."""
    weight, bias, mean, variance, from_input, _momentum, eps, _cudnn = arguments
    if from_input:
        axes = [0, *range(2, x.ndim)] if op is aten.batch_norm.default else range(2, x.ndim)
        return _affine(t, _normalize(t, x, axes, eps), weight, bias, axis=1).to(x.dtype)
    factor = _affine(t, 1 / torch.sqrt(_wide(variance) + eps), weight, None)
    offset = _affine(t, -_wide(mean) * factor, None, bias)
    return _affine(t, _wide(x), factor, offset, axis=1).to(x.dtype)


@rules("aten._native_batch_norm_legit_no_training")
def inference_batch_norm(t: Tracer, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, momentum, eps = arguments
    return aten.batch_norm.default(x, *tensors, False, momentum, eps, False), x.new_zeros(0), x.new_zeros(0)


@rules.each("_softmax _log_softmax")
def softmax(op: OpOverload, t: Tracer, x: Tensor, axis: int, to_float: bool) -> Tensor:
    x = _wide(x) if to_float else x
    return t.build(x.shape, composites.softmax, x, [axis] if x.ndim else [], "log" in op.name())
