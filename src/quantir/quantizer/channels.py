"""Find the channels that can be rescaled without changing what a model computes.

    h = norm(x) * gain + bias                 h = norm(x) * (gain / s) + (bias - m) / s
    y = h @ w + b                   equals    y = h @ (s * w) + (b + m @ w)

That holds if nothing else sees the channels of `h`. To find out, a framework's tracer tags each element of a
value with the channel that it is proportional to. Views move the tags as they move the data, and rectifiers,
pools and products keep them. Any other use pins the channels, and so does a second reader. No step knows an
architecture, yet this finds norms before projections, the values of attention, gated feed-forward layers
and chains of convolutions.
"""

import collections
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

Shape = Sequence[int]


@dataclass(frozen=True)
class Parameter:
    """A stored vector with an element for each channel. The model uses it plus `offset`."""

    key: Hashable
    offset: float = 0.0


@dataclass(frozen=True)
class Vector:
    """A value that is a parameter, with the sizes by which it is broadcast."""

    parameter: Parameter
    shape: Shape

    def axis_in(self, shape: Shape) -> int | None:
        axes = [axis - len(self.shape) for axis, size in enumerate(self.shape) if size != 1]
        return axes[0] if len(axes) == 1 and len(self.shape) <= len(shape) else None


@dataclass(eq=False)
class Origin:
    """Dividing an element of all the `parameters`, and that output of the `layer`, divides one channel."""

    size: int
    layer: str | None = None
    parameters: set[Parameter] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Tag:
    """`channels` has the shape of the value that is tagged. `bias` is what was last added to that."""

    origin: Origin
    channels: torch.Tensor
    bias: Parameter | None = None

    def along(self, axis: int) -> tuple[int, ...] | None:
        """The channel at each position of the axis, if no other axis has a say in it."""
        first = self.unmixed(set(range(self.channels.dim())) - {axis % self.channels.dim()})
        return None if first is None else _interned(tuple(first.flatten().tolist()))

    def unmixed(self, axes: Collection[int]) -> torch.Tensor | None:
        """The channels with `axes` shrunk to one element, if they do not vary along them."""
        rank = self.channels.dim()
        shrunk = {axis % rank for axis in axes}
        first = self.channels[tuple(slice(1 if axis in shrunk else None) for axis in range(rank))]
        return first if first.numel() and bool((self.channels == first).all()) else None


# What is known of a value.
Known = Tag | Vector | None


@dataclass(frozen=True)
class Fold:
    """A layer's input n is `channels[n]` of the `origin`. A shift can go into the `bias`, if there is one."""

    origin: Origin
    channels: tuple[int, ...]
    bias: Parameter | None


@dataclass(frozen=True)
class Readers:
    """Layers that read the same values."""

    layers: tuple[str, ...]
    fold: Fold | None = None


