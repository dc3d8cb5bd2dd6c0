"""Inputs and outputs that are bound to memory ahead of a call, as with `onnxruntime.IOBinding`."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantir.api.session import interop
from quantir.errors import InputError, UnsupportedError, UsageError
from quantir.runtime.tensors import numpy_dtype

_DTYPE_OF_CODE = {
    **dict(enumerate(["float32", "uint8", "int8", "uint16", "int16", "int32", "int64"], 1)),
    **dict(enumerate(["bool", "float16", "float64", "uint32", "uint64"], 9)),
    **dict(enumerate(["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 16)),
}
"""The members of `onnx.TensorProto.DataType` that take whole bytes."""


class IOBinding:
    """Inputs are read in place, at the time of each call. An output is copied into the memory bound to it."""

    def __init__(self, session: object) -> None:
        self.session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        """An array or an OrtValue to write to, or None."""
        self._results: list[Any] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        _check_device(ortvalue.device_name())
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise UsageError(f"The memory for the output `{name}` needs an `element_type` and a `shape`.")
        else:
            self._outputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _check_device(ortvalue.device_name())
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[Any]:
        """The last call's results as OrtValues, in the order in which they were bound."""
        return [each if interop.is_ort_value(each) else interop.ort_value(each) for each in self._results]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [_as_array(each).copy() for each in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def call(self, run: Callable[[list[str], dict[str, Any]], list[NDArray[Any]]]) -> None:
        """Give `run` the outputs' names and the feed, and store its results."""
        if not self._outputs:
            raise InputError("No output is bound. Call `bind_output` first.")
        results = zip(self._outputs.items(), run(list(self._outputs), self._inputs), strict=True)
        self._results = [_stored(result, name, place) for (name, place), result in results]


def _stored(result: NDArray[Any], name: str, place: Any) -> Any:
    if place is None:
        return result
    if ((array := _as_array(place)).dtype, array.shape) != (result.dtype, result.shape):
        raise InputError(
            f"The output `{name}` is {result.dtype}{list(result.shape)}, "
            f"but is bound to memory of {array.dtype}{list(array.shape)}."
        )
    if place is array:
        array[...] = result
    else:
        place.update_inplace(result)
    return place


def _as_array(value: Any) -> NDArray[Any]:
    array: NDArray[Any] = value.numpy() if interop.is_ort_value(value) else value
    return array


def _check_device(device: str) -> None:
    if device != "cpu":
        raise UnsupportedError(f"A session runs on the CPU, and cannot be bound to memory of {device!r}.")


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    """`element_type` is a NumPy type or an ONNX code."""
    if isinstance(element_type, int):
        if element_type not in _DTYPE_OF_CODE:
            raise UnsupportedError(f"Memory of ONNX's element type {element_type} cannot be bound.")
        element_type = numpy_dtype(_DTYPE_OF_CODE[element_type])
    size = math.prod(shape) * np.dtype(element_type).itemsize
    if min(shape, default=0) < 0 or (size and not address):
        raise UsageError(f"There is no tensor of shape {list(shape)} at the address {address}.")
    return np.ndarray(
        tuple(shape), element_type, (ctypes.c_char * size).from_address(address) if size else None
    )
