"""The ONNX frontend.

`model` reads and checks a file. `tracing` translates its nodes, by the tables in `ops`, into a `trace` of
primitive steps with symbolic shapes. `shapes` reports those, and `importer` has `emit` turn them into IR.
"""

from typing import TYPE_CHECKING, Any

from quantir.frontend.onnx.shapes import infer_shapes

if TYPE_CHECKING:
    from quantir.frontend.onnx.importer import import_onnx

__all__ = ["import_onnx", "infer_shapes"]


def __getattr__(name: str) -> Any:
    """Shape inference runs without MLIR, so the importer is loaded on first use."""
    if name != "import_onnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from quantir.frontend.onnx.importer import import_onnx

    return import_onnx
