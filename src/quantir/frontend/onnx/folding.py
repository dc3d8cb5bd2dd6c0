"""What steps compute, in NumPy, for following the contents of constants and of tensors that hold sizes.

Sizes are `int` and `Size` objects in an array of dtype object, so the same NumPy calls move both kinds.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from quantir.arithmetic import Array
from quantir.frontend.onnx.tensors import DType
from quantir.shape_library.symbolic import Extent, at_most, maximum, minimum

VIEWS = frozenset({"Reshape", "Transpose", "Slice", "Unpack"})
"""Steps that are folded on constants of any size, because they compute nothing and repeat nothing."""


class UndecidedError(Exception):
    """The result depends on the values of symbols in a way that a `Size` cannot express."""


def _slice(x: Array, shape: Sequence[int], axis: int, start: int, stride: int) -> Array:
    before = (slice(None),) * axis
    return x[*before, start::stride][*before, : shape[axis]]


def _unpack(x: Array, shape: Sequence[int], bits: int) -> Array:
    """The fields of each row of bytes, lowest bits first."""
    if 8 % bits == 0:
        fields = (x[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    else:
        stream = np.unpackbits(x, axis=-1, count=shape[-1] * bits, bitorder="little")
        fields = np.packbits(stream.reshape(*shape, bits), axis=-1, bitorder="little")
    return fields.reshape(*x.shape[:-1], -1)[..., : shape[-1]]


_MOVEMENT: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, shape, axis: np.concatenate(xs, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, shape),
    "Gather": lambda x, indices, shape, axis: np.take(x, _concrete(indices, np.int64), axis),
    "Iota": lambda shape: np.arange(*shape),
    "Reshape": lambda x, shape: x.reshape(shape),
    "Slice": _slice,
    "Transpose": lambda x, shape, permutation: x.transpose(permutation),
    "Unpack": _unpack,
    "Where": lambda condition, a, b, shape: np.where(_concrete(condition, bool), a, b),
}


def _concrete(array: Array, dtype: type) -> Array:
    if array.dtype == object and not all(isinstance(item, int) for item in array.flat):
        raise UndecidedError
    return array.astype(dtype)


def _divide(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_NUMERIC: dict[str, Any] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x: x,
    "Ceil": np.ceil,
    "Div": _divide,
    "Equal": np.equal,
    "Floor": np.floor,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def _decide(proven: bool, refuted: bool) -> bool:
    if not (proven or refuted):
        raise UndecidedError
    return proven


def _divide_sizes(a: Extent, b: Extent) -> Extent:
    """Division toward zero."""
    if b == 0 or not at_most(0, b):
        raise UndecidedError
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _size_modulo(a: Extent, b: Extent) -> Extent:
    if b == 0 or not at_most(0, b):
        raise UndecidedError
    return a % b


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: maximum(a, -a),
    "Add": lambda a, b: a + b,
    "Cast": lambda a: a,
    "Div": _divide_sizes,
    "Equal": lambda a, b: _decide(a == b, at_most(a + 1, b) or at_most(b + 1, a)),
    "Less": lambda a, b: _decide(at_most(a + 1, b), at_most(b, a)),
    "LessOrEqual": lambda a, b: _decide(at_most(a, b), at_most(b + 1, a)),
    "Max": maximum,
    "Min": minimum,
    "Mod": _size_modulo,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Sub": lambda a, b: a - b,
}


def can_fold(kind: str) -> bool:
    return kind in _MOVEMENT or kind in _NUMERIC or kind == "Reduce"


def _float_sum(x: Array, axes: Sequence[int], shape: Sequence[int]) -> Array:
    """In float64 and pairwise. NumPy adds pairwise only along an axis that is contiguous."""
    rows = np.moveaxis(x, axes, range(-len(axes), 0)).astype(np.float64, order="C")
    return np.asarray(rows.reshape(*shape, math.prod(x.shape[axis] for axis in axes)).sum(-1))


@np.errstate(all="ignore")
def fold(
    kind: str, arrays: Sequence[Array], dtype: DType, shape: Sequence[int], attributes: Mapping[str, Any]
) -> Array:
    """The step's result on constants."""
    if kind in _MOVEMENT:
        result = _MOVEMENT[kind](*arrays, shape=shape, **attributes)
    elif kind == "Reduce" and attributes["combine"] == "Add" and dtype.kind == "f":
        result = _float_sum(arrays[0], attributes["axes"], shape)
    elif kind == "Reduce":
        function = _NUMERIC[attributes["combine"]]
        result = function.reduce(arrays[0], tuple(attributes["axes"]), initial=attributes["initial"])
    else:
        result = _NUMERIC[kind](*arrays)
    return np.asarray(result).astype(dtype, copy=False)


def fold_sizes(
    kind: str, arrays: Sequence[Array], dtype: DType, shape: Sequence[int], attributes: Mapping[str, Any]
) -> Array:
    """The step's result where some operands hold symbolic sizes, as an array of objects."""
    arrays = [array.astype(object) for array in arrays]
    if kind in _MOVEMENT:
        result = _MOVEMENT[kind](*arrays, shape=shape, **attributes)
    elif kind == "Reduce" and arrays[0].ndim == 1:
        result = functools.reduce(_SYMBOLIC[attributes["combine"]], arrays[0])
    elif kind in _SYMBOLIC and (kind != "Cast" or dtype.name in ("int32", "int64")):
        result = np.frompyfunc(_SYMBOLIC[kind], len(arrays), 1)(*arrays)
    else:
        raise UndecidedError
    return np.asarray(result, object)
