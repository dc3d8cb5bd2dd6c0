"""Fake quantization: rounding, saturation, masks, and the forms its parameters take."""

import torch
import torch.nn.functional as F

from ..builders import (
    I32,
    INF,
    NAN,
    Fn,
    aten,
    fq,
    halves,
    near_halves,
    pow2,
    randn,
    zeros,
)
from ..framework import case


@case(bitwise=True)
def fq_plain():
    """Per-tensor fake quantization of ordinary values, as a control."""
    return Fn(lambda m, x: fq(x, 0.02, 3)), (randn(4, 16),)


@case(bitwise=True)
def fq_ties_to_even():
    """Exact halves round to the even integer, for both signs."""
    return Fn(lambda m, x: fq(x, 0.25)), (halves(0.25),)


@case(bitwise=True)
def fq_ties_odd_zero_point():
    """An odd zero point is added after rounding, so it does not flip ties."""
    return Fn(lambda m, x: fq(x, 0.25, 125, 0, 255)), (halves(0.25),)


@case(bitwise=True)
def fq_reciprocal():
    """Near ties, fake quantization multiplies by the float32 reciprocal instead of dividing."""
    return Fn(lambda m, x: fq(x, 0.037)), (near_halves(0.037),)


@case(bitwise=True)
def fq_per_channel_ties():
    """Per-channel fake quantization rounds halves to even before adding each zero point."""
    s = pow2(3, -3)
    m = Fn(
        lambda m, x: torch.fake_quantize_per_channel_affine(x, m.s, m.z, 0, -128, 127),
        s=s,
        z=torch.tensor([0, 1, -3], dtype=I32),
    )
    return m, (s[:, None] * halves(1.0),)


@case(bitwise=True)
def fq_per_channel_float_zero_point():
    """A fractional float zero point takes part in the rounding."""
    m = Fn(
        lambda m, x: torch.fake_quantize_per_channel_affine(x, m.s, m.z, 0, 0, 255),
        s=pow2(3, -5),
        z=torch.tensor([100.25, 127.5, 130.75]),
    )
    return m, (randn(3, 32),)


@case(bitwise=True)
def fq_infinity():
    """Infinities and huge finite values saturate to the nearer end of the range."""
    return Fn(lambda m, x: fq(x, 0.5, 7)), (torch.tensor([INF, -INF, 3e38, -3e38, 1e12, -1e12, 2.0]),)


@case(bitwise=True)
def fq_nan():
    """A NaN input gives the same value as eager and leaves its neighbours alone."""
    return Fn(lambda m, x: fq(x, 0.5, 7)), (torch.tensor([1.0, NAN, -1.0, NAN]),)


@case(bitwise=True)
def fq_float16():
    """A float16 input is scaled and rounded in float32, then narrowed once."""
    return Fn(lambda m, x: fq(x, 0.021, 5)), (randn(512).half(),)


@case(bitwise=True)
def fq_float16_wide_range():
    """A 16-bit range works on a float16 input although 65535 overflows float16."""
    return Fn(lambda m, x: fq(x, 2.0**-13, 32768, 0, 65535)), ((randn(256) * 3).half(),)


@case(bitwise=True)
def fq_mask_returned():
    """The mask is true where the rounded value lies inside the range, ends included."""
    x = torch.tensor([-9.0, -8.51, -8.5, -8.0, 0.0, 7.0, 7.49, 7.5, 8.0])
    return Fn(lambda m, x: aten.fake_quantize_per_tensor_affine_cachemask(x, 1.0, 0, -8, 7)), (x,)


@case(bitwise=True)
def fq_tensor_qparams():
    """Scale and zero point may arrive as run-time tensors."""
    return Fn(lambda m, x, s, z: fq(x, s, z, 0, 255)), (
        randn(4, 8),
        torch.tensor([2.0**-6]),
        torch.tensor([131], dtype=I32),
    )


@case(bitwise=True)
def fq_learnable():
    """The learnable-scale variant computes ordinary fake quantization going forward."""
    m = Fn(
        lambda m, x: torch._fake_quantize_learnable_per_tensor_affine(x, m.s, m.z, 0, 255, 1.0),
        s=torch.tensor([2.0**-5]),
        z=torch.tensor([120.0]),
    )
    return m, (randn(4, 8),)


@case(bitwise=True)
def fq_observed_qparams():
    """Scale and zero point found by a stock observer are held as one-element buffers."""
    from torch.ao.quantization import FakeQuantize

    m = FakeQuantize()
    m(randn(64, seed=3))
    m.disable_observer()
    scale, zp = m.scale.clone(), m.zero_point.clone()
    lo, hi = m.quant_min, m.quant_max
    return Fn(lambda m, x: fq(x, m.s, m.z, lo, hi), s=scale, z=zp), (randn(4, 8),)


@case(bitwise=True)
def fq_fused_observer_frozen():
    """The fused observer and fake quantizer that QAT inserts works with its observer switched off."""
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

    m = FusedMovingAvgObsFakeQuantize()
    m(randn(64, seed=3))
    m.disable_observer()
    return m.eval(), (randn(4, 8),)


@case(bitwise=True)
def fq_zero_dim():
    """A 0-d tensor is fake-quantized and stays 0-d."""
    return Fn(lambda m, x: fq(x, 0.25, 1)), (torch.tensor(1.3),)


@case(integer=True)
def fq_qat_linear():
    """A linear layer between fake quantizers, the form a QAT model takes."""

    def fn(m, x):
        w = torch.fake_quantize_per_channel_affine(m.w, m.s, m.z, 0, -127, 127)
        return fq(F.linear(fq(x, 2.0**-5, 128, 0, 255), w), 0.25, 128, 0, 255)

    return Fn(fn, w=randn(8, 32, seed=2), s=pow2(8, -6), z=zeros(8).int()), (randn(4, 32),)
