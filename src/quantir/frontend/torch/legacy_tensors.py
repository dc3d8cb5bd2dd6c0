"""Stand-ins for the quantized tensors of `torch.ao.quantization`, which torch.export cannot trace.

Each is a fake-quantized tensor that remembers its parameters. Eager mode's vector kernels add the zero point
after rounding, as fake quantization does, and its scalar ones before. With an odd zero point they differ at
every tie, and averages of codes are full of ties.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.rules.own_ops import int_repr
from quantir.torch_internals import is_quantized_op, pytree

_CODES = {torch.quint8: torch.uint8, torch.qint8: torch.int8}

_MOVES = frozenset(
    [
        "__getitem__",
        "chunk",
        "clone",
        "contiguous",
        "detach",
        "dropout",
        "dropout_",
        "expand",
        "flatten",
        "max_pool1d",
        "max_pool2d",
        "max_pool3d",
        "permute",
        "pixel_shuffle",
        "channel_shuffle",
        "repeat",
        "reshape",
        "split",
        "squeeze",
        "t",
        "transpose",
        "unsqueeze",
        "view",
    ]
)
"""Functions whose results hold only values of their input."""

_AVERAGES = frozenset(
    ["interpolate", "mean", *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3))]
)
"""Functions that work on codes, and round their result to codes."""

_KEEP_PARAMETERS = frozenset(
    ["cat", "clamp", "hardtanh", "hardtanh_", "pad", "relu", "relu_", "relu6", "stack"]
)
"""Functions that round their result, and a bound or a filler, to the parameters of their first input."""

_RELAYOUTS = frozenset(["contiguous", "permute", "repeat", "reshape", "transpose", "view"])
"""Functions whose result is not taken to be channels-last, though their input is."""

_VECTOR_LANES = {"AVX2": 8, "AVX512": 16}

_FIXED_PARAMETERS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
"""The scale of these functions' results, and their zero point above the least code."""


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


_QUANTIZED_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "mul": operator.mul,
    "cat": torch.cat,
    "matmul": torch.matmul,
    "hardswish": F.hardswish,
    "leaky_relu": lambda x, slope, _in_place: F.leaky_relu(x, slope),
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    "batch_norm2d": _batch_norm,
    "batch_norm3d": _batch_norm,
}
"""The float form of each op in `torch.ops.quantized` whose last arguments are its result's parameters."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """Stands for a quantized tensor, whose dequantized form is `value`. Its layout chooses eager kernels."""

    value: Tensor
    scale: float
    zero_point: int
    dtype: torch.dtype
    channels_last: bool = False
    is_quantized = True

    def dequantize(self) -> Tensor:
        return self.value

    def __getitem__(self, index: Any) -> Any:
        return self.__torch_function__(Tensor.__getitem__, (), (self, index))

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim", "numel"):
            return getattr(self.value, name)
        method = getattr(Tensor, name)
        return lambda *args, **kwargs: self.__torch_function__(method, (), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(function, "__name__", "").removeprefix("_")
            if function is not Tensor.__getitem__
            else "__getitem__"
        )
        first = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, dict(kwargs or {})))
        if name == "dequantize":
            return first.value
        layout = first.channels_last and name not in _RELAYOUTS
        if is_quantized_op(function) and name != "relu6":
            return _rounded(name, *_quantized_op(name, [*args, *kwargs.values()]), first.dtype, layout)
        if name in _MOVES or (name == "interpolate" and kwargs["mode"].startswith("nearest")):
            return pytree.tree_map_only(
                Tensor,
                lambda value: replace(first, value=value, channels_last=layout),
                function(*args, **kwargs),
            )
        scale, zero_point = first.scale, first.zero_point
        if name in _FIXED_PARAMETERS:
            scale, offset = _FIXED_PARAMETERS[name]
            value, zero_point = function(*args, **kwargs), _limits(first.dtype)[0] + offset
        elif name in _AVERAGES:
            value = first.averaged(name, lambda codes: function(codes, *args[1:], **kwargs))
        elif name in _KEEP_PARAMETERS:
            args, kwargs = pytree.tree_map_only(float, first.representable, (args, kwargs))
            value = (
                F.hardtanh(args[0], 0, first.representable(6))
                if name == "relu6"
                else function(*args, **kwargs)
            )
        else:
            raise UnsupportedError(
                f"`{name}` of a quantized tensor is not supported. Dequantize its input first."
            )
        return _rounded(name, value, scale, zero_point, first.dtype, layout)

    def representable(self, number: float) -> float:
        """The value of the code that eager mode gives a bound or a filler."""
        scale = np.float32(self.scale)
        code = np.rint(np.float32(number * float(1 / scale) + self.zero_point))
        return float((code - self.zero_point) * scale)

    def averaged(self, name: str, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The real result of one of `_AVERAGES`. Sums of codes are exact, so a tie stays one."""
        mean = function((self.value * (1 / self.scale)).round())
        if self.zero_point % 2 == 0:
            return mean.round() * self.scale
        before = (mean + self.zero_point).round() - self.zero_point
        if not (count := self._vectorized_channels(name, mean)):
            return before * self.scale
        axis = -1 - int(name[-2]) if name.endswith("d") else 1
        in_vector = torch.arange(mean.shape[axis]) < count
        in_vector = in_vector.reshape(-1, *[1] * (mean.ndim - 1 - axis % mean.ndim))
        return torch.where(in_vector, mean.round(), before) * self.scale

    def _vectorized_channels(self, name: str, mean: Tensor) -> int:
        """How many channels, from the first, eager mode averages in a vector kernel."""
        if self.value.ndim < 3 or mean.ndim < 2:
            return 0
        channels = self.value.shape[-1 - int(name[-2]) if name.endswith("d") else 1]
        if torch.backends.quantized.engine == "qnnpack" and self.dtype == torch.quint8:
            is_global = self.value.ndim == 4 and all(size == 1 for size in mean.shape[2:])
            if name in ("avg_pool1d", "avg_pool2d") or (name != "interpolate" and is_global):
                return channels
        lanes = _VECTOR_LANES.get(torch.backends.cpu.get_cpu_capability())
        if lanes and (name == "avg_pool3d" or (name.startswith("avg_pool") and self.channels_last)):
            return channels - channels % lanes
        return 0


