"""Four-bit integers and eight-bit floats."""

import torch
import torch.nn.functional as F

from ..builders import (
    I8,
    U8,
    Fn,
    ints,
    pow2,
    qd,
)
from ..framework import case


@case
def int4_packed_odd_width():
    """Signed nibbles of an odd-width packed matrix unpack in order and without the spare one."""

    def fn(m, x):
        nibbles = torch.stack([m.w & 15, m.w >> 4], -1).flatten(1)[:, :7].to(I8)
        return F.linear(x, torch.where(nibbles > 7, nibbles - 16, nibbles).float() * m.s[:, None])

    return Fn(fn, w=ints(U8, 3, 4), s=pow2(3)), (ints(I8, 2, 7, seed=2).float(),)


@case
def int4_groups():
    """Four-bit group scales cover consecutive runs of a row, with an odd number of groups."""
    m = Fn(
        lambda m, x: F.linear(x, qd.dequantize_per_channel_group(m.w, m.s, m.z, -8, 7, I8, 4, torch.float32)),
        w=ints(I8, 5, 12, lo=-8, hi=7),
        s=pow2(15).reshape(5, 3),
        z=ints(I8, 5, 3, lo=-3, hi=3, seed=3),
    )
    return m, (ints(I8, 2, 12, seed=2).float(),)


@case(bitwise=True)
def fp8_e4m3_overflow():
    """A cast to e4m3 saturates finite overflow at 448."""
    x = torch.tensor([440.0, 448.0, 464.0, 470.0, 1e4, -470.0, -1e4, 1.0])
    return Fn(lambda m, x: x.to(torch.float8_e4m3fn).float()), (x,)


@case(bitwise=True)
def fp8_e4m3_ties_and_subnormals():
    """A clamped e4m3 round trip rounds every midpoint to even and keeps subnormals."""
    grid = torch.arange(127).to(U8).view(torch.float8_e4m3fn).float()
    x = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([900.0])]) * 0.5
    return Fn(lambda m, x: (x / 0.5).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.5), (
        torch.cat([x, -x]),
    )


@case
def fp8_weight_linear():
    """A weight stored as e4m3 is widened and scaled ahead of a linear layer."""
    w = ints(I8, 4, 16, lo=-15, hi=15).float().to(torch.float8_e4m3fn)
    return Fn(lambda m, x: F.linear(x, m.w.float() * 0.25), w=w), (ints(I8, 3, 16, seed=2).float(),)