class Flow:
    """Takes a model's ops in their order of execution. Each method pins the operands that it cannot follow.

    A `shape` is that of the op's result.
    """

    def __init__(self) -> None:
        self._origins: dict[Hashable, Origin] = {}
        self._pinned: dict[Origin, torch.Tensor] = {}
        self._unshiftable: set[Origin] = set()
        self._users: dict[Hashable, set[Origin | None]] = collections.defaultdict(set)
        self._reads: dict[str, list[tuple[Hashable, Fold | None]]] = collections.defaultdict(list)

    def pin(self, *operands: Known) -> None:
        for each in operands:
            if isinstance(each, Vector):
                self._users[each.parameter.key].add(None)
            elif each is not None:
                pinned = self._pinned.setdefault(each.origin, torch.zeros(each.origin.size, dtype=torch.bool))
                pinned[each.channels.flatten()] = True

    def read(self, layer: str, value: Hashable, x: Known, axis: int) -> None:
        """A layer that is being quantized takes `value`, whose features are on `axis`."""
        if isinstance(x, Tag) and (channels := x.along(axis)):
            self._reads[layer].append((value, Fold(x.origin, channels, x.bias)))
        else:
            self.pin(x)
            self._reads[layer].append((value, None))

    def written(self, layer: str, shape: Shape, axis: int) -> Tag:
        """The output of such a layer."""
        return _tag(self._origins.setdefault(layer, Origin(shape[axis], layer)), shape, axis)

    def scaled(self, x: Known, shape: Shape, mixing: Collection[int] = ()) -> Tag | None:
        """An op f with f(s * x) = s * f(x) for every positive s, which combines elements along `mixing`."""
        if isinstance(x, Tag) and (channels := x.unmixed(mixing)) is not None:
            self._unshiftable.add(x.origin)
            return Tag(x.origin, channels.expand(tuple(shape)))
        self.pin(x)
        return None

    def multiply(self, left: Known, right: Known, shape: Shape) -> Tag | None:
        for gain, other in ((left, right), (right, left)):
            if isinstance(gain, Vector) and (axis := gain.axis_in(shape)) is not None:
                self.pin(other)
                origin = self._origins.setdefault(gain.parameter, Origin(shape[axis]))
                self._use(gain.parameter, origin)
                return _tag(origin, shape, axis)
        kept, other = (right, left) if isinstance(right, Tag) else (left, right)
        self.pin(other)
        return self.scaled(kept, shape)

    def add(self, left: Known, right: Known, shape: Shape) -> Tag | None:
        for x, bias in ((left, right), (right, left)):
            if isinstance(x, Tag) and isinstance(bias, Vector) and x.channels.shape == tuple(shape):
                axis = bias.axis_in(shape)
                if axis is not None and x.along(axis) == tuple(range(x.origin.size)):
                    self._use(bias.parameter, x.origin)
                    return replace(x, bias=bias.parameter)
        self.pin(left, right)
        return None

    def normalize(self, x: Known, affine: Sequence[Known], shape: Shape, axis: int) -> Tag | None:
        """`affine` has the gain along `axis`, and the bias if the norm has one."""
        self.pin(x)
        ones = (1,) * (len(shape) - axis % len(shape) - 1)
        gain, *bias = (
            replace(each, shape=(*each.shape, *ones)) if isinstance(each, Vector) else each for each in affine
        )
        product = self.multiply(None, gain, shape)
        return self.add(product, bias[0], shape) if bias else product

    def readers(self) -> list[Readers]:
        """All the layers that were seen, grouped by what they read."""
        groups: dict[Hashable, list[str]] = collections.defaultdict(list)
        for layer, reads in self._reads.items():
            groups[tuple(value for value, _ in reads)].append(layer)
        folds = {
            tuple(names): {fold for name in names for _, fold in self._reads[name]}
            for names in groups.values()
        }
        # Each pin and each fold is a claim on a channel, and a fold must be the only one.
        claims = {origin: pinned.int() for origin, pinned in self._pinned.items()}
        for fold in (fold for each in folds.values() for fold in each if fold):
            counts = claims.setdefault(fold.origin, torch.zeros(fold.origin.size, dtype=torch.int32))
            counts[torch.tensor(fold.channels).unique()] += 1

        def checked(fold: Fold | None, *others: Fold | None) -> Fold | None:
            if fold is None or others or claims[fold.origin][torch.tensor(fold.channels)].max() > 1:
                return None
            if any(self._users[each.key] != {fold.origin} for each in fold.origin.parameters):
                return None
            return replace(fold, bias=None) if fold.origin in self._unshiftable else fold

        return [Readers(names, checked(*each)) for names, each in folds.items()]

    def _use(self, parameter: Parameter, origin: Origin) -> None:
        origin.parameters.add(parameter)
        self._users[parameter.key].add(origin)


@functools.lru_cache(64)
def _interned(channels: tuple[int, ...]) -> tuple[int, ...]:
    """Every block has the same few, and Python's integers are large."""
    return channels


def _tag(origin: Origin, shape: Shape, axis: int) -> Tag:
    sizes = [size if index == axis % len(shape) else 1 for index, size in enumerate(shape)]
    return Tag(origin, torch.arange(shape[axis], dtype=torch.int32).view(sizes).expand(tuple(shape)))
