"""Stand-ins for packed weights, which are opaque objects in eager mode, and the layers that read them.

Each layer is written in float on dequantized operands. The passes then form the integer contractions again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from quantir.errors import UnsupportedError
from quantir.frontend.torch.converted.tables import Table
from quantir.frontend.torch.converted.tensors import (
    Quantized,
    as_channels_last,
    quantize,
    real,
    requantize,
)
from quantir.frontend.torch.dynamic_ranges import choose_parameters, quantized_by_its_range
from quantir.frontend.torch.recurrent import recurrent
from quantir.torch_internals import is_packed_by_fbgemm, quantized_from_codes, script_class_name

_HUGE = 2.0**40
_LARGEST_HALF = torch.finfo(torch.float16).max


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantized or float16 weight, its bias, and a convolution's keyword arguments."""

    weight: Quantized | Tensor
    bias: Tensor | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(weight: Tensor, bias: Tensor | None, **settings: Any) -> Packed:
        held = Quantized.of(weight) if weight.is_quantized else weight.half()
        return Packed(held, None if bias is None else bias.detach(), settings)

    def unpack(self) -> tuple[Any, Tensor | None]:
        return self.weight if isinstance(self.weight, Quantized) else self.weight.float(), self.bias


@dataclass(frozen=True, eq=False)
class Cell:
    """The weights for the input and the hidden state of one direction of a recurrent layer."""

    weights: list[Packed]
    reduce_range: bool


STAND_INS = (Quantized, Packed, Cell, Table)


def _convolution(packed: Any) -> Packed:
    names = ["stride", "padding", "dilation", "groups", *["output_padding"] * packed.transpose()]
    settings = {name: getattr(packed, name)() for name in names}
    weight, bias = packed.unpack()
    if packed.transpose() and _may_be_direct(weight, **settings) and is_packed_by_fbgemm(packed):
        weight = _impulse_response(packed, weight)
    return Packed.of(weight, bias, **settings)


def _may_be_direct(weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int, **_: Any) -> bool:
    """Whether FBGEMM gives a transposed convolution its direct kernel, whose weight unpacks to garbage."""
    if weight.ndim != 4 or groups > 1 or max(stride) > 2 or any(padding) or max(dilation) > 1:
        return False
    inputs, outputs, height, width = weight.shape
    return inputs % 8 == outputs % 8 == 0 and height == 2 and width <= 6


def _impulse_response(packed: Any, like: Tensor) -> Tensor:
    """A transposed convolution's weight, by one input channel at a time. The impulse dwarfs the bias."""
    if like.qscheme() != torch.per_tensor_affine:
        raise UnsupportedError(
            f"PyTorch cannot unpack the per-channel weight of shape {list(like.shape)} of a transposed "
            "convolution. Quantize that weight per tensor."
        )
    scale, zero_point, (count, _, height, width) = like.q_scale(), like.q_zero_point(), like.shape
    responses = [
        torch.ops.quantized.conv_transpose2d(
            quantized_from_codes(impulse.reshape(1, -1, 1, 1), _HUGE, 0),
            packed,
            _HUGE * scale,
            zero_point + 128,
        ).int_repr()[..., :height, :width]
        for impulse in torch.eye(count, dtype=torch.uint8)
    ]
    return quantized_from_codes((torch.cat(responses).int() - 128).to(torch.int8), scale, zero_point)


def _cell(packed: Any) -> Cell:
    *_, flags, weights = packed.__getstate__()[0]
    return Cell(list(map(unpacked, weights)), any(flags))


_UNPACKERS = {
    "quantized.LinearPackedParamsBase": lambda packed: Packed.of(*packed.__getstate__()[0]),
    "quantized.Conv2dPackedParamsBase": _convolution,
    "quantized.Conv3dPackedParamsBase": _convolution,
    "quantized.EmbeddingPackedParamsBase": Table.of,
    "rnn.CellParamsBase": _cell,
    "sparse.LinearPackedParamsBase": lambda packed: Packed.of(*torch.ops.sparse.qlinear_unpack(packed)[:2]),
}


