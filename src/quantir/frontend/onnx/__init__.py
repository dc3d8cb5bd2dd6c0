"""The ONNX frontend.

`model` reads and checks a file, and `walker` translates its nodes by the tables in `ops`. `shapes` reports
the values' symbolic shapes, and `importer` makes IR.
"""

from typing import TYPE_CHECKING, Any

from quantir import extras

if TYPE_CHECKING:
    from quantir.frontend.onnx.importer import import_onnx
    from quantir.frontend.onnx.shapes import infer_shapes

__all__ = ["import_onnx", "infer_shapes"]

_MODULE_OF = {"import_onnx": "importer", "infer_shapes": "shapes"}


def __getattr__(name: str) -> Any:
    """Each is loaded on first use, so that reading a file needs neither the converters nor MLIR."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(extras.require(f"{__name__}.{_MODULE_OF[name]}"), name)
