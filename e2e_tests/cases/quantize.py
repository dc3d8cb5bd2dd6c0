"""Quantize and dequantize, with constant and run-time parameters."""

import torch

from ..builders import (
    I8,
    INF,
    NAN,
    U8,
    U16,
    Fn,
    dq,
    dqc,
    halves,
    ints,
    near_halves,
    pow2,
    q,
    qc,
    qd,
    randn,
)
from ..framework import case


@case
def q_ties_odd_zero_point():
    """Quantization rounds halves to even and only then adds an odd zero point."""
    return Fn(lambda m, x: q(x, 0.25, 125, U8)), (halves(0.25),)


@case
def q_reciprocal():
    """Near ties, quantization multiplies by the reciprocal of the scale instead of dividing."""
    return Fn(lambda m, x: q(x, 0.037, 0, I8)), (near_halves(0.037),)


@case
def q_saturates():
    """Out-of-range and infinite inputs saturate for unsigned and signed storage."""
    x = torch.tensor([INF, -INF, 3e38, -3e38, 5e9, -5e9, 300.0, -300.0, 0.0])
    return Fn(lambda m, x: (q(x, 1.0, 140, U8), q(x, 1.0, -9, I8))), (x,)


@case
def q_nan():
    """A NaN input quantizes to the same code as eager."""
    return Fn(lambda m, x: q(x, 0.5, 7, I8)), (torch.tensor([1.0, NAN, -1.0, NAN]),)


@case
def q_float16_input():
    """A float16 input is widened to float32 before it is quantized."""
    return Fn(lambda m, x: q(x, 0.021, 5, I8)), (randn(512).half(),)


@case
def q_by_hand_uint8():
    """A quantizer written as round, clamp and cast keeps uint8 codes above 127."""
    return Fn(lambda m, x: (torch.round(x * 64.0) + 131).clamp(0, 255).to(U8)), (randn(64),)


@case
def dq_uint8_all_codes():
    """Every uint8 code is zero-extended before a zero point above 127 is subtracted."""
    return Fn(lambda m, x: dq(x, 0.5, 200)), (torch.arange(256).to(U8),)


@case
def dq_int8_extreme_zero_point():
    """Code minus zero point is computed wider than 8 bits."""
    return Fn(lambda m, x: (dq(x, 0.5, -128), dq(x, 0.5, 127))), (torch.arange(-128, 128).to(I8),)


@case
def dq_per_channel_uint8_zero_points():
    """Zero points stored in a uint8 tensor are read as unsigned."""
    m = Fn(lambda m, x: dqc(x, m.s, m.z, 0), s=pow2(4), z=torch.tensor([3, 128, 200, 255], dtype=U8))
    # Codes stay at or above the zero point: below it, eager's own uint8 subtraction wraps.
    return m, (torch.maximum(ints(U8, 4, 8), m.z[:, None]),)


@case
def qdq_negative_axis():
    """A negative channel axis counts from the end, on a tensor whose sides are all equal."""
    m = Fn(lambda m, x: dqc(qc(x, m.s, m.z, -1, I8), m.s, m.z, -1), s=pow2(4), z=torch.tensor([0, 5, -7, 20]))
    return m, (randn(4, 4, 4),)


@case
def qdq_uint16():
    """Unsigned 16-bit codes above 32767 stay unsigned."""
    return Fn(lambda m, x: dq(q(x, 2.0**-14, 40000, U16), 2.0**-14, 40000)), (randn(128) * 3,)


@case
def qdq_zero_dim():
    """A 0-d tensor survives quantization and dequantization."""
    return Fn(lambda m, x: dq(q(x, 0.25, 3, I8), 0.25, 3)), (torch.tensor(-1.3),)


@case
def qdq_twice():
    """Two round trips with different parameters both round and both clamp."""
    return Fn(lambda m, x: dq(q(dq(q(x, 0.375, 0, I8), 0.375, 0), 2.0**-6, 100, U8), 2.0**-6, 100)), (
        randn(128) * 2,
    )


@case
def qdq_tensor_qparams():
    """Quantize and dequantize accept a scale and zero point given as run-time tensors."""

    def fn(m, x, s, z):
        return qd.dequantize_per_tensor.tensor(
            qd.quantize_per_tensor.tensor(x, s, z, 0, 255, U8), s, z, 0, 255, U8
        )

    return Fn(fn), (randn(4, 8), torch.tensor([2.0**-6]), torch.tensor([131]))


def _dynamic_round_trip(m, x):
    s, z = qd.choose_qparams.tensor(x, 0, 255, 2.0**-23, U8)
    return qd.dequantize_per_tensor.tensor(
        qd.quantize_per_tensor.tensor(x, s, z, 0, 255, U8), s, z, 0, 255, U8
    )


@case
def dynamic_choose_qparams():
    """Scale and zero point are chosen from the input's range at run time."""
    return Fn(_dynamic_round_trip), (randn(4, 8),)


@case
def dynamic_per_token():
    """Each row gets its own run-time scale and zero point."""

    def fn(m, x):
        s, z = qd.choose_qparams_per_token_asymmetric(x, I8)
        return qd.dequantize_per_token(
            qd.quantize_per_token(x, s, z, -128, 127, I8), s, z, -128, 127, I8, torch.float32
        )

    return Fn(fn), (randn(4, 8),)