def _limits(dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in _CODES:
        raise UnsupportedError(f"The model has {dtype} activations. Use torch.quint8 or torch.qint8.")
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def requantize(
    x: Tensor, scale: float, zero_point: int, dtype: torch.dtype, *, channels_last: bool = False
) -> Quantized:
    value = torch.fake_quantize_per_tensor_affine(x, scale, zero_point, *_limits(dtype))
    return Quantized(value, scale, zero_point, dtype, channels_last)


def quantize_per_tensor(x: Tensor, scale: float, zero_point: int, dtype: torch.dtype) -> Quantized:
    limits = _limits(dtype)
    parameters = torch.full((), scale, dtype=torch.float32), torch.full((), zero_point, dtype=torch.int32)
    codes = int_repr(x, *parameters, None, _CODES[dtype])
    value = torch.ops.quantized_decomposed.dequantize_per_tensor(
        codes, scale, zero_point, *limits, codes.dtype
    )
    return Quantized(value, scale, zero_point, dtype)


def _rounded(
    name: str, x: Tensor, scale: float, zero_point: int, dtype: torch.dtype, channels_last: bool
) -> Quantized:
    """Eager mode joins tensors in float and quantizes the result, unless they are channels-last."""
    if name in ("cat", "cat_relu", "stack") and not channels_last:
        return quantize_per_tensor(x, scale, zero_point, dtype)
    return requantize(x, scale, zero_point, dtype, channels_last=channels_last)


def _quantized_op(name: str, arguments: list[Any]) -> tuple[Tensor, float, int]:
    """The real result, and the scale and zero point to round it to."""
    base = name if name in _QUANTIZED_OPS else name.removesuffix("_relu")
    if base not in _QUANTIZED_OPS or (base in ("add", "mul") and len(arguments) != 4):
        raise UnsupportedError(f"torch.ops.quantized.{name} is not supported. Quantize the model with PT2E.")
    *operands, scale, zero_point = arguments
    value = _QUANTIZED_OPS[base](*operands)
    return value if base == name else value.relu(), scale, zero_point
