"""Helpers over the MLIR Python bindings. Nothing here knows about the quantir dialect."""
