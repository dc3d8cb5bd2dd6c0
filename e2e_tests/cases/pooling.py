"""Pooling and addition between a dequantize and a quantize."""

import torch.nn.functional as F

from ..builders import (
    I8,
    U8,
    Fn,
    dq,
    ints,
    q,
)
from ..framework import case


@case
def add_requantize_ties():
    """A sum of differently scaled inputs is rounded once, with ties to even."""
    return Fn(lambda m, a, b: q(dq(a, 0.25, 131) + dq(b, 0.5, 77), 1.0, 101, U8)), (
        ints(U8, 256),
        ints(U8, 256, seed=2),
    )


@case
def avg_pool_counts_padding():
    """Average pooling counts padding as real zero, not as integer code zero."""
    return Fn(lambda m, x: q(F.avg_pool2d(dq(x, 0.25, 171), 2, 2, 1), 0.25, 171, U8)), (ints(U8, 1, 2, 6, 6),)


@case
def avg_pool_skips_padding():
    """Average pooling that excludes padding divides border windows by fewer elements."""
    m = Fn(lambda m, x: q(F.avg_pool2d(dq(x, 0.25, 171), 2, 2, 1, count_include_pad=False), 0.25, 171, U8))
    return m, (ints(U8, 1, 2, 6, 6),)


@case
def max_pool_negative_scale():
    """A negative scale reverses the order of codes, so max pooling cannot run on them directly."""
    return Fn(lambda m, x: q(F.max_pool2d(dq(x, -0.5, 4), 3, 2, 1), -0.5, 4, I8)), (ints(I8, 1, 2, 6, 6),)
