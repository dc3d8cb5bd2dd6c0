"""The graph's ops, each defined once, and the builder that makes graphs of them. Nothing here imports MLIR.

An op is a record of its attributes, with its shape rule and its meaning. `quantir.dialects` makes an MLIR op
of each record that has a name. The functions beside the records take a builder first, and build with it.
"""

import importlib
import pkgutil

from quantir.graph.builder import Builder
from quantir.graph.op import SMALL, DType, Op, Value

__all__ = ["OPS", "SMALL", "Builder", "DType", "Op", "Value"]

OPS: dict[str, type[Op]] = {
    op.name: op
    for family in pkgutil.iter_modules(__path__)
    for op in vars(importlib.import_module(f"{__name__}.{family.name}")).values()
    if isinstance(op, type) and issubclass(op, Op) and hasattr(op, "name")
}
