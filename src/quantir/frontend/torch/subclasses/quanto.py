"""optimum-quanto's weights, and the hooks with which its layers quantize their inputs and outputs."""

# ruff: noqa: SLF001  (quanto has no public names for the parts of its tensors)
from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend import narrow_ops
from quantir.frontend.torch.rules.quantized_matmuls import unpack_int4
from quantir.frontend.torch.schemas import leaves_of, map_tensors
from quantir.frontend.torch.subclasses.stand_ins import Weight, handled_by, handler_of, lookup, substitute

_ON_CODES = (
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous", "clone", "detach"),
    *("expand", "expand_as", "permute", "movedim", "transpose", "swapaxes", "t", "T", "mT"),
    *("select", "narrow", "unsqueeze", "split", "chunk", "__getitem__"),
)
_ON_INTEGER_CODES = ("relu", "neg", "__neg__")
_SCALINGS = ("mul", "__mul__", "__rmul__", "div", "__truediv__")
_IN_PLACE = re.compile(r"(?!detach_|requires_grad_)[a-z].*_|__(setitem|iadd|isub|imul|idiv|itruediv)__")
_CASTS = ("to", "type_as", "float", "half", "bfloat16")


def _range(dtype: torch.dtype) -> tuple[int, int]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return int(limits.min), int(limits.max)


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Tensor) and not x.ndim and handler_of(x) is None)


