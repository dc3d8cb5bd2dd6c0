"""The shape rule of each op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from quantir.errors import ShapeError
from quantir.shape_library.dims import Dim, Shape, affine, broadcast_shape, check_broadcasts_to, differ, show


def quantize_shape(x: Shape, scale: Shape, zero_point: Shape, block: Sequence[int]) -> Shape:
    """The input's shape, for quantize, dequantize and fake-quantize alike.

    A parameter has rank 0, or on each axis either one entry or one for every `block[axis]` elements.
    """
    if len(block) != len(x) or min(block, default=0) < 0:
        raise ShapeError(f"block is {show(block)}, but needs a size of 0 or more for each of {len(x)} axes")
    for what, parameter in (("scale", scale), ("zero point", zero_point)):
        if (rank := len(parameter)) not in (0, len(x)):
            raise ShapeError(f"the {what} has rank {rank}, but must have rank 0 or the input's, {len(x)}")
        for axis, count in enumerate(parameter):
            needed = affine(x[axis], 1, block[axis] - 1, block[axis]) if block[axis] else 1
            if count != 1 and differ(count, needed):
                raise ShapeError(
                    f"the {what} has {count} entries on axis {axis}, but the input {show(x)} needs {needed}"
                )
    return tuple(x)


def matmul_shape(lhs: Shape, rhs: Shape, transpose_rhs: bool = False) -> Shape:
    """NumPy's matmul: batch axes broadcast, and a vector operand adds no axis to the result."""
    if not lhs or not rhs:
        raise ShapeError(f"matmul needs operands of rank 1 or more, not {show(lhs)} and {show(rhs)}")
    columns: Shape
    if len(rhs) == 1:
        depth, columns = rhs[0], ()
    else:
        depth, columns = (rhs[-1], (rhs[-2],)) if transpose_rhs else (rhs[-2], (rhs[-1],))
    if differ(lhs[-1], depth):
        raise ShapeError(f"the left operand has {lhs[-1]} features, but the right operand expects {depth}")
    return (*broadcast_shape(lhs[:-2], rhs[:-2]), *lhs[-2:-1], *columns)


def int_matmul_shape(
    lhs: Shape, rhs: Shape, lhs_zero_point: Shape, rhs_zero_point: Shape, transpose_rhs: bool = False
) -> Shape:
    check_broadcasts_to("left zero point", lhs_zero_point, lhs)
    check_broadcasts_to("right zero point", rhs_zero_point, rhs)
    return matmul_shape(lhs, rhs, transpose_rhs)


@dataclass(frozen=True)
class Window:
    """How a convolution's kernel moves: one entry for each spatial axis, and an empty tuple for the default.

    A transposed convolution is the gradient of the plain one with the same window, so its padding removes
    output, and `output_padding` adds some at the high end.
    """

    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pad_low: tuple[int, ...] = ()
    pad_high: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    output_padding: tuple[int, ...] = ()

    def completed(self, rank: int) -> Window:
        """This window with its defaults written out for `rank` spatial axes."""
        ones, zeros = (1,) * rank, (0,) * rank
        return Window(
            tuple(self.strides) or ones,
            tuple(self.dilations) or ones,
            tuple(self.pad_low) or zeros,
            tuple(self.pad_high) or zeros,
            self.groups,
            self.transposed,
            tuple(self.output_padding) or zeros,
        )

    def extent(self, axis: int, kernel: int) -> tuple[int, int, int]:
        """The factor, offset and divisor that turn an input size into the output size."""
        stride, span = self.strides[axis], self.dilations[axis] * (kernel - 1) + 1
        padding = self.pad_low[axis] + self.pad_high[axis]
        if self.transposed:
            return stride, span - stride - padding + self.output_padding[axis], 1
        return 1, padding - span + stride, stride


def _check_window(window: Window, rank: int) -> None:
    for name in ("strides", "dilations", "pad_low", "pad_high", "output_padding"):
        if len(values := getattr(window, name)) != rank:
            raise ShapeError(f"{name} is {show(values)}, but the input has {rank} spatial axes")
    if min(*window.strides, *window.dilations, window.groups) < 1:
        raise ShapeError("strides, dilations and groups must be positive")
    if any(window.output_padding) and not window.transposed:
        raise ShapeError("only a transposed convolution has output padding")


def conv_shape(x: Shape, weight: Shape, window: Window) -> Shape:
    """[batch, spatial..., channels] by [outputs, kernel..., channels / groups], transposed or not."""
    if len(x) < 3 or len(weight) != len(x):
        raise ShapeError(f"the input {show(x)} and the weight {show(weight)} need one rank, of 3 or more")
    batch, *spatial, channels = x
    outputs, *kernel, group_channels = weight
    window = window.completed(len(spatial))
    _check_window(window, len(spatial))
    if differ(channels, expected := affine(group_channels, window.groups)):
        raise ShapeError(f"the input has {channels} channels, but the weight expects {expected}")
    if isinstance(outputs, int) and outputs % window.groups:
        raise ShapeError(f"{outputs} output channels do not divide into {window.groups} groups")
    result: list[Dim] = []
    for axis, (dim, taps) in enumerate(zip(spatial, kernel, strict=True)):
        result.append(affine(dim, *window.extent(axis, taps)) if isinstance(taps, int) else None)
        if taps == 0 or (isinstance(result[-1], int) and result[-1] < 1):
            raise ShapeError(
                f"the kernel {show(kernel)} leaves no output from the padded input {show(spatial)}"
            )
    return (batch, *result, outputs)


def int_conv_shape(
    x: Shape, weight: Shape, input_zero_point: Shape, weight_zero_point: Shape, window: Window
) -> Shape:
    if input_zero_point:
        raise ShapeError(f"the input's zero point has shape {show(input_zero_point)}, but must have rank 0")
    check_broadcasts_to("weight's zero point", weight_zero_point, weight)
    return conv_shape(x, weight, window)


def rescale_shape(accumulator: Shape, *terms: Shape) -> Shape:
    """`terms` are the shapes of the op's other operands."""
    for term in terms:
        check_broadcasts_to("scale, bias, residual or zero point", term, accumulator)
    return tuple(accumulator)
