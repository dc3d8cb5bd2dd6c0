"""Between MLIR types and plain shapes and dtypes. An unknown size is None."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch_mlir import ir

from quantir.arithmetic import numpy_dtype, to_container

Shape = tuple[int | None, ...]

_SPELLINGS = {
    "bool": "i1",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}
_DTYPES = {
    **{spelling: numpy_dtype(name) for name, spelling in _SPELLINGS.items()},
    **{f"{sign}i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "s")},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    "index": np.dtype(np.int64),
}


@functools.cache
def _spelling(dtype: np.dtype[Any]) -> str:
    carrier = to_container(np.empty(0, dtype)).dtype
    return _SPELLINGS.get(carrier.name, f"i{8 * carrier.itemsize}")


def element_type(dtype: DTypeLike, *, context: ir.Context | None = None) -> ir.Type:
    """The type that carries `dtype` in IR: sub-byte and small float codes travel as bytes."""
    return ir.Type.parse(_spelling(numpy_dtype(dtype)), context)


def spelling_of(element: ir.Type) -> str:
    """`str(element)`, without starting MLIR's printer for the common types."""
    if isinstance(element, ir.IntegerType) and element.is_signless:
        return f"i{element.width}"
    return "f32" if isinstance(element, ir.F32Type) else str(element)


def dtype_of(typed: ir.Value | ir.Type) -> np.dtype[Any]:
    """The dtype of a scalar or of a builtin tensor's elements. A signless integer reads as signed."""
    element = element_of(typed)
    if (dtype := _DTYPES.get(spelling_of(element))) is None:
        raise TypeError(f"{element} is not an element type of Quantir's IR")
    return dtype


def element_of(typed: ir.Value | ir.Type) -> ir.Type:
    """The element type of a builtin tensor, or the type of a scalar."""
    type_ = typed.type if isinstance(typed, ir.Value) else typed
    return type_.element_type if isinstance(type_, ir.ShapedType) else type_


def shape_of(typed: ir.Value | ir.Type) -> Shape:
    """The shape of a builtin tensor."""
    type_ = typed.type if isinstance(typed, ir.Value) else typed
    return tuple([size if size >= 0 else None for size in type_.shape])


def tensor_type(shape: Sequence[object], element: ir.Type | DTypeLike) -> ir.RankedTensorType:
    """A builtin tensor type, dynamic wherever `shape` holds anything but an int."""
    dynamic = ir.ShapedType.get_dynamic_size()
    sizes = [size if isinstance(size, int) else dynamic for size in shape]
    return ir.RankedTensorType.get(sizes, element if isinstance(element, ir.Type) else element_type(element))


def is_float(typed: ir.Value | ir.Type) -> bool:
    return isinstance(element_of(typed), ir.FloatType)
