"""Matrix products and linear layers between dequantized operands."""

import torch
import torch.nn.functional as F

from ..builders import (
    I8,
    U8,
    Fn,
    dq,
    dqc,
    ints,
    pow2,
    q,
    randn,
    zeros,
)
from ..framework import Example, case


@case(integer=True)
def linear_bias_beyond_int32():
    """A float bias survives when dividing it by the product of scales would overflow int32."""
    m = Fn(
        lambda m, x: F.linear(dq(x, 2.0**-16, 0), dq(m.w, 2.0**-30, 0), m.b),
        w=ints(I8, 3, 4, seed=2),
        b=torch.tensor([6.0, -3.0, 1.5]),
    )
    return m, (ints(I8, 2, 4),)


@case(integer=True)
def linear_u8_s8_no_saturation():
    """Adjacent uint8 by int8 products that exceed int16 when added are not saturated."""
    w = torch.tensor([127, -128, 120, -111], dtype=I8)[:, None].repeat(4, 64)
    return Fn(lambda m, x: F.linear(dq(x, 1.0, 0), dq(m.w, 1.0, 0)), w=w), (ints(U8, 8, 64, lo=240),)


@case(integer=True)
def linear_sum_beyond_int32():
    """An 8-bit dot product long enough to overflow int32 still gives the real sum."""
    m = Fn(lambda m, x: F.linear(dq(x, 1.0, 0), dq(m.w, 1.0, 0)), w=torch.full((2, 90112), -128, dtype=I8))
    return m, (torch.full((2, 90112), 192, dtype=U8),)


@case(integer=True)
def bmm_both_zero_points():
    """A batched product of two activations subtracts both zero points."""
    return Fn(lambda m, a, b: dq(a, 0.125, 171) @ dq(b, 0.25, 130)), (
        ints(U8, 2, 5, 17),
        ints(U8, 2, 17, 3, seed=2),
    )


@case(integer=True)
def linear_relu_mid_zero_point():
    """A ReLU before quantization cannot be dropped when the zero point is above the minimum."""
    m = Fn(
        lambda m, x: q(F.relu(F.linear(dq(x, 0.125, 171), dq(m.w, 2.0**-6, 0))), 0.5, 101, U8),
        w=ints(I8, 8, 16, seed=2),
    )
    return m, (ints(U8, 4, 16),)


@case(integer=True)
def shared_dq_consumers():
    """One dequantized value feeds a product, a rescale and the output without being altered."""

    def fn(m, x):
        y = dq(q(x, 2.0**-5, 120, U8), 2.0**-5, 120)
        return F.linear(y, dq(m.w, 2.0**-6, 0)) + y, y * 4.0, y

    return Fn(fn, w=ints(I8, 8, 8)), (randn(3, 8),)


@case(integer=True)
def int_mm_exact():
    """An int8 product accumulates in int32 and keeps bits that float32 would lose."""
    return Fn(lambda m, a, b: torch._int_mm(a, b)), (
        ints(I8, 17, 2048, lo=100),
        ints(I8, 2048, 8, lo=100, seed=2),
    )


@case(integer=True)
def dynamic_batch_linear():
    """A quantized linear layer compiled once runs at several batch sizes."""
    m = Fn(
        lambda m, x: F.linear(dq(q(x, 2.0**-5, 120, U8), 2.0**-5, 120), dqc(m.w, m.s, m.z, 0)),
        w=ints(I8, 8, 16),
        s=pow2(8),
        z=zeros(8),
    )
    others = [(randn(7, 16, seed=5),), (randn(2, 16, seed=6),)]
    return Example(m, (randn(3, 16),), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),), other_args=others)
