"""A stand-in for inputs of a kind that calibration did not see.

Crops of one photograph agree on which channels are quiet, and the next photograph excites just those. Ranges
that fit each channel closely then clip it. In the stand-in, the channels have swapped their values at random.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from quantir.quantizer.statistics import Sketch

# A channel that is this many times as wide as nine in ten are is so by the model's doing, and is not swapped.
_STRUCTURAL = 4
_LEAST_CHANCE, _MOST_CHANCE = 0.15, 0.5


@dataclass(frozen=True)
class Novelty:
    """The `chance` of such `data` grows with how little a typical channel varied about its mean."""

    data: Sketch
    chance: float

    @staticmethod
    def of(halves: Sequence[Sketch]) -> "Novelty":
        width = torch.cat([tail[:1].abs() for half in halves for tail in (half.highest, half.lowest)]).amax(0)
        (ordinary,) = torch.where(width <= _STRUCTURAL * width.quantile(0.9, interpolation="lower"))
        swapped = ordinary[torch.randperm(len(ordinary), generator=torch.Generator().manual_seed(0))]
        order = torch.arange(len(width)).index_put((ordinary,), swapped)
        half = max(halves, key=lambda each: each.count)
        data = replace(
            half, rows=half.rows[:, order], highest=half.highest[:, order], lowest=half.lowest[:, order]
        )
        rows = torch.cat([each.rows for each in halves])
        constant = (rows.mean(0).square() / rows.square().mean(0)).nan_to_num(1.0).median()
        return Novelty(data, min(_MOST_CHANCE, _LEAST_CHANCE + float(constant)))
