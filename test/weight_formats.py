"""Random weights in any format, and the values that they stand for, by NumPy alone."""

import ml_dtypes
import numpy as np
import torch

from e2e_tests.random_weights import random_parts
from quantir.arithmetic.formats import WeightFormat
from quantir.frontend.huggingface.weights import NarrowWeight


def values_of(format, parts, name="codes"):
    values = parts[name].float().numpy()
    if not isinstance(format, WeightFormat):
        return values
    if format.storage == "e2m1":
        values = values.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    if format.table:
        values = np.float32(format.table)[values.astype(int)]
    values = values.reshape(1, -1) if format.flat else values
    axes = zip(values.shape, format.block, strict=True)
    owner = np.ix_(*(np.arange(size) // (step or size) for size, step in axes))

    def parameter(role, stored):
        return values_of(stored, parts, role if name == "codes" else f"{name}_{role}")[owner]

    if format.zero_point:
        values = values - parameter("zero_point", "integer")
    if format.scale:
        values = (np.divide if format.divides else np.multiply)(values, parameter("scale", format.scale))
    if format.offset:
        values = values + parameter("offset", format.offset)
    return values.reshape(parts[name].shape)


def random_weight(format, shape, seed=0):
    parts = random_parts(format, shape, torch.Generator().manual_seed(seed))
    assert set(parts) == {name for name, _ in format.parts()}
    return NarrowWeight.of(format, parts), values_of(format, parts)
