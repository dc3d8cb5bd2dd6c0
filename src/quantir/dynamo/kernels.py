"""Fake quantization and its gradients as compiled kernels, each compiled once for all sizes.

A kernel sees its data in memory order, as a vector or as [outer, channels, inner]. The scale and the zero
point are inputs, because they change as a model trains.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from quantir.api.compiled import Compiled
from quantir.dynamo import layout
from quantir.dynamo.options import Options

aten = torch.ops.aten


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The value, and the mask of the elements that were in range."""
    if x.ndim == 3:
        return aten.fake_quantize_per_channel_affine_cachemask(x, scale, zero_point, 1, low, high)
    enabled = torch.ones(1, dtype=torch.int64)
    return aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, scale, zero_point, enabled, low, high
    )


def straight_through(gradient: Tensor, mask: Tensor) -> tuple[Tensor]:
    return (gradient * mask,)


def learnable_gradients(
    x: Tensor, gradient: Tensor, scale: Tensor, zero_point: Tensor, factor: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `x`, and each element's share in those of the scale and the zero point."""
    scale, zero_point, factor = (p.reshape(-1, 1) if x.ndim == 3 else p for p in (scale, zero_point, factor))
    inverse = 1 / scale
    # Unlike its forward, PyTorch's backward adds the zero point before rounding, in one fused multiply-add.
    codes = (x.double() * inverse.double() + zero_point.double()).float().round()
    inside = (codes >= low) & (codes <= high)
    steps = codes.clamp(low, high) - zero_point
    to_scale = torch.where(inside, gradient * (steps * scale - x) * inverse, gradient * steps) * factor
    return gradient * inside, to_scale, torch.where(inside, 0.0, -gradient * scale * factor)


class _Kernel(nn.Module):
    def __init__(self, function: Callable[..., Any], constants: tuple[int, ...]) -> None:
        super().__init__()
        self.function, self.constants = function, constants

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.constants)


_compiled: dict[tuple[Any, ...], Compiled] = {}


def run(
    options: Options,
    function: Callable[..., Any],
    data: list[Tensor],
    parameters: list[Tensor],
    axis: int | None = None,
    constants: tuple[int, ...] = (),
) -> list[Tensor]:
    """`function(*data, *parameters, *constants)`, compiled. Results are laid out as `data[0]` is.

    Each of `parameters` has one element, or one for each index of `axis`.
    """
    order = layout.memory_order(data[0]) or list(range(data[0].ndim))
    data = [tensor.detach().permute(order) for tensor in data]
    shape = data[0].shape
    sizes = [shape.numel()]
    if axis is not None:
        position = order.index(axis)
        sizes = [math.prod(shape[:position]), shape[position], math.prod(shape[position + 1 :])]
    inputs = [tensor.reshape(sizes) for tensor in data] + [p.detach().reshape(-1) for p in parameters]

    key = (options, function, constants, axis is None, *(tensor.dtype for tensor in inputs))
    if key not in _compiled:
        _compiled[key] = _compile(options, _Kernel(function, constants), inputs, len(data), axis is not None)
    return [layout.undo(result.view(shape), order) for result in _compiled[key](*inputs)]


def _compile(
    options: Options, kernel: _Kernel, inputs: list[Tensor], data: int, per_channel: bool
) -> Compiled:
    examples, dynamic = [], []
    channels = Dim("channels")
    axes = (Dim("outer"), channels, Dim("inner")) if per_channel else (Dim("elements"),)
    for index, tensor in enumerate(inputs):
        dims = axes if index < data else (channels,) if per_channel else (Dim.STATIC,)
        examples.append(torch.ones([1 if dim is Dim.STATIC else 2 for dim in dims], dtype=tensor.dtype))
        dynamic.append(dims)
    return options.compile(kernel, examples, (tuple(dynamic),))
