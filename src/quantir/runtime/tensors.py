"""NumPy arrays and torch tensors, as a compiled model takes and returns them.

torch is looked up and never imported: a caller who holds a torch tensor has imported it already.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir import extras
from quantir.errors import InputError
from quantir.extras import is_instance
from quantir.runtime.signature import TensorSpec

Tensor = Any
"""A NumPy array or a torch tensor."""

# ml_dtypes leaves the spare bits of these unspecified, whereas compiled code extends the sign through them.
_WIDENED = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}
_SHARED_WITH_TORCH = ("bfloat16", *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")))
_NUMBER_KINDS = {bool: "biuf", int: "iuf", float: "f"}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if hasattr(np, name):
        return np.dtype(name)
    ml_dtypes = extras.require("ml_dtypes")  # It takes longer to import than most models take to load.
    return np.dtype(getattr(ml_dtypes, name, name))


def is_numeric(name: str) -> bool:
    """Raises `TypeError` if `name` is no dtype. Types that torch has too are known without ml_dtypes."""
    return name in _SHARED_WITH_TORCH or not numpy_dtype(name).hasobject


@functools.cache
def _torch_dtype(name: str) -> Any:
    return getattr(sys.modules["torch"], name, None)


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """An array of the same values, which shares the memory of a tensor that is on the host."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    name = dtype_name(tensor)
    if not hasattr(np, name):
        tensor = tensor.detach().view(_torch_dtype(f"uint{8 * tensor.element_size()}"))
    return np.asarray(tensor.numpy(force=True).view(numpy_dtype(name)))


def to_torch(array: NDArray[Any]) -> Tensor:
    """A torch tensor over the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    name, unsigned = _name_and_bits(array.dtype)
    if name in _WIDENED:  # torch names these types, but has no operations on them.
        return torch.from_numpy(array.astype(_WIDENED[name]))
    bits = torch.from_numpy(array.view(unsigned))
    return bits.view(_torch_dtype(name) or bits.dtype)


@functools.cache  # NumPy takes microseconds to spell a name.
def _name_and_bits(dtype: np.dtype[Any]) -> tuple[str, np.dtype[Any]]:
    return dtype.name, np.dtype(f"uint{8 * dtype.itemsize}")


def check_input(value: object, spec: TensorSpec) -> Tensor:
    """`value` as a row-major, aligned tensor of the dtype that the code reads, copied only if need be."""
    if type(value) is not np.ndarray:
        if is_torch(value):
            return _check_torch(value, spec)
        value = _as_array(value, spec)
    if value.dtype != numpy_dtype(spec.dtype):
        if value.dtype.name != spec.dtype:
            raise _wrong_dtype(value, spec)
        value = value.astype(numpy_dtype(spec.dtype))  # Only the byte order differs.
    if spec.dtype in _WIDENED:
        return value.astype(_WIDENED[spec.dtype], order="C")
    flags = value.flags
    return value if flags.c_contiguous and flags.aligned else value.copy()


def finish_output(output: Any, spec: TensorSpec, as_torch: bool) -> Tensor:
    """Give an array of the right width, or a device tensor, the type that the caller expects."""
    if type(output) is not np.ndarray:
        tensor = output if is_torch(output) else sys.modules["torch"].from_dlpack(output)
        return tensor.view(_torch_dtype(_WIDENED.get(spec.dtype, spec.dtype)) or tensor.dtype)
    dtype = numpy_dtype(spec.dtype)
    if output.dtype is not dtype:
        widened = _WIDENED.get(spec.dtype)
        output = output.view(widened).astype(dtype) if widened else output.view(dtype)
    return to_torch(output) if as_torch else output


def to_pairs(value: Any, name: str, dtype: str) -> Tensor:
    """A complex input as the real tensor that the code reads, which has a last axis of 2."""
    is_tensor = is_torch(value) or isinstance(value, np.ndarray | np.generic)
    if (found := dtype_name(value) if is_tensor else type(value).__name__) != dtype:
        raise InputError(f"Input `{name}` is {found}, but the model was compiled for a tensor of {dtype}.")
    if is_torch(value):
        return sys.modules["torch"].view_as_real(value.resolve_conj())
    return np.asarray(value)[..., None].view(value.real.dtype)


def from_pairs(pairs: Tensor) -> Tensor:
    """The inverse of `to_pairs`. NumPy has no complex32, so it gets complex64."""
    if is_torch(pairs):
        return sys.modules["torch"].view_as_complex(pairs)
    pairs = pairs.astype(np.promote_types(pairs.dtype, np.float32), copy=False)
    return pairs.view(np.promote_types(pairs.dtype, np.complex64))[..., 0]


def _check_torch(tensor: Tensor, spec: TensorSpec) -> Tensor:
    if tensor.dtype is not _torch_dtype(spec.dtype):
        raise _wrong_dtype(tensor, spec)
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        address = 0
    if tensor.is_nested or (not address and (tensor.numel() or tensor.is_meta or tensor.is_sparse)):
        raise InputError(
            f"Input `{spec.name}` has no dense data: it is a sparse, nested, meta or wrapped tensor. "
            "Pass an ordinary one."
        )
    if tensor.is_contiguous() and not tensor.is_neg() and address % tensor.itemsize == 0:
        return tensor
    return tensor.detach().resolve_neg().clone(memory_format=sys.modules["torch"].contiguous_format)


def _as_array(value: object, spec: TensorSpec) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    dtype = numpy_dtype(spec.dtype)
    if not spec.shape and dtype.kind in _NUMBER_KINDS.get(type(value), ""):
        try:
            return np.array(value, dtype)
        except OverflowError:
            raise InputError(f"Input `{spec.name}` is {value}, which does not fit in {spec.dtype}.") from None
    raise InputError(
        f"Input `{spec.name}` is of type {type(value).__name__}. "
        f"The model takes a NumPy array or a torch tensor: {spec}."
    )


def _wrong_dtype(tensor: Tensor, spec: TensorSpec) -> InputError:
    return InputError(
        f"Input `{spec.name}` has dtype {dtype_name(tensor)}, but the model was compiled for {spec.dtype}. "
        "Convert the input, or compile with an example of its dtype."
    )
