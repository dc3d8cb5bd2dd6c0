"""Short spellings for PyTorch cases: seeded tensors, quantization ops, and a module made of a function.

With power-of-two scales and small integers, float sums are exact in any order, so a right compiler matches
eager mode bit for bit.
"""

import torch
import torch.ao.quantization.fx._decomposed  # registers torch.ops.quantized_decomposed

qd = torch.ops.quantized_decomposed
aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
U8, I8, I16, U16, I32 = torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32


class Fn(torch.nn.Module):
    """Calls fn(self, *inputs); keyword tensors become buffers."""

    def __init__(self, fn, **buffers):
        super().__init__()
        self.fn = fn
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=_generator(seed))


def ints(dtype, *shape, seed=1, lo=None, hi=None):
    info = torch.iinfo(dtype)
    lo, hi = info.min if lo is None else lo, info.max if hi is None else hi
    return torch.randint(lo, hi + 1, shape, generator=_generator(seed)).to(dtype)


def pow2(n, first=-7):
    return 2.0 ** (first + torch.arange(n) % 4).float()


def zeros(n):
    return torch.zeros(n, dtype=torch.int64)


def q(x, scale, zp, dtype):
    return qd.quantize_per_tensor(x, scale, zp, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype)


def dq(x, scale, zp):
    return qd.dequantize_per_tensor(x, scale, zp, torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, x.dtype)


def qc(x, scales, zps, axis, dtype):
    return qd.quantize_per_channel(
        x, scales, zps, axis, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    )


def dqc(x, scales, zps, axis):
    return qd.dequantize_per_channel(
        x, scales, zps, axis, torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, x.dtype
    )


def fq(x, scale, zp=0, lo=-128, hi=127):
    return torch.fake_quantize_per_tensor_affine(x, scale, zp, lo, hi)


def halves(scale):
    return ((torch.arange(-120, 120, dtype=torch.float64) + 0.5) * scale).float()


def near_halves(scale):
    x = halves(scale)
    return torch.cat([x, torch.nextafter(x, x + 1), torch.nextafter(x, x - 1)])


def seeded(module):
    for i, p in enumerate(module.parameters()):
        p.data = randn(*p.shape, seed=10 + i) * 0.3
    return module.eval().requires_grad_(False)
