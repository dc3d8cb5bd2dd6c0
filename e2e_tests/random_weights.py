"""Weights in any format, with random codes and parameters."""

import torch

from quantir.arithmetic.formats import E8M0, WeightFormat
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight


def random_parts(format, shape, generator, name="codes"):
    """The tensors of a weight, by name. None of them is NaN, huge, or zero where it divides."""
    if not isinstance(format, WeightFormat):
        return {name: (1e-3 * (1 + torch.rand(shape, generator=generator))).to(getattr(torch, format))}
    low, high = (118, 126) if format.table == E8M0 else format.code_range
    codes = torch.randint(
        low, high + 1, shape, generator=generator, dtype=torch.int8 if low < 0 else torch.uint8
    )
    parts = {name: (codes & 0xBF).view(torch.float8_e4m3fn) if format.storage == "e4m3fn" else codes}
    shape = (1, codes.numel()) if format.flat else shape
    counts = [-(-size // (step or size)) for size, step in zip(shape, format.block, strict=True)]
    zero_point = WeightFormat(format.bits, format.storage) if format.zero_point else None
    for role, stored in (("scale", format.scale), ("offset", format.offset), ("zero_point", zero_point)):
        if stored:
            parts |= random_parts(stored, counts, generator, role if name == "codes" else f"{name}_{role}")
    return parts


def random_linear(format, shape, seed=0):
    parts = random_parts(format, shape, torch.Generator().manual_seed(seed))
    return QuantizedLinear(NarrowWeight.of(format, parts), None, None)
