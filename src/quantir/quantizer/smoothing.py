"""Choose how a feed is quantized: a shift and a divisor for each channel, and then the range of its codes.

One scale serves a whole tensor, so a few wide channels leave the others a handful of codes. Centring each
channel and dividing it by a power of its width evens them out (Xiao et al., 2023; Wei et al., 2023). The
weights take the opposite change, and so become harder to round. Between convolutions this is cross-layer
equalization (Nagel et al., 2019).

Every choice is judged by the error that it causes in the layers' outputs, of activations and weights
together. It is fitted to one half of the data and judged on the other, both ways round. So a range has to
allow for values that calibration did not see, and may come out wider than the extremes as well as narrower.
It is also judged on the made-up data of `novelty`, in case both halves are of one kind.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from quantir.frontend.huggingface.tensors import read
from quantir.quantizer.layers import Feed, Layer
from quantir.quantizer.novelty import novelty_of
from quantir.quantizer.rescalings import Rescaling
from quantir.quantizer.statistics import LEAST_ROWS, Sketch

# Multiples of the extremes that a range spans: while the channels are evened out, and at last.
_MARGINS = [1.0, 1.25]
_COVERAGES = [1.0, 1.1, 1.25, 1.5, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4]
_LEAST_DIVISOR = 2.0**-7
# The share of the weights' rounding error that is left after error compensation.
_UNCOMPENSATED = 0.4
# An elementwise op has to cut the error to this share, and a fold to the second.
_WORTH_AN_OP, _WORTH_A_FOLD = 0.8, 0.98
# Rounding errors are independent and average out. To clip a value that calibration saw is to err in one
# direction on every input, often at the tokens that all others attend to. That counts this many times.
_CLIPPING = 30
_WEIGHT_ROWS = 256


@dataclass(frozen=True)
class Smoothing(Rescaling):
    """What the layers read lies between `low` and `high`."""

    low: float = 0.0
    high: float = 0.0


@dataclass(frozen=True)
class _Evening:
    """A rule for divisors. Each channel starts from its variance over its weights' energy, to the `balance`.

    At a given range, a `balance` of 1/4 makes the errors of activations and weights least together. A channel
    that is still wide is divided by its width, to the `power`. All that are narrower than the `floor` count
    as that wide, since one that happened to be quiet may not stay so. The floor is on a logarithmic scale,
    from 0 at the lower quartile to 1 at the widest.
    """

    power: float
    balance: float = 0.0
    floor: float | None = 0.0

    def divisor(self, width: torch.Tensor, leverage: torch.Tensor) -> torch.Tensor:
        start = leverage**self.balance
        width = width / start
        if self.floor is not None:
            narrow = width.quantile(0.25) + width.max() * 1e-6
            width = width.maximum(narrow ** (1 - self.floor) * width.max() ** self.floor)
        return as_divisor(start * width**self.power)


_EVENINGS = [_Evening(power) for power in (0.25, 0.5, 0.75, 1.0)]
_EVENINGS += [_Evening(0.5, balance) for balance in (0.125, 0.25)]
_EVENINGS += [_Evening(1.0, 0.25, floor) for floor in (0.2, 0.4, 0.6, 0.8, 1.0)]


@dataclass(frozen=True)
class _Choice:
    """`shift` is the point of each channel's range that becomes zero: 0 for its bottom, 1 for its top."""

    shift: float | None
    evening: _Evening | None
    below: float = 1.0
    above: float = 1.0


@dataclass(frozen=True)
class _Channels:
    """Each channel's extremes in some data, and its `leverage`: its variance over its weights' energy."""

    low: torch.Tensor
    high: torch.Tensor
    leverage: torch.Tensor

    @staticmethod
    def of(feed: Feed, data: Sequence[Sketch], energy: torch.Tensor) -> "_Channels":
        variance = tied(feed, torch.stack([each.rows.var(0) for each in data]).sum(0), "mean")
        energy = tied(feed, energy, "sum")
        variance, energy = (each / each.max().clamp(min=1e-30) + 1e-9 for each in (variance, energy))
        return _Channels(
            tied(feed, torch.stack([each.lowest[0] for each in data]).amin(0), "amin"),
            tied(feed, torch.stack([each.highest[0] for each in data]).amax(0), "amax"),
            (variance + variance.median()) / (energy + energy.median() / 4),
        )

    def fit(self, choice: _Choice) -> Smoothing:
        result = Smoothing(shift=None if choice.shift is None else self.low.lerp(self.high, choice.shift))
        if choice.evening:
            width = torch.maximum(result(self.high), -result(self.low))
            result = replace(result, divisor=choice.evening.divisor(width, self.leverage))
        low, high = result(self.low).min().clamp(max=0), result(self.high).max().clamp(min=0)
        return replace(result, low=float(low) * choice.below, high=float(high) * choice.above)


