"""A stand-in for inputs of a kind that calibration did not see.

Crops of one photograph agree on which channels are quiet, and the next photograph excites just those. Ranges
that fit each channel closely then clip it. In the stand-in, the channels have swapped their values at random.

That suits the hidden features of a transformer. The channels of a convolution, or a few measured features,
have scales of their own, and get no stand-in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from quantir.quantizer.layers import Feed
from quantir.quantizer.statistics import Sketch

_LEAST_CHANNELS = 96
# A channel that is this many times wider than nine in ten is so by the model's doing, and is not swapped.
_STRUCTURAL = 4
_BASE_CHANCE, _MOST_CHANCE = 0.2, 0.5


@dataclass(frozen=True)
class Novelty:
    """The `chance` of such `data` grows with how little a typical channel varied about its mean.

    It falls if the halves disagree on which channels are wide, since each is then new enough to the other.
    """

    data: Sketch
    chance: float


def novelty_of(feed: Feed, halves: Sequence[Sketch]) -> Novelty | None:
    widths = torch.stack([torch.maximum(half.highest[0], -half.lowest[0]) for half in halves])
    width = widths.amax(0)
    if not feed.layers or feed.layers[0].window or len(width) < _LEAST_CHANNELS:
        return None
    (ordinary,) = torch.where(width <= _STRUCTURAL * width.quantile(0.9, interpolation="lower"))
    swapped = ordinary[torch.randperm(len(ordinary), generator=torch.Generator().manual_seed(0))]
    order = torch.arange(len(width)).index_put((ordinary,), swapped)
    half = max(halves, key=lambda each: each.count)
    data = replace(
        half, rows=half.rows[:, order], highest=half.highest[:, order], lowest=half.lowest[:, order]
    )

    rows = torch.cat([each.rows for each in halves])
    constant = (rows.mean(0).square() / rows.square().mean(0)).nan_to_num(1.0).median()
    agreement = widths[:, ordinary].corrcoef()[0, 1].nan_to_num().clamp(min=0)
    return Novelty(data, min(_MOST_CHANCE, float((_BASE_CHANCE + constant) * agreement**2)))
