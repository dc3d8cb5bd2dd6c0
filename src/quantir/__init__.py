"""Quantir compiles quantized neural networks to native code through MLIR.

Importing this package is cheap: each name below loads its module, and torch or MLIR, on first use.
"""

from typing import TYPE_CHECKING, Any

from quantir import extras
from quantir.errors import (
    ArchiveError,
    CompilerError,
    Error,
    InputError,
    InvalidModelError,
    OutOfMemoryError,
    ShapeError,
    UnavailableError,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from quantir.accuracy.api import compare as compare
    from quantir.api.compiled import Compiled as Compiled
    from quantir.api.compiled import load as load
    from quantir.api.compiler import compile as compile
    from quantir.api.lowering import lower as lower
    from quantir.api.session import InferenceSession as InferenceSession
    from quantir.c_library import export as export
    from quantir.frontend.huggingface import load_checkpoint as load_checkpoint
    from quantir.frontend.onnx import infer_shapes as infer_shapes
    from quantir.llm.model import LanguageModel as LanguageModel
    from quantir.llm.model import generate as generate
    from quantir.quantizer import quantize as quantize

__version__ = "0.1.0"

_MODULE_OF = {
    "Compiled": "quantir.api.compiled",
    "InferenceSession": "quantir.api.session",
    "LanguageModel": "quantir.llm.model",
    "compare": "quantir.accuracy.api",
    "compile": "quantir.api.compiler",
    "export": "quantir.c_library",
    "infer_shapes": "quantir.frontend.onnx",
    "generate": "quantir.llm.model",
    "load": "quantir.api.compiled",
    "load_checkpoint": "quantir.frontend.huggingface",
    "lower": "quantir.api.lowering",
    "quantize": "quantir.quantizer",
}

__all__ = [
    "ArchiveError",
    "CompilerError",
    "Error",
    "InputError",
    "InvalidModelError",
    "OutOfMemoryError",
    "ShapeError",
    "UnavailableError",
    "UnsupportedError",
    "UsageError",
]
__all__ += list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(extras.require(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
