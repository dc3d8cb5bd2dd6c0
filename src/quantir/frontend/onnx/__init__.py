"""The ONNX frontend.

`model` reads and checks a file. `tracing` translates its nodes, by the tables in `ops`, into a `trace` of
primitive steps with symbolic shapes. `shapes` reports those, and `importer` has `emit` turn them into IR.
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
