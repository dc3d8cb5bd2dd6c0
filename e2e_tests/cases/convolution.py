"""Convolutions between dequantized operands."""

import torch
import torch.nn.functional as F

from ..builders import (
    I8,
    I32,
    U8,
    Fn,
    dq,
    dqc,
    ints,
    pow2,
    zeros,
)
from ..framework import case


def _conv(weight_shape, **options):
    n = weight_shape[0]
    return Fn(
        lambda m, x: F.conv2d(dq(x, 0.125, 171), dqc(m.w, m.s, m.z, 0), **options),
        w=ints(I8, *weight_shape, seed=2),
        s=pow2(n),
        z=zeros(n),
    )


@case(integer=True)
def conv_pads_with_zero_point():
    """Padding stands for real zero, so the integer input is padded with its zero point."""
    return _conv((4, 3, 3, 3), padding=1), (ints(U8, 1, 3, 6, 6),)


@case(integer=True)
def conv_downsample_block():
    """A strided 1x1 convolution over a residual network's feature map compiles at its real size."""
    m = Fn(
        lambda m, x: F.conv2d(dq(x, 0.125, 0), dqc(m.w, m.s, m.z, 0), m.b, stride=2),
        w=ints(I8, 128, 64, 1, 1, seed=2),
        s=pow2(128),
        z=zeros(128),
        b=ints(I8, 128, seed=3).float(),
    )
    return m, (ints(U8, 1, 64, 56, 56),)


@case(integer=True)
def conv_grouped():
    """A grouped convolution sums, and corrects for zero points, only within each group."""
    m = Fn(
        lambda m, x: F.conv2d(dq(x, 0.125, 171), dqc(m.w, m.s, m.z, 0), padding=1, groups=2),
        w=ints(I8, 6, 2, 3, 3, seed=2),
        s=pow2(6),
        z=torch.tensor([0, 3, -5, 9, 1, -2]),
    )
    return m, (ints(U8, 1, 4, 5, 5),)


@case(integer=True)
def conv_depthwise():
    """A depthwise convolution applies each channel's own scale."""
    return _conv((4, 1, 3, 3), padding=1, groups=4), (ints(U8, 1, 4, 5, 5),)


@case(integer=True)
def conv_transpose_axis_one():
    """A transposed convolution has its output channels, and so its scales, on weight axis 1."""
    m = Fn(
        lambda m, x: F.conv_transpose2d(
            dq(x, 0.125, 171), dqc(m.w, m.s, m.z, 1), stride=2, padding=1, output_padding=1
        ),
        w=ints(I8, 4, 4, 3, 3, seed=2),
        s=pow2(4),
        z=zeros(4),
    )
    return m, (ints(U8, 1, 4, 4, 4),)


@case(integer=True)
def conv_bias_own_scale():
    """An integer bias whose scale is not input scale times weight scale keeps its own scale."""
    m = Fn(
        lambda m, x: F.conv2d(dq(x, 0.5, 3), dq(m.w, 0.25, 0), dq(m.b, 2.0**-6, 0)),
        w=ints(I8, 4, 2, 3, 3, seed=2, lo=-20, hi=20),
        b=torch.tensor([1, -3, 77, -1001], dtype=I32),
    )
    return m, (ints(I8, 1, 2, 5, 5),)
