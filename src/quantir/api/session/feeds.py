"""Check a call's feed against the declared inputs, as leniently as ONNX Runtime does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantir.api.session.description import Port
from quantir.api.session.interop import is_ort_value
from quantir.errors import InputError
from quantir.runtime import tensors

Arrays: TypeAlias = dict[str, NDArray[Any]]
"""The inputs that a call gives, in the model's order."""


def read_feed(ports: Mapping[str, Port], feed: Mapping[str, Any]) -> Arrays:
    if not isinstance(feed, dict | Mapping):  # The first is the quicker test.
        raise InputError(f"The feed must be a dict from input names to arrays, not a {type(feed).__name__}.")
    arrays = {}
    for name, port in ports.items():
        if (value := feed.get(name)) is not None:
            is_ready = type(value) is np.ndarray and value.dtype is tensors.numpy_dtype(port.dtype)
            arrays[name] = value if is_ready else _as_array(value, port)
        elif not port.optional and not port.initializer:
            raise InputError(f"The input `{name}` is missing from the feed, which has {list(feed)}.")
    if len(arrays) < len(feed) and (unknown := [name for name in feed if name not in ports]):
        raise InputError(f"The model has no input `{unknown[0]}`. Its inputs are {list(ports)}.")
    return arrays


def check_shape(port: Port, shape: tuple[int, ...]) -> None:
    """Only the rank and the fixed sizes bind a call. As in ONNX Runtime, a scalar's rank does not."""
    fixed = (dim == size for dim, size in zip(port.dims, shape, strict=True) if isinstance(dim, int))
    if port.shape and (len(shape) != len(port.shape) or not all(fixed)):
        raise InputError(f"Input `{port.name}` has shape {list(shape)}, but the model takes {port}.")


def _as_array(value: Any, port: Port) -> NDArray[Any]:
    """Python's numbers are converted to the input's dtype. An array must have it already."""
    if isinstance(value, list | tuple | bool | int | float) and not isinstance(value, np.generic):
        try:
            return np.array(value, tensors.numpy_dtype(port.dtype))
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"Input `{port.name}` cannot be made a tensor of {port}: {error}") from error
    array = value.numpy() if is_ort_value(value) else tensors.to_numpy(value)
    if array.dtype.name != port.dtype:
        found = f"is a {type(value).__name__}" if array.dtype.hasobject else f"has dtype {array.dtype.name}"
        raise InputError(f"Input `{port.name}` {found}, but the model takes {port}.")
    return array
