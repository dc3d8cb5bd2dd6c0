"""Importing the packages that only some features need."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from quantir.errors import UnavailableError

_EXTRA_OF_PACKAGE = {
    "accelerate": "hf",
    "ai_edge_litert": "tflite",
    "compressed_tensors": "hf",
    "flatbuffers": "tflite",
    "expecttest": "conformance",
    "gguf": "hf",
    "google": "onnx",
    "huggingface_hub": "hf",
    "iree": "gpu",
    "onnx": "onnx",
    "onnx_ir": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "conformance",
    "regex": "hf",
    "scipy": "conformance",
    "tokenizers": "hf",
    "soundfile": "hf",
    "soxr": "hf",
    "transformers": "hf",
    "triton": "triton",
}


def explain_missing(error: ModuleNotFoundError) -> UnavailableError:
    """The error to show in place of `error`, which says what to install."""
    package = (error.name or "").partition(".")[0]
    extra = _EXTRA_OF_PACKAGE.get(package)
    target = f".[{extra}]" if extra else "."
    command = f"`pip install '{target}'` in Quantir's source folder"
    if package == "ml_dtypes":  # quantir-runtime goes without it, since few models take or return its types.
        command = "`pip install ml_dtypes`"
    return UnavailableError(f"This needs the module `{error.name}`, which is not installed. Run {command}.")


def is_optional(package: str) -> bool:
    return package in _EXTRA_OF_PACKAGE


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing. A class has no instances until its module, which may be loading, has defined it."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def require(module: str) -> ModuleType:
    """Import `module`, or say which extra provides the package that it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise explain_missing(error) from error
