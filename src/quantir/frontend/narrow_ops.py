"""`torch.ops.quantir`: compressed-tensors' arithmetic, as ops that stay whole in an exported graph.

    code  = clamp(round(value / scale + zero_point))      a true division; ties go to even
    value = (code - zero_point) * scale

PyTorch's own quantization ops multiply by a reciprocal, which rounds differently near ties. These two are
composites, so every tool but Quantir's importer sees the ATen ops below.

A scale and its zero point have rank 0 or the data's rank, and each of their axes divides that of the data.
"""

import torch
from torch import Tensor

_library = torch.library.Library("quantir", "DEF")


def _spread(parameter: Tensor, data: Tensor) -> Tensor:
    """The parameter in float32, repeated along the axes on which it does not broadcast."""
    parameter = parameter.float()
    for axis, (count, size) in enumerate(zip(parameter.shape, data.shape, strict=False)):
        if isinstance(count, int) and 1 < count < size:
            parameter = parameter.repeat_interleave(size // count, axis)
    return parameter


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    scaled = x / _spread(scale, x)
    if zero_point is not None:
        scaled = scaled + _spread(zero_point, x)
    return (scaled if dtype.is_floating_point else scaled.round()).clamp(low, high).to(dtype)


def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    values = codes.float() if zero_point is None else codes.float() - _spread(zero_point, codes)
    return values * _spread(scale, codes)


for _name, _function in (("quantize", _quantize), ("dequantize", _dequantize)):
    _library.define(torch.library.infer_schema(_function, mutates_args=(), op_name=_name))
    _library.impl(_name, _function, "CompositeImplicitAutograd")

quantize, dequantize = torch.ops.quantir.quantize.default, torch.ops.quantir.dequantize.default