def choose_smoothing(feed: Feed, halves: Sequence[Sketch], static: bool) -> Smoothing | None:
    """None if there is too little data to judge by. Unless `static`, the range is found at run time."""
    if min(half.count for half in halves) < LEAST_ROWS:
        return None
    judge, margins = _Judge(feed, halves, static), _MARGINS if static else [1.0]
    candidates = [_Choice(None, evening, each, each) for evening in [None, *_EVENINGS] for each in margins]
    best = min(candidates[: len(margins)], key=judge.error)
    # A window's padding would not be shifted with the rest.
    if all(x.takes_bias and not (x.window and any(map(any, x.window.padding))) for x in feed.layers):
        candidates += [replace(each, shift=0.5) for each in candidates]
        # An image's codes are then the bytes it was made from.
        candidates.append(_Choice(0.0, _Evening(1.0, floor=None)))
    folded = [each for each in candidates if feed.fold and (feed.fold.bias or each.shift is None)]
    explicit = [each for each in candidates if feed.smoothable and each not in folded]
    for choices, share in ((folded, _WORTH_A_FOLD), (explicit, _WORTH_AN_OP)):
        found = min(choices, key=judge.error, default=best)
        best = found if judge.error(found) < share * judge.error(best) else best
    if static:
        best = min((replace(best, above=each) for each in _COVERAGES), key=judge.error)
        best = min((replace(best, below=each) for each in _COVERAGES), key=judge.error)
    return judge.fit(best)


def activation_aware_divisor(feed: Feed, energy: torch.Tensor) -> torch.Tensor:
    """For weights alone (Lin et al., 2024): those that meet strong inputs take more of their group's range.

    With a group's step in proportion to its root mean square, the error is least if the divisor is the fourth
    root of an input's energy over its weights'. The step follows the largest weight instead, and other data
    has other energies, so less than that measures best.
    """
    sizes = [_Weights.of(layer).energy for layer in feed.layers]
    size = tied(feed, torch.stack([each / each.sum().clamp(min=1e-30) for each in sizes]).sum(0), "mean")
    energy, size = (each + each.median() / 4 for each in (tied(feed, energy.clamp(min=0), "mean"), size))
    return as_divisor(energy**0.15 / size**0.25)


def tied(feed: Feed, values: torch.Tensor, reduction: str) -> torch.Tensor:
    """Give one value to the inputs that copy one channel, as where query heads share their values."""
    if feed.fold is None:
        return values
    channels = torch.tensor(feed.fold.channels)
    shared = torch.zeros(feed.fold.origin.size).scatter_reduce(
        0, channels, values, reduction, include_self=False
    )
    return shared[channels]


def as_divisor(values: torch.Tensor) -> torch.Tensor:
    """At most 1, so that no folded gain or scale underflows, and no channel outgrows the widest.

    They are rounded to float16, in which their record keeps them.
    """
    return (values / values.max()).nan_to_num(1.0).clamp(min=_LEAST_DIVISOR).half().float()


