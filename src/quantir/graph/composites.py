"""Ops that are defined by their decomposition into others, and stay whole until the last lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from quantir.arithmetic import Array
from quantir.errors import ShapeError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast, widened
from quantir.graph.movement import squeeze
from quantir.graph.op import SMALL, Op, Type, Value
from quantir.graph.reductions import Reduce, reduce
from quantir.graph.views import check_axes
from quantir.shape_library.movement import axes_in
from quantir.shape_library.symbolic import product


@dataclass(frozen=True)
class Composite(Op):
    """`decompose(g, *operands)` gets half floats as float32, and its result is rounded once."""

    decompose: ClassVar[Callable[..., Value]]

    def expand(self, g: Builder, *operands: Value) -> Value:
        return cast(g, self.decompose(g, *(widened(g, x) for x in operands)), self.infer(*operands)[1])

    def evaluate(self, *arrays: Array) -> Array:
        g = Builder(folds_all=True)
        return self.expand(g, *map(g.constant, arrays)).contents()


@dataclass(frozen=True)
class _AlongAxes(Composite):
    axes: tuple[int, ...]

    fold_limit = SMALL
    axis_fields = ("axes",)

    def infer(self, input: Value) -> Type:
        if not input.is_float:
            raise ShapeError(f"it is not defined on {input.dtype.name}")
        check_axes(self.axes, input)
        return input.shape, input.dtype


class Mean(_AlongAxes):
    """The sum along `axes`, which keep a size of 1, divided by the number of its terms."""

    name = "mean"

    def infer(self, input: Value) -> Type:
        super().infer(input)
        return Reduce("add", self.axes).infer(input)

    def decompose(self, g: Builder, x: Value) -> Value:
        count = cast(g, g.holding(product([x.shape[axis] for axis in self.axes])), x.dtype)
        return reduce(g, "add", x, self.axes) / count


class Softmax(_AlongAxes):
    """`exp(input - max)`, times the reciprocal of its sum along `axes`."""

    name = "softmax"

    def decompose(self, g: Builder, x: Value) -> Value:
        powers = g.map("exp", x - reduce(g, "maximum", x, self.axes))
        return powers * (1 / reduce(g, "add", powers, self.axes))


class LogSoftmax(_AlongAxes):
    """The logarithm of `softmax`. A maximum's term of 1 is added by `log1p`, for precision near 0."""

    name = "log_softmax"

    def decompose(self, g: Builder, x: Value) -> Value:
        top = reduce(g, "maximum", x, self.axes)
        gap = top - x  # Each pass starts from `x`, so that no tensor is stored between them.
        others = reduce(g, "add", g.where(gap.equals(0), 0, g.map("exp", -gap)), self.axes)
        ties = reduce(g, "add", cast(g, x.equals(top), x.dtype), self.axes) - 1
        return x - top - g.map("log1p", others + ties)


@dataclass(frozen=True)
class RmsNorm(_AlongAxes):
    """`input * rsqrt(mean(input * input) + epsilon)`, with the mean along `axes`.

    With `divides`, it divides by the square root instead, which may differ in the last bit.
    """

    epsilon: float
    divides: bool = False

    name = "rms_norm"

    def centred(self, g: Builder, x: Value) -> Value:
        return x

    def radicand(self, g: Builder, centred: Value) -> Value:
        return mean(g, centred * centred, self.axes) + self.epsilon

    def decompose(self, g: Builder, x: Value) -> Value:
        centred = self.centred(g, x)
        scale, root = ("divide", "sqrt") if self.divides else ("multiply", "rsqrt")
        return g.map(scale, centred, g.map(root, self.radicand(g, centred)))


class LayerNorm(RmsNorm):
    """The `rms_norm` of `input - mean(input)`. It serves group and instance normalization too."""

    name = "layer_norm"

    def centred(self, g: Builder, x: Value) -> Value:
        return x - mean(g, x, self.axes)


def _ascending(axes: Sequence[int], x: Value) -> tuple[int, ...]:
    return tuple(sorted(axes_in(axes, x.rank)))


def mean(g: Builder, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """The mean of integers is truncated."""
    op = Mean(_ascending(axes, x))
    result = x if not op.axes else g.apply(op, x) if x.is_float else op.decompose(g, x)
    return result if keep else squeeze(g, result, op.axes)


def softmax(g: Builder, x: Value, axes: Sequence[int], log: bool = False) -> Value:
    return g.apply((LogSoftmax if log else Softmax)(_ascending(axes, x)), x)


def normalize(g: Builder, x: Value, axes: Sequence[int], epsilon: float, centre: bool = True) -> Value:
    """`x` with mean 0 and variance 1, or without `centre` just a mean square of 1."""
    return g.apply((LayerNorm if centre else RmsNorm)(_ascending(axes, x), float(epsilon)), x)


def statistics(g: Builder, x: Value, axes: Sequence[int], epsilon: float, centre: bool = True) -> list[Value]:
    """The mean and the inverse deviation that `normalize` uses."""
    op, wide = (LayerNorm if centre else RmsNorm)(_ascending(axes, x), epsilon), widened(g, x)
    return [mean(g, wide, axes), g.map("rsqrt", op.radicand(g, op.centred(g, wide)))]
