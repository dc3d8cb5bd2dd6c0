"""Layers that hold narrow codes, and compute what their format defines with ops that compile.

All arithmetic is in float32, whatever the types of the stored scales and of the input.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from quantir import torch_internals
from quantir.frontend.huggingface.activations import InputQuantizer
from quantir.frontend.huggingface.weights import NarrowWeight


class ChannelSmoothing(nn.Module):
    """Evens out the channels of an input before it is quantized: `(x - shift) * factor`."""

    shift: torch.Tensor | None
    factor: torch.Tensor | None

    def __init__(self, shift: torch.Tensor | None, factor: torch.Tensor | None) -> None:
        super().__init__()
        self.register_buffer("shift", shift)
        self.register_buffer("factor", factor)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x if self.shift is None else x - self.shift
        return x if self.factor is None else x * self.factor


class QuantizedLayer(nn.Module):
    """Its `smoothing`, if it has one, and the input quantizer; then the op on the dequantized weight."""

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
        smoothing = getattr(self, "smoothing", None)
        x = x.float() if smoothing is None else smoothing(x.float())
        return x if self.input_quantizer is None else self.input_quantizer(x)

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
        y = F.linear(self.quantize_input(input), self.narrow_weight(), self.bias)
        return (y if self.output_quantizer is None else self.output_quantizer(y)).to(input.dtype)


class ReorderedLinear(QuantizedLinear):
    """Column n of its codes belongs to the input `order[n]`, which keeps each group of a `g_idx` together."""

    order: torch.Tensor

    def __init__(
        self,
        weight: NarrowWeight,
        bias: torch.Tensor | None,
        input_quantizer: InputQuantizer | None,
        order: torch.Tensor,
    ) -> None:
        super().__init__(weight, bias, input_quantizer)
        self.register_buffer("order", order)

    @property
    def weight(self) -> torch.Tensor:
        return super().weight.index_select(1, self.order.argsort())

    def quantize_input(self, x: torch.Tensor) -> torch.Tensor:
        if self.input_quantizer and self.input_quantizer.group_size:
            return super().quantize_input(x).index_select(-1, self.order)
        # The same values, with nothing between the codes and the contraction.
        return super().quantize_input(x.index_select(-1, self.order))


class QuantizedConv(QuantizedLayer):
    """Stands for `nn.Conv1d`, `nn.Conv2d` and `nn.Conv3d`."""

    def __init__(
        self,
        conv: nn.Conv1d | nn.Conv2d | nn.Conv3d,
        weight: NarrowWeight,
        input_quantizer: InputQuantizer | None,
        bias: torch.Tensor | None = None,
    ) -> None:
        super().__init__(weight, conv.bias if bias is None else bias, input_quantizer)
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
