"""The graph's ops, each defined once, and the builder that makes graphs of them. Nothing here imports MLIR.

An op is a record of its attributes, with its shape rule and its meaning. `quantir.dialects` makes an MLIR op
of each record that has a name. The functions beside the records take a builder first, and build with it.
"""

import importlib
import pkgutil
import re
from collections.abc import Iterator

from quantir.graph.builder import Builder
from quantir.graph.op import SMALL, DType, Op, Value
from quantir.plugins import Registry

__all__ = ["OPS", "SMALL", "Builder", "DType", "Op", "Value"]


def _is_record(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Op) and hasattr(value, "name")


def _by_name(op: type[Op]) -> Iterator[tuple[str, type[Op]]]:
    if not _is_record(op) or not hasattr(op, "infer"):
        raise TypeError(f"it gives {op!r}, which is no subclass of Op with a `name` and an `infer`")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", op.name):
        raise TypeError(f"the op's name {op.name!r} may hold only small letters, digits and underscores")
    yield op.name, op


_FAMILIES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]

OPS = Registry("ops", _by_name, (op for each in _FAMILIES for op in vars(each).values() if _is_record(op)))
