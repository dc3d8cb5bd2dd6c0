"""torchao's `MXTensor` and `NVFP4Tensor`: small floats, with a scale for each block of the last axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.arithmetic.formats import E8M0
from quantir.errors import UnsupportedError
from quantir.frontend import narrow_ops
from quantir.frontend.torch.subclasses.stand_ins import Weight, handled_by, handler_of

_MANTISSA, _BIAS = 23, 127  # Of float32. An MX scale has the same bias.


def _exponent(size: Tensor) -> Tensor:
    """The biased exponent of a float32 that is not negative."""
    return (size.view(torch.int32) >> _MANTISSA) & 255


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent << _MANTISSA).view(torch.float32)


@dataclass(frozen=True)
class Element:
    """A small float. Without a `dtype`, its codes are bytes that hold its bits."""

    exponent_bits: int
    mantissa_bits: int
    largest: float
    dtype: torch.dtype | None = None

    @property
    def _least_exponent(self) -> int:
        return int(2 - 2 ** (self.exponent_bits - 1))

    @property
    def _sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    def encode(self, x: Tensor) -> Tensor:
        """The codes of float32 numbers, which saturate and round to even."""
        x = x.clamp(-self.largest, self.largest)
        if self.dtype is not None:
            return x.to(self.dtype)
        least = _BIAS + self._least_exponent
        exponent = _exponent(x).clamp(min=least)
        steps = (x.abs() / _power_of_two(exponent - self.mantissa_bits)).round().int()
        return (steps + ((exponent - least) << self.mantissa_bits) + (x < 0).int() * self._sign).to(
            torch.uint8
        )

    def dequantize(self, codes: Tensor, scale: Tensor) -> Tensor:
        if self.dtype is not None or self == _E2M1:
            return narrow_ops.dequantize(codes, scale, None, storage=None if self.dtype else "e2m1")
        fields = (divmod(code, 2**self.mantissa_bits) for code in range(self._sign))
        sizes = [
            math.ldexp(
                (field > 0) + fraction / 2**self.mantissa_bits, max(field - 1, 0) + self._least_exponent
            )
            for field, fraction in fields
        ]
        return narrow_ops.dequantize(codes, scale, None, table=[*sizes, *(-size for size in sizes)])


_E2M1, _E4M3 = Element(2, 1, 6.0), Element(4, 3, 448.0, torch.float8_e4m3fn)
_ELEMENTS = {
    torch.float8_e4m3fn: _E4M3,
    torch.float8_e5m2: Element(5, 2, 57344.0, torch.float8_e5m2),
    "fp6_e2m3": Element(2, 3, 7.5),
    "fp6_e3m2": Element(3, 2, 28.0),
    torch.float4_e2m1fn_x2: _E2M1,
}


def _element(dtype: Any) -> Element:
    if dtype not in _ELEMENTS:
        raise UnsupportedError(f"its elements are {dtype}; supported are {', '.join(map(str, _ELEMENTS))}")
    return _ELEMENTS[dtype]


class _BlockScaled(Weight):
    """`activations` is torchao's record of how a layer quantizes its input, if it does."""

    codes: Tensor
    scales: Tensor

    def __init__(self, tensor: Any, element: Element, **others: Tensor | None) -> None:
        from torchao.prototype.mx_formats.kernels import unpack_uint4
        from torchao.prototype.mx_formats.utils import from_blocked

        codes, scales = tensor.qdata, tensor.scale.view(torch.uint8)
        is_transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
        if is_transposed:
            codes, scales = codes.mT, scales.mT
        codes = unpack_uint4(codes.contiguous().view(torch.uint8)) if element == _E2M1 else codes
        *rows, columns = codes.shape
        if tensor.is_swizzled_scales:
            scales = from_blocked(scales, math.prod(rows), columns // tensor.block_size)
        super().__init__(tensor.dtype, codes=codes, scales=scales.reshape(*rows, -1), **others)
        self.element, self.activations, self.is_transposed = element, tensor.act_quant_kwargs, is_transposed
        if self.activations is not None and codes.ndim != 2:
            raise UnsupportedError(
                f"a weight that quantizes its input must be a matrix, not {list(codes.shape)}"
            )

    def tensor(self) -> Tensor:
        values = self.dequantize().mT if self.is_transposed else self.dequantize()
        return handled_by(self._handle_transposed if self.is_transposed else self.handle, values)

    def handle(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (
            self.activations is not None
            and (result := super().handle(name, function, args, kwargs)) is not NotImplemented
        ):
            return result
        return self._otherwise(name, function, args, kwargs)

    def _handle_transposed(
        self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        is_last = not kwargs and handler_of(args[-1]) == self._handle_transposed
        if self.activations is not None and is_last and name in ("matmul", "__matmul__", "mm", "addmm"):
            return self.linear(args[-2], args[-1].mT, *args[:-2])
        return self._otherwise(name, function, args, kwargs)

    def _otherwise(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "dequantize":
            return args[0].to(next(iter([*args[1:], *kwargs.values()]), None) or self.dtype, copy=True)
        result = function(*args, **kwargs)
        if self.activations is None or not isinstance(result, Tensor) or any(result is x for x in args):
            return result
        if name not in ("t", "T", "mT"):
            raise UnsupportedError(
                f"`{name}` is called on a weight that quantizes its input. Use `F.linear`."
            )
        return handled_by(
            self._handle_transposed if handler_of(args[0]) == self.handle else self.handle, result
        )


def _blocks(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The blocks of the last axis in float32, and the abs-max of each."""
    blocks = x.float().unflatten(-1, (-1, size))
    return blocks, blocks.abs().amax(-1)


def _mx_values(element: Element, codes: Tensor, exponents: Tensor) -> Tensor:
    return element.dequantize(codes, narrow_ops.dequantize(exponents, torch.ones(()), None, table=E8M0))


class MXWeight(_BlockScaled):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, _element(tensor.elem_dtype))

    def dequantize(self) -> Tensor:
        return _mx_values(self.element, self.codes, self.scales).to(self.dtype)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        element, mode = _element(self.activations.elem_dtype), self.activations.scaling_mode.name
        blocks, peak = _blocks(input, self.activations.block_size)
        if mode == "RCEIL":
            # The logarithm is taken of the mantissa, so that it is exact for a power of two.
            mantissa, power = torch.frexp(peak / element.largest)
            exponent = ((2 * mantissa).log2() + (power - 1)).ceil().clamp(-_BIAS, _BIAS).int() + _BIAS
            divisor = _power_of_two(torch.where(exponent == 0, _BIAS, exponent))
        else:
            carries = {
                "FLOOR": 0,
                "CEIL": 2**_MANTISSA - 1,
                "EVEN": 2 ** (_MANTISSA - 1 - element.mantissa_bits),
            }
            if mode not in carries:
                raise UnsupportedError(f"The MX scaling mode {mode} is not supported.")
            exponent = _exponent(peak.view(torch.int32) + carries[mode])
            exponent = (exponent - math.floor(math.log2(element.largest))).clamp(min=0)
            divisor = _power_of_two(exponent.clamp(min=1))
        codes = element.encode(blocks / divisor[..., None]).flatten(-2)
        exponents = torch.where(peak.isnan(), 255, exponent).to(torch.uint8)
        return F.linear(_mx_values(element, codes, exponents).to(input.dtype), weight, bias)


class NVFP4Weight(_BlockScaled):
    tensor_scale: Tensor | None
    input_scale: Tensor | None

    def __init__(self, tensor: Any) -> None:
        super().__init__(
            tensor, _E2M1, tensor_scale=tensor.per_tensor_scale, input_scale=tensor.act_per_tensor_scale
        )
        self.scales = self.scales.view(torch.float8_e4m3fn)

    def dequantize(self) -> Tensor:
        return self._values(self.codes, self.scales, self.tensor_scale).to(self.dtype)

    @staticmethod
    def _values(codes: Tensor, scales: Tensor, tensor_scale: Tensor | None = None) -> Tensor:
        outer = torch.ones(()) if tensor_scale is None else tensor_scale
        return _E2M1.dequantize(codes, _E4M3.dequantize(scales, outer))

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The scales of the two tensors apply to the rounded sum."""
        blocks, peak = _blocks(input, self.activations.block_size)
        outer = self.input_scale
        if self.activations.use_dynamic_per_tensor_scale:
            outer = peak.amax() / (_E4M3.largest * _E2M1.largest)
        divisor = torch.ones(()) if outer is None else outer
        scales = _E4M3.encode(
            (peak / _E2M1.largest / divisor).clamp(min=torch.finfo(torch.float8_e4m3fn).tiny)
        )
        codes = _E2M1.encode(blocks * (1 / divisor / scales.float())[..., None]).flatten(-2)
        operands = [
            self._values(*each).to(input.dtype) for each in ((codes, scales), (self.codes, self.scales))
        ]
        if outer is None and self.tensor_scale is None:
            return F.linear(operands[0], operands[1], bias)
        factor = divisor if self.tensor_scale is None else divisor * self.tensor_scale
        result = F.linear(*operands) * factor.to(input.dtype)
        return result if bias is None else result + bias.to(input.dtype)
