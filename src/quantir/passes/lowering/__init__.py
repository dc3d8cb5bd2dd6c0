"""Lower every quantir op to linalg on tensors.

    %q = "quantir.quantize"(%x, %scale, %zero_point) {scheme = {storage = "u8"}, ...}

becomes

    %q = linalg.generic ins(%x, %scale, %zero_point) { divf, roundeven, addf, clamp, fptosi, trunci }

A composite op, a transposed convolution or a wide pool is first replaced by simpler ops. No float8 or
sub-byte type is made, and nothing is fused: that is the back end's work.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from torch_mlir import ir

from quantir import dialects, graph
from quantir.dialects.emitter import decomposed
from quantir.errors import UnsupportedError
from quantir.graph.composites import Composite
from quantir.graph.contractions import Conv, IntConv, IntMatmul, Matmul, Rescale
from quantir.graph.quantization import Dequantize, FakeQuantize, FakeQuantizeCachemask, Quantize
from quantir.ir.locations import describe
from quantir.ir.rewriting import replace_op
from quantir.ir.traversal import name_of, walk
from quantir.passes.lowering.contractions import (
    CONTRACTION,
    expand_transposed,
    lower_conv,
    lower_matmul,
    lower_rescale,
)
from quantir.passes.lowering.quantization import lower_dequantize, lower_fake_quantize, lower_quantize
from quantir.passes.lowering.wide_pools import separate_axes
from quantir.passes.options import PipelineOptions
from quantir.plugins import Registry, expect

__all__ = ["CONTRACTION", "LOWERINGS", "lower_quantir"]

_FAMILIES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


Lowering: TypeAlias = Callable[[Any], Sequence[ir.Value]]
"""Builds the results of an op, just before it."""


def _by_op_name(table: object) -> Iterator[tuple[str, Lowering]]:
    """A table maps each record to a function of the record, the op's result and its operands."""
    for record, lower in expect(table, dict).items():
        if not (isinstance(record, type) and issubclass(record, graph.Op)):
            raise TypeError(f"its key {record!r} is no subclass of Op")
        yield f"quantir.{record.name}", lower if isinstance(lower, OfOp) else partial(_by_record, lower)


def _by_record(lower: Callable[..., ir.Value], op: ir.OpView) -> list[ir.Value]:
    return [lower(dialects.definition_of(op), op.result, *op.operands)]


@dataclass(frozen=True)
class OfOp:
    """In a table, a lowering that takes the MLIR op itself and returns all of its results."""

    lower: Lowering

    def __call__(self, op: ir.OpView) -> Sequence[ir.Value]:
        return self.lower(op)


_OF_OPS = {
    Quantize: OfOp(lower_quantize),
    Dequantize: OfOp(lower_dequantize),
    **dict.fromkeys((FakeQuantize, FakeQuantizeCachemask), OfOp(lower_fake_quantize)),
    **dict.fromkeys((Matmul, IntMatmul), OfOp(lower_matmul)),
    **dict.fromkeys((Conv, IntConv), OfOp(lower_conv)),
    Rescale: OfOp(lower_rescale),
}
LOWERINGS = Registry(
    "lowerings", _by_op_name, [_OF_OPS, *(getattr(family, "LOWERINGS", {}) for family in _FAMILIES)]
)

_EXPANSIONS = {
    **dict.fromkeys(("quantir.conv", "quantir.int_conv"), expand_transposed),
    "quantir.pool": separate_axes,
}
"""These replace some forms of an op by simpler ones."""


def graph_ops(module: ir.Module) -> list[ir.OpView]:
    return walk(module, *(f"quantir.{name}" for name in graph.OPS))


def decompose_ops(module: ir.Module, is_wanted: Callable[[ir.OpView], bool]) -> None:
    """Replace each wanted composite by its definition, and so on for those in that."""
    names = [f"quantir.{name}" for name, op in graph.OPS.items() if issubclass(op, Composite)]
    while composites := list(filter(is_wanted, walk(module, *names))):
        for op in composites:
            replace_op(op, decomposed)


def lower_ops(module: ir.Module, kept: Container[ir.Value] = ()) -> None:
    """`kept` has the first result of each op that is to stay."""
    decompose_ops(module, lambda op: op.result not in kept and name_of(op) not in LOWERINGS)
    for op in walk(module, *_EXPANSIONS):
        if op.result not in kept:
            replace_op(op, _EXPANSIONS[name_of(op)])
    for op in graph_ops(module):
        if op.results[0] in kept:
            continue
        if name_of(op) not in LOWERINGS:
            raise UnsupportedError(
                f"{describe(op.location)}: {name_of(op)} has no lowering to linalg. Give the op a "
                f"`decompose`, or an entry in {LOWERINGS.group}."
            )
        replace_op(op, LOWERINGS[name_of(op)])


def lower_quantir(module: ir.Module, options: PipelineOptions) -> None:
    """Lower every quantir op to linalg on tensors."""
    lower_ops(module)
