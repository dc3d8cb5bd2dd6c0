"""Scales, zero points and biases: small tensors that are arrays while they are known, and IR otherwise.

The functions here keep a known parameter an array, so a pass can reshape and combine it without leaving ops
behind. A parameter of rank 0 holds for a whole tensor and passes through every change of shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array
from quantir.dialects import build
from quantir.dialects.base import as_value
from quantir.dialects.emitter import IrBuilder
from quantir.graph import Op, Value
from quantir.graph.elementwise import Cast
from quantir.graph.movement import take
from quantir.graph.op import fold
from quantir.ir import builders
from quantir.ir.types import Shape, dtype_of, element_of, shape_of, tensor_type
from quantir.passes.analysis.movement import Axes, contents, sole_element, uniform_value, unmoved

Parameter: TypeAlias = Array | ir.Value


def parameter(value: ir.Value) -> Parameter:
    """`value` as an array if it is a constant, and with rank 0 if all of that is one number."""
    array = contents(value)
    uniform = uniform_value(value) if array is None else sole_element(array)
    if uniform is not None:
        return uniform
    return value if array is None else array


def possible_values(p: Parameter) -> Array | None:
    """An array that has all the elements of `p`, such as the constant stack that it is a slice of."""
    return contents(unmoved(p)) if isinstance(p, ir.Value) else p


def shape(p: Parameter) -> Shape:
    return shape_of(p) if isinstance(p, ir.Value) else p.shape


def dtype(p: Parameter) -> np.dtype[Any]:
    return dtype_of(p) if isinstance(p, ir.Value) else p.dtype


def varies(p: Parameter, axis: int) -> bool:
    return bool(shape(p)) and shape(p)[axis] != 1


def is_all(p: Parameter, number: float) -> bool:
    return isinstance(p, np.ndarray) and bool((p == number).all())


def same(first: Parameter, second: Parameter) -> bool:
    if isinstance(first, ir.Value) or isinstance(second, ir.Value):
        return isinstance(first, ir.Value) and isinstance(second, ir.Value) and bool(first == second)
    return np.array_equal(first, second)


def collapsed(p: Parameter, groups: Sequence[Sequence[int]]) -> Parameter:
    if not shape(p):
        return p
    if isinstance(p, ir.Value):
        return builders.collapse(p, groups)
    return p.reshape([math.prod(p.shape[axis] for axis in group) for group in groups])


def expanded(p: Parameter, groups: Sequence[Sequence[builders.Size]]) -> Parameter:
    if not shape(p):
        return p
    sizes: list[Any] = [size for group in groups for size in group]
    if isinstance(p, np.ndarray) and all(isinstance(size, int) for size in sizes):
        return p.reshape(sizes)
    # The parameter may know a size that the tensor leaves open, or the reverse.
    known = [builders.product(group) if all(isinstance(n, int) for n in group) else None for group in groups]
    value = as_value(p)
    return builders.expand(builders.cast(value, tensor_type(known, element_of(value))), groups)


def arranged(p: Parameter, axes: Axes, rank: int) -> Parameter:
    """`p` with `rank` axes, of which `axes[i]` is its axis i. None drops a unit axis; new axes are units."""
    if not shape(p):
        return p
    kept = {target: axis for axis, target in enumerate(axes) if target is not None and varies(p, axis)}
    if isinstance(p, np.ndarray):
        order = [kept[target] for target in sorted(kept)]
        sizes = [p.shape[kept[target]] if target in kept else 1 for target in range(rank)]
        return p.transpose(order + [axis for axis in range(p.ndim) if axis not in order]).reshape(sizes)
    if not kept:
        return builders.collapse(p, [])
    if len(axes) == rank and all(target == axis for target, axis in kept.items()):
        return p
    squeezed = builders.collapse(p, runs(list(kept.values()), len(axes)))
    ordered = builders.transpose(squeezed, [list(kept).index(target) for target in sorted(kept)])
    sizes = [builders.size(p, kept[target]) if target in kept else 1 for target in range(rank)]
    return builders.expand(ordered, [[sizes[axis] for axis in run] for run in runs(sorted(kept), rank)])


def runs(starts: Sequence[int], rank: int) -> list[range]:
    """All axes, cut into one run of neighbours around each of the ascending `starts`."""
    return [range(start, end) for start, end in pairwise([0, *starts[1:], rank])]


def spread(p: Parameter, like: ir.Value, block: Sequence[int]) -> Parameter:
    """Repeat a parameter that is shared by blocks until it broadcasts against the tensor `like`."""
    coarse = [axis for axis, size in enumerate(block) if size > 1 and varies(p, axis)]
    if not coarse:
        return p
    if isinstance(p, np.ndarray) and all(shape_of(like)[axis] is not None for axis in coarse):
        return arithmetic.spread(p, like.type.shape, block)
    g = IrBuilder()
    value, whole = g.wrap(as_value(p)), g.wrap(like)
    for axis in coarse:
        value = take(g, value, g.map("divide", g.iota(whole.shape[axis]), block[axis]), axis)
    return g.unwrap(value)


def applied(op: Op, *operands: Parameter) -> Parameter:
    """The op's result, which is known if its operands are."""
    arrays = [p for p in operands if isinstance(p, np.ndarray)]
    if len(arrays) == len(operands):
        return fold(op, arrays, op.infer(*map(Value.of, arrays))[1])
    return build(op, *operands)


def converted(p: Parameter, to: DTypeLike) -> Parameter:
    """Floats, or signed integers, in another dtype."""
    return p if dtype(p) == to else applied(Cast(np.dtype(to)), p)
