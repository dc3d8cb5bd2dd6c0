"""Models that are MLIR already: torch-mlir's, or a stage of Quantir's own pipeline."""

from quantir.frontend.mlir.importer import import_mlir

__all__ = ["import_mlir"]
