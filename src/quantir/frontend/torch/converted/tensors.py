"""Stand-ins for PyTorch's quantized tensors, which torch.export cannot trace.

Eager mode rounds in two ways. `torch.quantize_per_tensor` and the scalar kernels add the zero point before
rounding, as `quantize` does. The vector kernels add it afterwards, as `requantize` does. With an odd zero
point the two differ at every tie.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.own_ops import QUANTIZED_DTYPES, int_repr

decomposed = torch.ops.quantized_decomposed

CODES = {quantized: codes for codes, quantized in QUANTIZED_DTYPES.items()}


@dataclass(eq=False)
class Quantized:
    """`data` is either the codes, or the real numbers that they stand for, with eager mode's strides.

    The parameters are numbers, unless they are chosen at run time or vary along `axis`.
    """

    data: Tensor
    scale: Any
    zero_point: Any
    dtype: torch.dtype
    axis: int | None = None

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @staticmethod
    def of(tensor: Tensor) -> Quantized:
        """For a real quantized tensor."""
        limits(tensor.dtype)
        if tensor.qscheme() == torch.per_tensor_affine:
            return Quantized(tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)
        parameters = tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points()
        return Quantized(tensor.int_repr(), *parameters, tensor.dtype, tensor.q_per_channel_axis())

    @property
    def value(self) -> Tensor:
        if self.data.is_floating_point():
            return self.data
        options = (*limits(self.dtype), self.data.dtype)
        if self.axis is not None:
            return decomposed.dequantize_per_channel(
                self.data, self.scale, self.zero_point, self.axis, *options
            )
        return decomposed.dequantize_per_tensor(self.data, self.scale, self.zero_point, *options)

    @property
    def codes(self) -> Tensor:
        if not self.data.is_floating_point():
            return self.data
        options = (*limits(self.dtype), CODES[self.dtype])
        return decomposed.quantize_per_tensor(self.data, self.scale, self.zero_point, *options)

    @property
    def channels_last(self) -> bool:
        """Eager mode has other kernels for this layout."""
        return self.data.ndim > 2 and statically_known_true(self.data.stride(1) == 1)

    def holding(self, data: Tensor) -> Quantized:
        """Other codes or values with the same parameters."""
        if self.axis is not None:
            raise UnsupportedError(
                "A tensor that is quantized per channel can only be dequantized, or be a layer's weight."
            )
        return replace(self, data=data)

    def rounding(self, value: Tensor) -> Quantized:
        """Any real numbers, quantized with the same parameters."""
        return quantize(value, self.scale, self.zero_point, self.dtype)


def limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in CODES:
        raise UnsupportedError(f"The model has a {dtype} tensor. Use torch.quint8 or torch.qint8.")
    return torch.iinfo(CODES[dtype]).min, torch.iinfo(CODES[dtype]).max


def quantize(
    x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype, axis: int | None = None
) -> Quantized:
    limits(dtype)
    if isinstance(scale, Tensor):
        parameters = scale, zero_point
    else:
        parameters = torch.full((), scale, dtype=torch.float32), torch.full((), zero_point, dtype=torch.int32)
    return Quantized(int_repr(x, *parameters, axis, CODES[dtype]), scale, zero_point, dtype, axis)


def requantize(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Quantized:
    value = torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *limits(dtype))
    return Quantized(value, scale, zero_point, dtype)


def as_channels_last(x: Tensor) -> Tensor:
    if x.ndim == 3:
        return as_channels_last(x.unsqueeze(2)).squeeze(2)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.contiguous(memory_format=formats[x.ndim]) if x.ndim in formats else x


def real(argument: Any) -> Any:
    """The dequantized form of a quantized tensor, or of each in a list. Anything else is left as it is."""
    if type(argument) in (list, tuple):
        return type(argument)(map(real, argument))
    return argument.value if isinstance(argument, Quantized) else argument