@dataclass(frozen=True)
class _Weights:
    """Squared weights summed for each input, and some outputs' largest, as [group, output, input]."""

    energy: torch.Tensor
    peaks: torch.Tensor
    # How many weights each element of `peaks` stands for.
    multiple: float

    @staticmethod
    def of(layer: Layer) -> "_Weights":
        weight = read(layer.rows())
        weight = weight.reshape(*weight.shape[:2], -1).unflatten(
            0, (layer.window.groups if layer.window else 1, -1)
        )
        peaks = weight[:, :: max(1, weight.shape[1] // _WEIGHT_ROWS)].float().abs().amax(-1)
        energy = sum(part.float().square().sum((1, 3)) for part in weight.split(_WEIGHT_ROWS, 1))
        return _Weights(torch.as_tensor(energy).flatten(), peaks, weight.numel() / peaks.numel())

    def against_signal(self, variance: torch.Tensor) -> "_Weights":
        """Scaled so that each group's error counts against its own signal: a later op may even those out."""
        energy = self.energy.view(len(self.peaks), -1)
        signal = (energy * variance.view(energy.shape)).sum(1, keepdim=True)
        signal = (signal + signal.mean() * 1e-4 + signal.median() / 4) * len(signal)
        signal = torch.where(signal > 0, signal, 1.0)
        return _Weights((energy / signal).flatten(), self.peaks / signal.sqrt()[..., None], self.multiple)

    def error(self, divisor: torch.Tensor, variance: torch.Tensor) -> float:
        """The mean square that rounding them adds to a row of outputs."""
        divisor, variance = divisor.view(len(self.peaks), -1), variance.view(len(self.peaks), -1)
        steps = (self.peaks * divisor[:, None]).amax(-1) / 127
        return float(steps.square().sum(1) @ (variance / divisor.square()).sum(1)) * self.multiple / 12


class _Judge:
    def __init__(self, feed: Feed, halves: Sequence[Sketch], static: bool) -> None:
        self._feed, self._halves, self._static = feed, halves, static
        self._variance = torch.cat([half.rows for half in halves]).var(0)
        self._weights = [_Weights.of(layer).against_signal(self._variance) for layer in feed.layers]
        energies = [each.energy for each in self._weights]
        self._energy = torch.stack(energies).sum(0) if energies else torch.ones_like(self._variance)
        self._channels = [_Channels.of(feed, [half], self._energy) for half in halves]
        self._all = _Channels.of(feed, halves, self._energy)
        self._novelty = novelty_of(feed, halves) if static else None
        self._errors: dict[_Choice, float] = {}

    def fit(self, choice: _Choice) -> Smoothing:
        return self._all.fit(choice)

    def error(self, choice: _Choice) -> float:
        if choice not in self._errors:
            trials = zip(self._channels, self._halves, reversed(self._halves), strict=True)
            error = sum(self._error(choice, x.fit(choice), *halves) for x, *halves in trials) / 2
            # This mean is of decibels, so that a remote risk cannot outweigh every gain.
            if self._novelty:
                smoothing, chance = self.fit(choice), self._novelty.chance
                risk = self._in_output(_clipping(smoothing, self._novelty.data), smoothing)
                error = error ** (1 - chance) * (error + risk) ** chance
            self._errors[choice] = error
        return self._errors[choice]

    def _in_output(self, error: torch.Tensor, smoothing: Smoothing) -> float:
        """From the mean square error of each smoothed channel."""
        error = error if smoothing.divisor is None else error * smoothing.divisor.square()
        return float(error @ self._energy)

    def _error(self, choice: _Choice, smoothing: Smoothing, seen: Sketch, unseen: Sketch) -> float:
        divisor = torch.ones_like(self._energy) if smoothing.divisor is None else smoothing.divisor
        x, low, high = smoothing(unseen.rows), torch.tensor(smoothing.low), torch.tensor(smoothing.high)
        if not self._static and self._feed.per_token:
            low, high = x.amin(1, keepdim=True), x.amax(1, keepdim=True)
        elif not self._static:
            low, high = smoothing(unseen.lowest[0]).min(), smoothing(unseen.highest[0]).max()
        step = ((high.clamp(min=0) - low.clamp(max=0)) / 255).clamp(min=1e-30)
        error = (x / step).round_().mul_(step).sub_(x).square_().mean(0)
        if self._static:
            error += _clipping(smoothing, unseen)
        if min(choice.below, choice.above) < 1:
            error += _CLIPPING * _clipping(smoothing, seen)
        rounding = sum(each.error(divisor, self._variance) for each in self._weights)
        return self._in_output(error, smoothing) + _UNCOMPENSATED * rounding


def _clipping(smoothing: Smoothing, data: Sketch) -> torch.Tensor:
    """Each channel's mean square of it. The tails tell, unless there is more of it than they can hold."""

    def total(rows: torch.Tensor) -> torch.Tensor:
        x = smoothing(rows)
        return (x - x.clamp(smoothing.low, smoothing.high)).square_().sum(0)

    in_tails = (total(data.highest) + total(data.lowest)) / data.count
    is_more = total(torch.stack([data.highest[-1], data.lowest[-1]])) > 0
    return torch.maximum(in_tails, total(data.rows) / len(data.rows) * is_more) if is_more.any() else in_tails
