"""Layers that hold narrow codes, and compute what compressed-tensors defines with ops that compile.

All arithmetic is in float32, whatever the types of the stored scales and of the input.
"""

import copy
import functools
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn

from quantir import torch_internals
from quantir.frontend.huggingface.weights import NarrowWeight
from quantir.frontend.narrow_ops import dequantize, quantize

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def code_range(dtype: torch.dtype, bits: int) -> tuple[int, int]:
    return (-int(FP8_MAX), int(FP8_MAX)) if dtype == FP8 else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds activations to codes and back.

    Without a `scale`, one is chosen on each call: for each token, for each `group_size` of a token's
    features, or for the whole tensor. A zero point is then chosen with it, unless it is `symmetric`.
    """

    storage: Literal["int8", "fp8"]
    scale: float | None = None
    zero_point: float = 0
    per_token: bool = True
    group_size: int | None = None
    symmetric: bool = True
    bits: int = 8

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        dtype = FP8 if self.storage == "fp8" else torch.int8
        low, high = code_range(dtype, self.bits)
        if self.scale is None:
            scale, zero_point = self._choose_parameters(x, low, high, dtype)
        else:
            scale = torch.scalar_tensor(self.scale, dtype=torch.float32)
            zero_point = (
                torch.scalar_tensor(self.zero_point, dtype=torch.float32) if self.zero_point else None
            )
        values: torch.Tensor = dequantize(quantize(x, scale, zero_point, low, high, dtype), scale, zero_point)
        return values

    def _choose_parameters(
        self, x: torch.Tensor, low: int, high: int, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        def largest(values: torch.Tensor) -> torch.Tensor:
            if self.group_size:
                return values.unflatten(-1, (-1, self.group_size)).amax(-1)
            return values.amax(-1, keepdim=True) if self.per_token else values.amax()

        def nonzero(scale: torch.Tensor) -> torch.Tensor:
            return torch.where(scale == 0, torch.finfo(torch.float32).eps, scale)

        if self.symmetric:
            return nonzero(largest(x.abs()) / ((high - low) / 2)), None
        below, above = largest(-x).clamp(min=0), largest(x).clamp(min=0)
        scale = nonzero((above + below) / (high - low))
        zero_point = (low + below / scale).clamp(max=high)
        return scale, (zero_point if dtype == FP8 else zero_point.round()).to(dtype)


class QuantizedLayer(nn.Module):
    """The input quantizer, then the float op on the dequantized weight."""

    bias: torch.Tensor | None

    def __init__(
        self, weight: NarrowWeight, bias: torch.Tensor | None, input_quantizer: InputQuantizer | None
    ) -> None:
        super().__init__()
        self.narrow_weight = weight
        self.register_buffer("bias", None if bias is None else bias.detach().to(torch.float32, copy=True))
        self.input_quantizer = input_quantizer

    @property
    def weight(self) -> torch.Tensor:
        """The dequantized weight, with its output channels first."""
        weight: torch.Tensor = self.narrow_weight()
        return weight

    def quantize_input(self, x: torch.Tensor) -> torch.Tensor:
        return x.float() if self.input_quantizer is None else self.input_quantizer(x.float())

    def extra_repr(self) -> str:
        return "" if self.input_quantizer is None else repr(self.input_quantizer)


class QuantizedLinear(QuantizedLayer):
    """Stands for `nn.Linear` and for transformers' `Conv1D`, which is a linear layer stored transposed."""

    output_quantizer: InputQuantizer | None = None

    @property
    def out_features(self) -> int:
        return self.narrow_weight.codes.shape[0]

    @property
    def in_features(self) -> int:
        return self.narrow_weight.codes.shape[1]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = F.linear(self.quantize_input(input), self.weight, self.bias)
        return (y if self.output_quantizer is None else self.output_quantizer(y)).to(input.dtype)


class QuantizedConv(QuantizedLayer):
    """Stands for `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d`."""

    def __init__(
        self,
        conv: nn.Conv1d | nn.Conv2d | nn.Conv3d,
        weight: NarrowWeight,
        input_quantizer: InputQuantizer | None,
    ) -> None:
        super().__init__(weight, conv.bias, input_quantizer)
        self.in_channels, self.out_channels, self.groups = conv.in_channels, conv.out_channels, conv.groups
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.padding, self.padding_mode = conv.padding, conv.padding_mode
        self.explicit_padding = torch_internals.explicit_padding(conv)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, padding = input, self.padding
        if self.padding_mode != "zeros":
            x, padding = F.pad(x, self.explicit_padding, self.padding_mode), "valid"
        conv = (F.conv1d, F.conv2d, F.conv3d)[len(self.kernel_size) - 1]
        y = conv(
            self.quantize_input(x), self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )
        return y.to(input.dtype)


class QuantizedEmbedding(QuantizedLayer):
    """Stands for `nn.Embedding`, and returns float32."""

    def __init__(self, embedding: nn.Embedding, weight: NarrowWeight) -> None:
        super().__init__(weight, None, None)
        self.num_embeddings, self.embedding_dim = embedding.num_embeddings, embedding.embedding_dim
        self.padding_idx = embedding.padding_idx

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = self.narrow_weight(input)
        return rows


class _NarrowTable(QuantizedEmbedding, nn.Embedding):  # type: ignore[override]
    """Comes between a subclass and `nn.Embedding`, so that `super().forward` widens only its rows."""

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return _new_narrow, (type(self).__bases__[0],), vars(self)


@functools.cache
def _narrow_class(subclass: type) -> Any:
    return type(f"Quantized{subclass.__name__}", (subclass, _NarrowTable), {})


def _new_narrow(subclass: type) -> Any:
    return object.__new__(_narrow_class(subclass))


def embedding_with(embedding: nn.Embedding, weight: NarrowWeight) -> nn.Module:
    """A subclass with a `forward` of its own, such as Gemma's, is copied and keeps that."""
    if acts_as(embedding, nn.Embedding):
        return QuantizedEmbedding(embedding, weight)
    layer = copy.deepcopy(embedding, {id(embedding.weight): None})
    del layer.weight
    subclass: type = type(embedding)
    layer.__class__ = _narrow_class(subclass)
    layer.narrow_weight = weight
    vars(layer).update(bias=None, input_quantizer=None)
    return layer


def acts_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the module is of one of the classes, and not of a subclass that computes something else."""
    return any(isinstance(module, each) and type(module).forward is each.forward for each in classes)


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is GPT-2's kind of linear layer, whose weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
