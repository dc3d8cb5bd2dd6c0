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
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch_mlir import ir

from quantir import dialects, graph
from quantir.dialects.emitter import decomposed
from quantir.graph.composites import Composite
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

__all__ = ["CONTRACTION", "lower_quantir"]

_FAMILIES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]


def _by_record(lower: Callable[..., ir.Value]) -> Callable[[ir.OpView], list[ir.Value]]:
    """For a function of an op's record, its result and its operands."""
    return lambda op: [lower(dialects.definition_of(op), op.result, *op.operands)]


_LOWERINGS: dict[str, Callable[[Any], Sequence[ir.Value]]] = {
    "quantir.quantize": lower_quantize,
    "quantir.dequantize": lower_dequantize,
    **dict.fromkeys(("quantir.fake_quantize", "quantir.fake_quantize_cachemask"), lower_fake_quantize),
    **dict.fromkeys(("quantir.matmul", "quantir.int_matmul"), lower_matmul),
    **dict.fromkeys(("quantir.conv", "quantir.int_conv"), lower_conv),
    "quantir.rescale": lower_rescale,
    **{
        f"quantir.{op.name}": _by_record(lower)
        for family in _FAMILIES
        for op, lower in getattr(family, "LOWERINGS", {}).items()
    },
}
_EXPANSIONS = {
    **dict.fromkeys(("quantir.conv", "quantir.int_conv"), expand_transposed),
    "quantir.pool": separate_axes,
}
"""These replace some forms of an op by simpler ones."""
_COMPOSITES = [f"quantir.{name}" for name, op in graph.OPS.items() if issubclass(op, Composite)]


def graph_ops(module: ir.Module) -> list[ir.OpView]:
    return walk(module, *_LOWERINGS, *_COMPOSITES)


def lower_ops(module: ir.Module, kept: Container[ir.Value] = ()) -> None:
    """`kept` has the first result of each op that is to stay."""
    while composites := [op for op in walk(module, *_COMPOSITES) if op.result not in kept]:
        for op in composites:
            replace_op(op, decomposed)
    for op in walk(module, *_EXPANSIONS):
        if op.result not in kept:
            replace_op(op, _EXPANSIONS[name_of(op)])
    for op in walk(module, *_LOWERINGS):
        if op.results[0] not in kept:
            replace_op(op, _LOWERINGS[name_of(op)])


def lower_quantir(module: ir.Module, options: PipelineOptions) -> None:
    """Lower every quantir op to linalg on tensors."""
    lower_ops(module)
