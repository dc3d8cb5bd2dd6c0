"""What an assembly changes in a PyTorch model, in terms of its parameters and modules."""

from dataclasses import dataclass

import torch

from quantir.frontend.huggingface.layers import ChannelSmoothing
from quantir.frontend.huggingface.tensors import LazyTensor
from quantir.quantizer.assembly import Assembly, Finished, Rescaled
from quantir.quantizer.pytorch.source import Source, key_of


def float_edits(source: Source, assembly: Assembly) -> dict[str, LazyTensor]:
    """The parameters that stay in float but take part of a later layer's smoothing, by name."""
    edits: dict[str, LazyTensor] = {
        str(name): assembly.parameter(name, source.tensors[str(name)]) for name in assembly.parameters
    }
    for layer, rescaling in assembly.float_layers:
        edits[key_of(layer.name, "weight")] = Rescaled(layer.weight, rescaling, int(layer.transposed))
        if layer.bias is not None:
            edits[key_of(layer.name, "bias")] = Rescaled(layer.bias, rescaling)
    return edits


def smoothing_of(finished: Finished) -> ChannelSmoothing | None:
    """The module for what could not be folded."""
    if not (smoothing := finished.smoothing):
        return None
    shape = (-1, *[1] * (-1 - finished.layer.axis))
    shift = None if smoothing.shift is None else smoothing.shift.view(shape)
    return ChannelSmoothing(shift, None if smoothing.divisor is None else (1 / smoothing.divisor).view(shape))


@dataclass(frozen=True)
class Dequantized:
    """A finished layer's weight in float32, as its module stores it, which is computed when it is read."""

    finished: Finished
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return self.finished.layer.weight.shape

    def __getitem__(self, rows: slice, /) -> torch.Tensor:
        if self.finished.layer.transposed:
            return self.finished.weight().dequantize().T[rows].contiguous()
        return self.finished.weight(rows).dequantize().unflatten(1, self.shape[1:])
