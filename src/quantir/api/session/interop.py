"""ONNX Runtime's own classes, which its clients pass in, catch and expect back. None of them computes."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray

from quantir import extras
from quantir.errors import Error, InputError, InvalidModelError, UnsupportedError

_BINDINGS = "onnxruntime.capi.onnxruntime_pybind11_state"

_COUNTERPARTS: dict[type[Error], tuple[str, ...]] = {
    InputError: ("InvalidArgument", "Fail", "RuntimeException"),
    InvalidModelError: ("InvalidGraph", "InvalidProtobuf", "Fail"),
    UnsupportedError: ("NotImplemented", "Fail"),
}
"""What ONNX Runtime raises in the cases that each of Quantir's errors covers."""

_EMPTY_MODEL = bytes.fromhex("08083a191201675a090a017812040a02080162090a017812040a02080142021011")
"""A graph without nodes: `g (float[] x) => (float[] x) {}`, in opset 17."""


def catchable(error: Error, *names: str) -> Error:
    """`error`, made an instance of ONNX Runtime's exceptions as well, if the caller has imported those."""
    names = names or next((each for base, each in _COUNTERPARTS.items() if isinstance(error, base)), ())
    if not names or _BINDINGS not in sys.modules:
        return error
    kind: type = type(error)
    error.__class__ = _joined(kind, names)
    return error


@functools.cache
def _joined(ours: type[Error], names: tuple[str, ...]) -> type[Error]:
    """It pickles as `ours`, because it has no name of its own to be found by."""
    theirs = [getattr(sys.modules[_BINDINGS], name) for name in names]
    members = {"__module__": ours.__module__, "__reduce__": lambda error: (ours, error.args)}
    return type(ours.__name__, (ours, *theirs), members)


def default_options() -> Any:
    if _BINDINGS in sys.modules:
        return sys.modules[_BINDINGS].SessionOptions()
    return SimpleNamespace(intra_op_num_threads=0)


def config_entry(options: Any, key: str) -> str | None:
    try:
        return str(options.get_session_config_entry(key))
    except (AttributeError, RuntimeError):  # RuntimeError means that the key is not set.
        return None


def is_ort_value(value: object) -> bool:
    return extras.is_instance(value, "onnxruntime", "OrtValue")


def ort_value(array: NDArray[Any]) -> Any:
    """A copy. An OrtValue that borrowed the memory would lose it before the arrays that its `numpy` gave."""
    value = extras.require("onnxruntime").OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(array)
    return value


@functools.cache
def empty_native_session() -> Any:
    """A native session of a graph without nodes, from which `onnxruntime.IOBinding` can be constructed."""
    onnxruntime = extras.require("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # So that it starts no threads.
    # `onnxruntime.InferenceSession` is likely to be Quantir's by now.
    session = sys.modules[_BINDINGS].InferenceSession(options, _EMPTY_MODEL, False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session
