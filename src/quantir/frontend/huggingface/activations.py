"""Round activations, keys and values to codes and back, in float32 and with ops that compile."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn

from quantir.frontend.narrow_ops import dequantize, quantize

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

CodeType = Literal["int8", "fp8", "fp4"]
ScaleRule = Literal["float32", "nvfp4", "modelopt", "mx", "ue8m0"]

_DTYPES = {"int8": torch.int8, "fp8": FP8, "fp4": torch.uint8}
_LARGEST = {"fp8": int(FP8_MAX), "fp4": 6}
_SMALLEST_E8M0 = 2.0**-127
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value")


def to_codes(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    storage: CodeType,
    bits: int,
    block: list[int] | None = None,
    narrow_range: bool = False,
) -> torch.Tensor:
    low, high = _code_range(storage, bits, narrow_range)
    name = "e2m1" if storage == "fp4" else None
    codes: torch.Tensor = quantize(x, scale, zero_point, low, high, _code_type(storage, bits), block, name)
    return codes


def _code_type(storage: CodeType, bits: int) -> torch.dtype:
    return torch.int16 if bits > 8 else _DTYPES[storage]


def _code_range(storage: CodeType, bits: int, narrow_range: bool) -> tuple[int, int]:
    if storage in _LARGEST:
        return -_LARGEST[storage], _LARGEST[storage]
    return -(2 ** (bits - 1)) + narrow_range, 2 ** (bits - 1) - 1


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds activations to codes and back.

    A `scale` and a `zero_point` are for the whole tensor, or as tuples for each head of keys or values.
    Without a `scale`, one is chosen on each call: for each token, for each `group_size` of a token's
    features, or for the whole tensor. A zero point is then chosen with it, unless it is `symmetric`.
    A `narrow_range` leaves out the least integer code, so that the largest magnitude has a code of its own.
    A symmetric scale follows from the largest magnitude `p`, the largest code `m` and the `global_scale` `g`:

    | `scale_rule` | Scale                                                                         |
    |--------------|-------------------------------------------------------------------------------|
    | `float32`    | `p / m`                                                                       |
    | `nvfp4`      | `e4m3(g * (p / m)) / g`                                                       |
    | `modelopt`   | `e4m3(p / (m * g)) * g`                                                       |
    | `mx`         | the power of two of `p`, rounded up from 1.75 times one, over that of `m`     |
    | `ue8m0`      | `p / m`, rounded up to a power of two                                         |
    """

    storage: CodeType
    scale: float | tuple[float, ...] | None = None
    zero_point: float | tuple[float, ...] = 0
    per_token: bool = True
    group_size: int | None = None
    symmetric: bool = True
    bits: int = 8
    scale_rule: ScaleRule = "float32"
    global_scale: float = 1.0
    narrow_range: bool = False

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.scale is None:
            scale, zero_point = self._choose_parameters(x)
        else:
            scale, zero_point = _constant(self.scale), _constant(self.zero_point) if self.zero_point else None
        block = [*[1] * (x.dim() - 1), self.group_size] if self.group_size else None
        codes = to_codes(x, scale, zero_point, self.storage, self.bits, block, self.narrow_range)
        values: torch.Tensor = dequantize(
            codes, scale, zero_point, block, "e2m1" if self.storage == "fp4" else None
        )
        return values

    def _choose_parameters(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        low, high = _code_range(self.storage, self.bits, self.narrow_range)
        if self.symmetric:
            return self._symmetric_scale(self._largest(x.abs()), (high - low) / 2), None
        below, above = self._largest(-x).clamp(min=0), self._largest(x).clamp(min=0)
        scale = _nonzero((above + below) / (high - low))
        zero_point = (low + below / scale).clamp(max=high)
        zero_point = zero_point.round() if self.storage == "int8" else zero_point
        return scale, zero_point.to(_code_type(self.storage, self.bits))

    def _largest(self, values: torch.Tensor) -> torch.Tensor:
        if not self.group_size:
            return values.amax(-1, keepdim=True) if self.per_token else values.amax()
        groups = -(-values.shape[-1] // self.group_size)
        size = min(self.group_size, values.shape[-1])
        if missing := groups * size - values.shape[-1]:
            values = F.pad(values, (0, missing))
        return values.unflatten(-1, (groups, size)).amax(-1)

    def _symmetric_scale(self, peak: torch.Tensor, largest: float) -> torch.Tensor:
        outer = _constant(self.global_scale) if self.global_scale != 1 else 1.0
        match self.scale_rule:
            case "nvfp4":
                return _nonzero(_to_e4m3(outer * (peak / largest)), torch.finfo(FP8).eps) / outer
            case "modelopt":
                return _to_e4m3(peak / (largest * outer)) * outer
            case "mx":
                unit = 2.0 ** (int(largest).bit_length() - 1)
                return (_power_of_two(peak, carry=1 << 21) / unit).clamp(min=_SMALLEST_E8M0)
            case "ue8m0":
                return _power_of_two(_nonzero(peak / largest), carry=(1 << 23) - 1)
        return _nonzero(peak / largest)


BLOCK_INT8 = InputQuantizer("int8", group_size=32, narrow_range=True)
"""Codes from -127 to 127, with a float32 scale for each 32. The CPU has integer kernels for such blocks."""


def _constant(value: float | tuple[float, ...]) -> torch.Tensor:
    if isinstance(value, tuple):
        return torch.tensor(value, dtype=torch.float32).reshape(1, -1, 1, 1)
    return torch.scalar_tensor(value, dtype=torch.float32)


def _nonzero(scale: torch.Tensor, instead: float = torch.finfo(torch.float32).eps) -> torch.Tensor:
    return torch.where(scale == 0, instead, scale)


def _to_e4m3(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(max=FP8_MAX).to(FP8).float()


def _power_of_two(x: torch.Tensor, carry: int) -> torch.Tensor:
    """The exponent alone, after `carry` is added to the mantissa."""
    return ((x.view(torch.int32) + carry) & 0x7F800000).view(torch.float32)


class CacheQuantizer(nn.Module):
    """Rounds the keys and values of an attention layer where they enter the cache, even if there is none."""

    def __init__(self, keys: InputQuantizer, values: InputQuantizer) -> None:
        super().__init__()
        self.keys, self.values, self.enabled = keys, values, True

    def attach(self, attention: nn.Module) -> None:
        attention.add_module("cache_quantizer", self)
        attention.register_forward_pre_hook(_intercept_cache, with_kwargs=True)

    def forward(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.enabled:
            return keys, values
        return self.keys(keys.float()).to(keys.dtype), self.values(values.float()).to(values.dtype)

    def extra_repr(self) -> str:
        return f"keys={self.keys}, values={self.values}"


@dataclass(frozen=True)
class _RoundingCache:
    quantizer: CacheQuantizer
    cache: Any

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rounded = self.quantizer(keys, values)
        return rounded if self.cache is None else self.cache.update(*rounded, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)


def _intercept_cache(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = list(inspect.signature(attention.forward).parameters)
    name = next(each for each in _CACHE_ARGUMENTS if each in names)
    given = dict(zip(names, args, strict=False)) | kwargs
    return (), given | {name: _RoundingCache(attention.cache_quantizer, given.get(name))}
