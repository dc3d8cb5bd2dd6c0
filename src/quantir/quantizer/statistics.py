"""What calibration learns about the inputs of layers. Its size does not grow with the amount of data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from quantir.errors import InputError
from quantir.quantizer.layers import Feed, Layer, Window
from quantir.quantizer.recipe import Recipe

_EXTREMES = 16
_SAMPLED_ROWS = 192
# A half with fewer is too little to judge by.
LEAST_ROWS = 24
# The most times that one half of the data outgrows the other, and the most parts that a batch is cut into.
_IMBALANCE, _SAMPLES_OF_A_BATCH = 3, 16
# Windows overlap, so a part of them says nearly all. This many elements of them are taken from each batch.
_WINDOW_ELEMENTS = 1 << 20
# 8-bit weights make up for each other's errors within this many inputs, which bounds time and memory.
_BLOCK = 768


@dataclass
class Sketch:
    """Some rows drawn at random, for the bulk of each channel, and its extremes, for the tails."""

    count: int = 0
    rows: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    highest: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    lowest: torch.Tensor = field(default_factory=lambda: torch.empty(0))
    _lots: torch.Tensor = field(default_factory=lambda: torch.empty(0))

    def add(self, rows: torch.Tensor) -> None:
        lots = torch.rand(len(rows), generator=torch.Generator().manual_seed(self.count))
        lots, drawn = lots.topk(min(_SAMPLED_ROWS, len(lots)))
        lots = torch.cat([self._lots, lots])
        self._lots, kept = lots.topk(min(_SAMPLED_ROWS, len(lots)))
        self.rows = torch.cat([self.rows, rows[drawn]])[kept]
        self.count += len(rows)
        # One candidate from each of a few interleaved sets of rows is far cheaper than a sort.
        whole = len(rows) - len(rows) % _EXTREMES
        sets, rest = rows[:whole].unflatten(0, (-1, _EXTREMES)), rows[whole:]
        high = torch.cat([self.highest, *([sets.amax(0)] if whole else []), rest])
        low = torch.cat([self.lowest, *([sets.amin(0)] if whole else []), rest])
        self.highest = high.topk(min(_EXTREMES, len(high)), dim=0).values
        self.lowest = low.topk(min(_EXTREMES, len(low)), dim=0, largest=False).values


@dataclass
class Moments:
    """Sums over the vectors that a layer's weights multiply, as [group, block, input in the block].

    If a bias will absorb the mean, they are `centred`, and meanwhile taken about the first batch's mean, the
    `pivot`: float32 would lose a small variance beside a large mean. The last block is padded with zeros.

    If earlier layers were quantized when the vectors were seen, a layer's output lacks something of the float
    model's. `errors` has for each layer the sum of that times the vectors, and the sum of that alone.
    """

    centred: bool
    pivot: torch.Tensor
    total: torch.Tensor
    gram: torch.Tensor
    count: int = 0
    errors: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def add(self, vectors: torch.Tensor, errors: Mapping[str, torch.Tensor]) -> None:
        # BLAS rounds differently at different alignments, and a fresh tensor always has the same.
        blocks = (vectors - self.pivot).movedim(0, -2).contiguous()
        self.total += blocks.sum(-2)
        self.count += len(vectors)
        self.gram += (blocks[0, 0].T @ blocks[0, 0]) if blocks.shape[:2] == (1, 1) else blocks.mT @ blocks
        for layer, error in errors.items():
            if layer not in self.errors:
                self.errors[layer] = (
                    torch.zeros(error.shape[1], blocks.shape[-1]),
                    torch.zeros(error.shape[1]),
                )
            self.errors[layer][0].addmm_(error.T, blocks[0, 0])
            self.errors[layer][1].add_(error.sum(0))

    @property
    def mean(self) -> torch.Tensor:
        return self.pivot + self.total / self.count

    def regression(self, layer: Layer) -> tuple[torch.Tensor | None, torch.Tensor]:
        """What the layer's weights are to make up for of its `errors`, and what its bias is."""
        if layer.name not in self.errors:
            return None, torch.zeros(layer.outputs)
        products, total = self.errors[layer.name]
        mean = total / self.count * self.centred
        return products.addr_(mean, self.total[0, 0], alpha=-1), mean

    def centre(self) -> torch.Tensor:
        """The Gram matrix, about the mean if it is to be. This changes it in place, so call it once."""
        outer = self.total[..., None], self.total[..., None, :]
        return self.gram.addcmul_(*outer, value=-1 / self.count) if self.centred else self.gram


@dataclass
class InputStatistics:
    """The range of a feed, widened to hold zero, and what else the recipe needs.

    Each sample goes in one of two `halves`, so that what is fitted to one can be judged on the other.
    """

    low: float = 0.0
    high: float = 0.0
    count: int = 0
    halves: tuple[Sketch, Sketch] = field(default_factory=lambda: (Sketch(), Sketch()))
    moments: dict[Window | None, Moments] = field(default_factory=dict)
    is_text: bool = False