def unpacked(value: Any) -> Any:
    """The stand-in for a packed weight or a quantized tensor. Anything else is returned as it is."""
    if isinstance(value, torch.ScriptObject) and (name := script_class_name(value)) in _UNPACKERS:
        return _UNPACKERS[name](value)
    return Quantized.of(value) if isinstance(value, Tensor) and value.is_quantized else value


def pack_half(weight: Tensor, bias: Tensor | None) -> Packed:
    return Packed(weight.clamp(-_LARGEST_HALF, _LARGEST_HALF).half(), bias)


def pack_convolution(weight: Quantized, bias: Tensor | None, *options: Any) -> Packed:
    names = ["stride", "padding", *["output_padding"] * (len(options) == 5), "dilation", "groups"]
    return Packed(weight, bias, dict(zip(names, options, strict=True)))


def _bias(x: Quantized, packed: Packed) -> Tensor | None:
    """QNNPACK adds the bias to the integer sum, and so rounds it to that sum's scale."""
    if packed.bias is None or torch.backends.quantized.engine != "qnnpack":
        return packed.bias
    assert isinstance(packed.weight, Quantized)
    step = x.scale * packed.weight.scale
    return (packed.bias * (1 / step)).round() * step


def linear(x: Quantized, packed: Packed) -> Tensor:
    return F.linear(x.value, real(packed.weight), _bias(x, packed))


def convolve(x: Quantized, packed: Packed) -> Tensor:
    """A weight for one dimension is packed as one for two, with a height of 1."""
    rank, weight = x.ndim - 2, real(packed.weight)
    settings = {name: n if name == "groups" else list(n)[-rank:] for name, n in packed.settings.items()}
    function = getattr(F, f"conv{'_transpose' * ('output_padding' in settings)}{rank}d")
    weight = weight.squeeze(2) if weight.ndim > x.ndim else weight
    return as_channels_last(function(x.value, weight, _bias(x, packed), **settings))


def _highest_code(reduce_range: bool) -> int:
    """Seven bits keep the x86 engines' own kernels from saturating. QNNPACK has no need of that."""
    return 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255


def dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False) -> Tensor:
    if isinstance(packed.weight, Quantized):
        x = quantized_by_its_range(x, _highest_code(reduce_range))
    return F.linear(x, *real(packed.unpack()))


def dynamic_convolution(x: Tensor, packed: Packed, reduce_range: bool) -> Tensor:
    """Eager mode rounds and clamps the result too, with the parameters that it chose for the input."""
    scale, zero_point = choose_parameters(x, 0, _highest_code(reduce_range))
    result = convolve(quantize(x, scale, zero_point, torch.quint8), packed)
    return requantize(result, scale, zero_point.int(), torch.quint8).value


def _run(kind: str, x: Tensor, state: Any, cells: list[Cell], *layout: bool) -> list[Tensor]:
    states, weights = list(state) if kind == "lstm" else [state], []
    for cell in cells:
        matrices, biases = zip(*(real(each.unpack()) for each in cell.weights), strict=True)
        weights += [*matrices, *(bias for bias in biases if bias is not None)]
    first = cells[0].weights[0]
    highest = _highest_code(cells[0].reduce_range) if isinstance(first.weight, Quantized) else 0
    return recurrent(x, states, weights, kind, first.bias is not None, *layout, highest)


def dynamic_layers(kind: str, _function: Any, x: Tensor, *args: Any, **_dtype: Any) -> tuple[Tensor, ...]:
    if len(args) != 8 or not isinstance(args[2], bool):
        raise UnsupportedError(
            "A quantized recurrent layer takes a tensor. Pad the sequences, and do not pack them."
        )
    state, cells, _, count, dropout, training, *layout = args
    if training and dropout and count > 1:
        raise UnsupportedError("A quantized recurrent layer applies dropout. Call `model.eval()`.")
    return tuple(_run(kind, x, state, cells, *layout))


def dynamic_cell(kind: str, x: Tensor, state: Any, first: Packed, second: Packed, *_biases: Any) -> Any:
    """One step. The biases that count are those that were packed with the weights."""
    state = [each[None] for each in state] if kind == "lstm" else state[None]
    _, *last = _run(kind, x[None], state, [Cell([first, second], reduce_range=True)], False, False)
    return tuple(each[0] for each in last) if kind == "lstm" else last[0][0]
