"""What calibration learns about the inputs of layers."""

import math
from dataclasses import dataclass

import torch

from quantir.errors import InputError
from quantir.frontend.huggingface.activations import FP8_MAX
from quantir.quantizer.rounding import storable


@dataclass
class InputStatistics:
    """The range of a layer's input, widened to hold zero, and for GPTQ its Gram matrix X^T X."""

    low: float = 0.0
    high: float = 0.0
    gram: torch.Tensor | None = None

    def parameters(self, fp8: bool, dtype: torch.dtype) -> torch.Tensor:
        """The scale and the zero point that clip nothing that was seen."""
        step = max(-self.low, self.high) / FP8_MAX if fp8 else (self.high - self.low) / 255
        scale = float(storable(torch.tensor(step), dtype))
        zero_point = 0 if fp8 else min(127, round(-self.low / scale) - 128)
        return torch.tensor([scale, zero_point], dtype=torch.float32)


class Observer:
    """Gathers statistics by layer name. They depend on each layer's inputs and their order, and no more."""

    def __init__(self, with_gram: bool) -> None:
        self.statistics: dict[str, InputStatistics] = {}
        self._with_gram = with_gram
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None

    def observe(self, name: str, x: torch.Tensor) -> None:
        """`x` has the summed axis last."""
        if not x.numel():
            return
        low, high = (float(bound) for bound in torch.aminmax(x))
        gram = self._gram(x) if self._with_gram else None
        if not math.isfinite(high - low) or (gram is not None and not gram.trace().isfinite()):
            raise InputError(
                f"`{name}`: its input overflows or is NaN on the calibration data. "
                "Check the data, or exclude this layer."
            )
        seen = self.statistics.setdefault(name, InputStatistics())
        seen.low, seen.high = min(seen.low, low), max(seen.high, high)
        if gram is not None:
            seen.gram = gram.clone() if seen.gram is None else seen.gram.add_(gram)

    def _gram(self, x: torch.Tensor) -> torch.Tensor:
        """Neighbours often read one input, as the query, key and value do. It is multiplied out once."""
        rows = x.reshape(-1, x.shape[-1])
        if self._latest is None or not torch.equal(self._latest[0], rows):
            # BLAS rounds differently at different alignments, and a fresh copy always has the same.
            rows = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            self._latest = rows, rows.T @ rows
        return self._latest[1]