@dataclass(frozen=True, eq=False)
class Activation:
    """A quantized activation. It matters which functions keep one so: the next layer quantizes any other."""

    codes: Tensor
    scale: Tensor

    @staticmethod
    def of(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Activation:
        # A quotient in another type than float32 is rounded to that type first.
        x, divisor = (x, scale) if x.dtype == torch.float32 else ((x / scale).float(), torch.ones(()))
        return Activation(narrow_ops.quantize(x, divisor, None, *_range(dtype), dtype), scale)

    def tensor(self) -> Tensor:
        return handled_by(self, narrow_ops.dequantize(self.codes, self.scale, None).to(self.scale.dtype))

    def __call__(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first, *rest = args or [None]
        if handler_of(first) is self:
            return self._as_method(name, function, first, rest, kwargs)
        if name == "where" and len(args) == 3 and handler_of(args[1]) is self:
            return Activation.of(function(*args), self.scale, self.codes.dtype).tensor()
        if name in ("mul", "__mul__") and _is_number(first) and len(args) == 2:
            return replace(self, scale=first * self.scale).tensor()
        if name in ("cat", "concat", "stack") and self._joins(first):
            codes = function([handler_of(x).codes for x in first], *rest, **kwargs)
            return replace(self, codes=codes).tensor()
        return NotImplemented

    def _as_method(self, name: str, function: Any, x: Any, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        if name.startswith("dropout") and not kwargs.get("training", True):
            return x
        if kwargs.get("inplace") or _IN_PLACE.fullmatch(name):
            raise UnsupportedError(
                f"`{name}` writes to a quantized activation, and quanto loses such a write. Use the function "
                "that is not in place, and calibrate again."
            )
        is_indexed = name == "__getitem__" and any(isinstance(each, Tensor) for each in leaves_of(rest))
        is_integer = self.codes.dtype == torch.int8
        if (name in _ON_CODES and not is_indexed) or (name in _ON_INTEGER_CODES and is_integer):
            results = function(self.codes, *rest, **kwargs)
            return map_tensors(lambda codes: replace(self, codes=codes).tensor(), results)
        if name in _SCALINGS and len(rest) == 1 and not kwargs and _is_number(rest[0]):
            return replace(self, scale=function(self.scale, *rest)).tensor()
        if name in _CASTS and (dtype := function(x, *rest, **kwargs).dtype).is_floating_point:
            return replace(self, scale=self.scale.to(dtype)).tensor()
        if name == "softmax":
            shares = function(x, *rest, **kwargs)
            scale = torch.tensor(1 / _range(self.codes.dtype)[1], dtype=shares.dtype)
            return Activation.of(shares, scale, self.codes.dtype).tensor()
        return handled_by(None, self.tensor()) if name == "dequantize" else NotImplemented

    def _joins(self, pieces: Any) -> bool:
        if self.codes.dtype != torch.int8 or not isinstance(pieces, list | tuple) or len(pieces) != 2:
            return False
        first, second = map(handler_of, pieces)
        return (
            isinstance(first, Activation)
            and isinstance(second, Activation)
            and bool(first.scale == second.scale)
        )


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


class BytesWeight(Weight):
    """`qint8` and `qfloat8`, with a scale for the tensor or for each channel."""

    codes: Tensor
    scale: Tensor

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.dtype, codes=tensor._data, scale=tensor._scale)

    def dequantize(self) -> Tensor:
        return narrow_ops.dequantize(self.codes, self.scale, None).to(self.dtype)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The input's scale joins the weight's. Only int8 kernels apply that to the float32 sum."""
        scale, activation = self.scale, handler_of(input)
        if isinstance(activation, Activation):
            input, scale = activation.codes, activation.scale * scale
        is_packed = input.dtype == torch.bfloat16 and input.shape[-1] % 4 == 0
        wide = (
            torch.float32
            if self.codes.dtype == torch.int8 and (input.dtype == torch.int8 or is_packed)
            else self.dtype
        )
        weight = narrow_ops.dequantize(self.codes, scale, None).to(wide)
        return _biased(F.linear(input.to(wide), weight).to(self.dtype), bias)


class BitsWeight(Weight):
    """`qint4` and `qint2`, in groups along each row. The shift is a zero point, or is subtracted last."""

    codes: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, tensor: Any) -> None:
        if tensor.axis != 0:
            raise UnsupportedError(f"its weight is quantized along axis {tensor.axis}; quanto's layers use 0")
        packed = (
            tensor._data
        )  # Its own `unpack` builds a C++ extension. Each field of the bytes holds some rows.
        fields = [packed._data >> shift & 2**packed.bits - 1 for shift in range(0, 8, packed.bits)]
        parts = {"codes": torch.cat(fields)[: len(packed)], "scale": tensor._scale, "shift": tensor._shift}
        super().__init__(tensor.dtype, **{name: x.reshape(len(tensor), -1) for name, x in parts.items()})
        self.shape = tensor.shape

    def dequantize(self) -> Tensor:
        if not self.shift.is_floating_point():
            values = narrow_ops.dequantize(self.codes, self.scale, self.shift)
        elif self.dtype == torch.float32:
            values = narrow_ops.dequantize(self.codes, self.scale, -self.shift, offset=True)
        else:  # The product is rounded too.
            products = narrow_ops.dequantize(self.codes, self.scale, None).to(self.dtype)
            values = products.unflatten(1, (self.shift.shape[1], -1)) - self.shift[..., None]
        return values.to(self.dtype).reshape(self.shape)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _biased(F.linear(input, weight), bias)


class TinyGemmWeight(Weight):
    """`qint4` in a bfloat16 layer, as PyTorch's int4 kernel packs it. That widens it to float32."""

    codes: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, tensor: Any) -> None:
        scale, offset = tensor._scale_shift.permute(2, 1, 0)
        codes = unpack_int4(tensor._data._data).to(torch.int8) - 8
        super().__init__(tensor.dtype, codes=codes, scale=scale, offset=offset)

    def _widened(self) -> Tensor:
        return narrow_ops.dequantize(self.codes, self.scale, self.offset, offset=True)

    def dequantize(self) -> Tensor:
        return self._widened().to(self.dtype)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _biased(F.linear(input.float(), self._widened()).to(self.dtype), bias)


def _for_cuda(tensor: Any) -> Weight:
    raise UnsupportedError(f"its weight is a {type(tensor).__name__}. Move the model to the CPU first")


WEIGHTS: dict[tuple[str, str], Callable[[Any], Weight]] = {
    ("optimum", "WeightQBytesTensor"): BytesWeight,
    ("optimum", "WeightQBitsTensor"): BitsWeight,
    ("optimum", "TinyGemmWeightQBitsTensor"): TinyGemmWeight,
    ("optimum", "AWQWeightQBitsTensor"): _for_cuda,
    ("optimum", "MarlinF8QBytesTensor"): _for_cuda,
    ("optimum", "MarlinInt4WeightQBitsTensor"): _for_cuda,
}


def _quantize_input(module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    dtype, activation = module.activation_qtype.dtype, handler_of(inputs[0])
    if not isinstance(activation, Activation):
        return Activation.of(inputs[0], module.input_scale, dtype).tensor()
    if activation.codes.dtype != dtype:
        raise InvalidModelError(f"A quanto layer that takes {dtype} is given {activation.codes.dtype}.")
    return inputs[0]


def _quantize_output(module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return Activation.of(output, module.output_scale, module.activation_qtype.dtype).tensor()


def adapt(module: Any) -> bool:
    """Give a quanto layer hooks of our own, and the weight that it computes with, frozen or not."""
    if lookup({("optimum", "QModuleMixin"): True}, module) is None:
        return False
    for role, handle in module._quantize_hooks.items():
        for table, hooks in vars(module).items():  # The user's module shares these tables.
            if hooks is handle.hooks_dict_ref() and handle.id in hooks:
                vars(module)[table] = hooks | {
                    handle.id: _quantize_input if role == "input" else _quantize_output
                }
    with torch.no_grad():
        weight = module.qweight
    if (stand_in := lookup(WEIGHTS, weight)) is not None:
        names = ("qweight", "weight") if module.frozen else ("qweight",)
        if module.frozen:
            del module.weight
        substitute(module, stand_in(weight), *names)
    return True
