"""How far a quantized model's outputs are from the float model's."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantir.arithmetic import Array


@dataclass
class Energy:
    """Sums of squares, over all batches, of the float values and of the errors in them."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, expected: Sequence[Array], actual: Sequence[Array]) -> Energy:
        for wanted, got in zip(expected, actual, strict=True):
            finite = np.isfinite(wanted)  # Masked scores and logits are infinite in both models.
            with np.errstate(invalid="ignore"):
                error = np.subtract(wanted, got.reshape(wanted.shape), dtype=np.float64)
            noise = float(np.square(error).sum(where=finite))
            self.signal += float(np.square(wanted, dtype=np.float64).sum(where=finite))
            self.noise += math.inf if math.isnan(noise) else noise
        return self

    @property
    def decibels(self) -> float:
        if not self.noise:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio else -math.inf


@dataclass(frozen=True)
class Fidelity:
    """The signal-to-noise ratio of the worst output in dB, and what it is two standard errors lower."""

    snr: float
    assured: float

    @property
    def noise(self) -> float:
        return float(10 ** (-max(self.snr, -100) / 10))


def fidelity(expected: Iterable[Sequence[Array]], actual: Iterable[Sequence[Array]]) -> Fidelity | None:
    """Takes each batch's outputs. None if there are none to compare.

    An output whose size depends on the data is compared on the batches where the two models agree on it.
    """
    outputs: dict[int, list[Energy]] = {}
    for wanted, got in zip(expected, actual, strict=True):
        for index, (first, second) in enumerate(zip(wanted, got, strict=False)):
            if first.shape == second.shape:
                outputs.setdefault(index, []).append(Energy().add([first], [second]))
    found = [_of_batches(batches) for batches in outputs.values() if any(each.signal for each in batches)]
    return Fidelity(min(each.snr for each in found), min(each.assured for each in found)) if found else None


def _of_batches(batches: Sequence[Energy]) -> Fidelity:
    whole = Energy(sum(each.signal for each in batches), sum(each.noise for each in batches))
    if len(batches) < 2 or not math.isfinite(whole.noise):
        return Fidelity(whole.decibels, whole.decibels)
    residuals = [each.noise - whole.noise / whole.signal * each.signal for each in batches]
    margin = 2 * statistics.stdev(residuals) * math.sqrt(len(batches))
    return Fidelity(whole.decibels, Energy(whole.signal, whole.noise + margin).decibels)
