"""Layers that hold narrow codes, and compute what compressed-tensors defines with ops that compile.

    value = (code - zero_point) * scale
    code  = clamp(round(value / scale + zero_point))      a true division; ties go to even

All arithmetic is in float32, whatever the types of the stored scales and of the input.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
import torch.nn.functional as F
from torch import nn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


def _dequantize(
    codes: torch.Tensor, block: list[int], scale: torch.Tensor, zero_point: torch.Tensor | None, bits: int
) -> torch.Tensor:
    from torchao.quantization.quant_primitives import dequantize_affine

    limit = 2 ** (bits - 1)
    values: torch.Tensor = dequantize_affine(codes, block, scale, zero_point, torch.int8, -limit, limit - 1)
    return values


class NarrowWeight(nn.Module):
    """A weight as int8 or fp8 codes with a scale for each block of them, or as plain 16-bit floats.

    `scale` and `zero_point` have the rank of `codes`, and each of their axes divides that of `codes`.
    """

    codes: torch.Tensor
    scale: torch.Tensor | None
    zero_point: torch.Tensor | None

    def __init__(
        self,
        codes: torch.Tensor,
        scale: torch.Tensor | None = None,
        zero_point: torch.Tensor | None = None,
        bits: int = 8,
    ) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)
        self.bits = bits

    def forward(self) -> torch.Tensor:
        if self.scale is None:
            return self.codes.float()
        scale = self.scale.float()
        block = [size // count for size, count in zip(self.codes.shape, scale.shape, strict=True)]
        if not self.codes.is_floating_point():
            return _dequantize(self.codes, block, scale, self.zero_point, self.bits)
        for axis, size in enumerate(block):
            if size > 1 and scale.shape[axis] > 1:
                scale = scale.repeat_interleave(size, axis)
        return self.codes.float() * scale

    def extra_repr(self) -> str:
        storage = self.codes.dtype if self.codes.is_floating_point() else f"int{self.bits}"
        return f"{list(self.codes.shape)}, {storage}"


@dataclass(frozen=True)
class InputQuantizer:
    """Rounds a layer's input to 8 bits and back.

    Without a `scale`, a symmetric one is chosen on each call, for each token or for the whole tensor.
    """

    storage: Literal["int8", "fp8"]
    scale: float | None = None
    zero_point: int = 0
    per_token: bool = True

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        scale = self._choose_scale(x) if self.scale is None else self.scale
        scaled = x / scale
        if self.storage == "fp8":
            return scaled.clamp(-FP8_MAX, FP8_MAX).to(FP8).float() * scale
        if self.zero_point:
            scaled = scaled + self.zero_point
        codes = scaled.round().clamp(-128, 127).to(torch.int8)

        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        values: torch.Tensor
        if isinstance(scale, float):
            values = dequantize(codes, scale, self.zero_point, -128, 127, torch.int8)
        elif self.per_token:
            values = _dequantize(codes, [1] * (x.dim() - 1) + [x.shape[-1]], scale, None, bits=8)
        else:
            values = dequantize.tensor(
                codes, scale, torch.zeros((), dtype=torch.int64), -128, 127, torch.int8
            )
        return values

    def _choose_scale(self, x: torch.Tensor) -> torch.Tensor:
        largest = x.abs().amax(-1, keepdim=True) if self.per_token else x.abs().amax()
        scale = largest / (FP8_MAX if self.storage == "fp8" else 127.5)
        return torch.where(scale == 0, torch.finfo(torch.float32).eps, scale)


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

    @property
    def out_features(self) -> int:
        return self.narrow_weight.codes.shape[0]

    @property
    def in_features(self) -> int:
        return self.narrow_weight.codes.shape[1]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(self.quantize_input(input), self.weight, self.bias).to(input.dtype)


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
        self.explicit_padding = list(conv._reversed_padding_repeated_twice)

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
        if self.narrow_weight.scale is None:
            return F.embedding(input, self.narrow_weight.codes).float()
        return F.embedding(input, self.weight)


def acts_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the module is of one of the classes, and not of a subclass that computes something else."""
    return any(isinstance(module, each) and type(module).forward is each.forward for each in classes)


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is GPT-2's kind of linear layer, whose weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
