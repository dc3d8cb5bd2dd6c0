"""Random weights in any format, and the values that they stand for, by NumPy alone."""

import ml_dtypes
import numpy as np
import torch

from quantir.arithmetic.formats import WeightFormat
from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.huggingface.weights import NarrowWeight

SMALL_FLOATS = {"e2m1": ml_dtypes.float4_e2m1fn, "e4m3fn": ml_dtypes.float8_e4m3fn}


def random_parts(format, shape, random, name="codes"):
    """The tensors of a weight, by name, and its values."""
    if not isinstance(format, WeightFormat):
        stored = torch.from_numpy(random.uniform(0.002, 0.02, shape)).to(getattr(torch, format))
        return {name: stored}, stored.float().numpy()

    low, high = format.code_range
    if format.storage == "e4m3fn":
        codes = random.integers(0, 0x60, shape) | random.integers(0, 2, shape) << 7
    else:  # Powers of two stay near 1.
        codes = random.integers(*((120, 130) if np.isnan(format.table).any() else (low, high + 1)), shape)
    codes = codes.astype(np.int8 if low < 0 else np.uint8)
    parts = {name: torch.from_numpy(codes)}
    if format.storage == "e4m3fn":
        parts[name] = parts[name].view(torch.float8_e4m3fn)
    values = np.float32(format.table)[codes] if format.table else codes
    values = values.view(SMALL_FLOATS.get(format.storage, values.dtype)).astype(np.float32)

    values = values.reshape(1, -1) if format.flat else values
    block = [step or size for step, size in zip(format.block, values.shape, strict=True)]
    counts = tuple(-(-size // step) for size, step in zip(values.shape, block, strict=True))
    owner = np.ix_(*(np.arange(size) // step for size, step in zip(values.shape, block, strict=True)))

    def parameter(role, stored):
        more, numbers = random_parts(stored, counts, random, role if name == "codes" else f"{name}_{role}")
        parts.update(more)
        return numbers[owner]

    if format.zero_point:
        values = values - parameter("zero_point", WeightFormat(format.bits, format.storage))
    if format.scale:
        values = (np.divide if format.divides else np.multiply)(values, parameter("scale", format.scale))
    if format.offset:
        values = values + parameter("offset", format.offset)
    return parts, values.reshape(shape)


def random_weight(format, shape, seed=0):
    parts, values = random_parts(format, shape, np.random.default_rng(seed))
    assert set(parts) == {name for name, _ in format.parts()}
    return NarrowWeight.of(format, parts), values


def random_linear(format, shape, seed=0):
    weight, values = random_weight(format, shape, seed)
    return QuantizedLinear(weight, None, None), values