class Observer:
    """Gathers statistics by feed. They depend on each feed's values and their order, and no more."""

    def __init__(self, feeds: Iterable[Feed], recipe: Recipe, batches: int) -> None:
        self.statistics: dict[str, InputStatistics] = {}
        self.feeds, self._recipe, self._batches = {feed.name: feed for feed in feeds}, recipe, batches

    def observe(self, name: str, x: torch.Tensor, errors: Mapping[str, torch.Tensor] | None = None) -> None:
        """`errors` has a row for each row of `x`: see `Moments`."""
        if not x.numel():
            return
        low, high = (float(bound) for bound in torch.aminmax(x))
        if not math.isfinite(high - low):
            raise _overflow(name)
        feed, seen = self.feeds[name], self.statistics.setdefault(name, InputStatistics())
        seen.low, seen.high, seen.count = min(seen.low, low), max(seen.high, high), seen.count + x.numel()
        if not (self._recipe.smooths or self._recipe.compensates):
            return
        axis = feed.layers[0].axis if feed.layers else 1
        rows = x.float().movedim(axis, -1).reshape(-1, x.shape[axis])
        if self._recipe.smooths:
            # The first axis is taken for samples if those would be fewer than each one's rows.
            samples = min(len(x), _SAMPLES_OF_A_BATCH) if len(x) ** 2 < len(rows) else 1
            for part in rows.chunk(max(samples, 1 if self._batches > 1 else 2)):
                _half_for(part, seen.halves).add(part)
        for window in dict.fromkeys(layer.window for layer in feed.layers):
            vectors = self._in_blocks(_windows(x, window, seen.count) if window else rows, window)
            if window not in seen.moments:
                centred = self._recipe.fitted and all(layer.takes_bias for layer in feed.layers)
                zeros = torch.zeros(vectors.shape[1:])
                pivot = vectors.contiguous().mean(0) if centred else zeros.clone()
                seen.moments[window] = Moments(
                    centred, pivot, zeros, torch.zeros(*zeros.shape, zeros.shape[-1])
                )
            seen.moments[window].add(vectors, errors or {})
            if not seen.moments[window].gram.diagonal(dim1=-2, dim2=-1).sum().isfinite():
                raise _overflow(name)

    def _in_blocks(self, vectors: torch.Tensor, window: Window | None) -> torch.Tensor:
        vectors = vectors.unflatten(1, (window.groups if window else 1, -1))
        blocks = 1 if self._recipe.scheme == "int4" else -(-vectors.shape[-1] // _BLOCK)
        if padding := -vectors.shape[-1] % blocks:
            vectors = F.pad(vectors, (0, padding))
        return vectors.unflatten(-1, (blocks, -1))


def _half_for(rows: torch.Tensor, halves: Sequence[Sketch]) -> Sketch:
    """The half whose extremes the rows exceed least, unless that would leave the other too small.

    So samples that are alike, such as crops of one photograph, end in one half and are new to the other.
    """
    smaller, larger = sorted(halves, key=lambda half: half.count)
    if smaller.count < LEAST_ROWS or larger.count >= _IMBALANCE * smaller.count:
        return smaller
    low, high = rows.aminmax(dim=0)

    def excess(half: Sketch) -> float:
        return float(torch.cat([high - half.highest[0], half.lowest[0] - low]).clamp(min=0).square().sum())

    return min(smaller, larger, key=excess)


def statistics_bytes(feed: Feed, recipe: Recipe) -> int:
    """About how much memory a feed's statistics take, which is mostly that of a Gram matrix."""
    inputs = sum(math.prod(layer.weight.shape) // layer.outputs for layer in feed.layers[:1])
    return 4 * inputs * (inputs if recipe.scheme == "int4" else min(inputs, _BLOCK)) * recipe.compensates


def _overflow(name: str) -> InputError:
    return InputError(
        f"`{name}`: its input overflows or is NaN on the calibration data. "
        "Check the data, or exclude this layer."
    )


def _windows(x: torch.Tensor, window: Window, seed: int) -> torch.Tensor:
    """Some of a convolution's windows, each as a row in the order of a filter's elements."""
    rank = len(window.kernel)
    padding = [count for pair in window.padding[::-1] for count in pair]
    x = F.pad(x.float().reshape(-1, *x.shape[-1 - rank :]), padding, window.padding_mode)
    for axis, (size, stride, dilation) in enumerate(
        zip(window.kernel, window.stride, window.dilation, strict=True)
    ):
        x = x.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    x = x.movedim(1, 1 + rank)
    places = x.shape[: 1 + rank]
    wanted = max(64, _WINDOW_ELEMENTS // math.prod(x.shape[1 + rank :]))
    drawn = torch.randperm(math.prod(places), generator=torch.Generator().manual_seed(seed))[:wanted]
    return x[torch.unravel_index(drawn.sort().values, places)].flatten(1)
