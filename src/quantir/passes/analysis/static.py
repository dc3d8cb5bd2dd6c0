"""A function without branches, loops or dynamic sizes, as a list of the graph's ops."""

from __future__ import annotations

from typing import Any

from torch_mlir import ir

from quantir.dialects import definition_of
from quantir.errors import UnsupportedError
from quantir.graph import Op
from quantir.ir.locations import describe
from quantir.ir.traversal import entry_function, name_of
from quantir.passes.analysis.movement import foldable


def static_ops(module: ir.Module, subject: str) -> list[ir.OpView]:
    """The ops of `@main` in order, up to its return. `subject` starts the error if it is not so simple."""
    block = entry_function(module).regions[0].blocks[0]
    ops = list(block.operations)
    for op in ops:
        if name_of(op).startswith("scf."):
            raise UnsupportedError(f"{subject} has no branches or loops, and {describe(op.location)} is one.")
    for value in (*block.arguments, *(result for op in ops for result in op.results)):
        if not isinstance(value.type, ir.RankedTensorType):
            continue
        if not value.type.has_static_shape:
            raise UnsupportedError(
                f"{subject} needs fixed sizes, and {describe(value.location)} is {value.type}. "
                "Give example inputs, or fix the sizes with `dims` (--set-dim)."
            )
        if 0 in value.type.shape:
            raise UnsupportedError(f"{subject} has no empty tensors, and {describe(value.location)} is one.")
    return ops


def record_of(op: ir.OpView) -> tuple[Op | None, list[Any]]:
    """The record of a quantir op or a view, if it has one, and its operands. A pad's last one is an array."""
    return foldable(op) or (definition_of(op), list(op.operands))


def describe_op(op: ir.OpView) -> str:
    """Its node and what it computes, such as "`act` (gelu)"."""
    what = getattr(definition_of(op), "function", "") or name_of(op).partition(".")[2]
    return f"{describe(op.location)} ({what})"
