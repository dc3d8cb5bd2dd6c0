"""Constants of which a file holds only the blocks that are not zero.

The axes, and then the axes within a block, are visited in `traversalOrder`. Each such level is dense, or has
a segment of indices for every position of the levels before it, as the rows of a CSR matrix do.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError, UnsupportedError

MAX_DENSE_ELEMENTS = 2**26


def densifier(
    sparsity: Any, shape: tuple[int, ...], count_bytes: Callable[[int], None]
) -> tuple[int, Callable[[Array], Array]]:
    """How many elements are stored, and what makes the dense tensor of them."""
    if math.prod(shape) > MAX_DENSE_ELEMENTS:
        raise UnsupportedError(f"it is sparse, and has more than {MAX_DENSE_ELEMENTS:,} elements")
    order, blocked = (
        list(map(int, () if v is None else v)) for v in (sparsity.traversalOrder, sparsity.blockMap)
    )
    levels, rank = sparsity.dimMetadata or [], len(shape)
    problem = InvalidModelError(f"its sparse layout does not describe the shape {list(shape)}")
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise problem
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(blocked, rank):
        block = levels[order.index(inner)].denseSize
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise problem
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if not level.format:
            count_bytes(places.size * sizes[axis] // 8)
            places = (places[:, None] + np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        segments, indices = (
            np.asarray(v.values, np.int64) for v in (level.arraySegments, level.arrayIndices)
        )
        count_bytes(segments.size + indices.size)
        lengths = np.diff(segments)
        if lengths.size != places.size or (lengths < 0).any() or lengths.sum() != indices.size:
            raise problem
        if ((indices < 0) | (indices >= sizes[axis])).any():
            raise problem
        places = places.repeat(lengths) + indices * strides[axis]

    def densify(elements: Array) -> Array:
        dense = np.zeros(shape, elements.dtype)
        dense.flat[places] = elements
        return dense

    return places.size, densify
