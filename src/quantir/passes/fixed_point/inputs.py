"""Inputs that meet quantized layers without being quantized. Nothing bounds them, so a range is assumed."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from torch_mlir import ir

from quantir.arithmetic import Scheme
from quantir.dialects.emitter import IrBuilder
from quantir.graph.quantization import quantize
from quantir.ir.locations import describe
from quantir.ir.traversal import name_of, users
from quantir.passes.fixed_point.limits import range_of
from quantir.passes.fixed_point.reals import Real, Term

logger = logging.getLogger(__name__)

MOST_INTEGER = 2**15
LEAST_RANGE, OVER_QUANTIZED, OVER_ADDEND = 64, 256, 16
_MOST_CODE = 2**28


def _warn(reader: ir.OpView, what: str, bound: float) -> None:
    logger.warning("%s reads %s. In fixed point they saturate at %g.", describe(reader.location), what, bound)


def from_floats(g: IrBuilder, reader: ir.OpView, value: ir.Value, beside: Iterable[float]) -> Real:
    """`beside` has the reach of the reader's other operands."""
    ranges = [OVER_QUANTIZED * range_of(user) for user in users(value) if name_of(user) == "quantir.quantize"]
    reach = max(
        each for each in (LEAST_RANGE, *ranges, *(OVER_ADDEND * x for x in beside)) if each < math.inf
    )
    step = 2.0 ** math.ceil(math.log2(reach / _MOST_CODE))
    _warn(reader, "floats that are not quantized", step * _MOST_CODE)
    scheme = Scheme("i32", -_MOST_CODE, _MOST_CODE, "multiply")
    codes = quantize(g, g.wrap(value), g.constant(1 / step, np.float32), None, scheme)
    return Real.of(codes, step, (-_MOST_CODE, _MOST_CODE), step)


def bounded(g: IrBuilder, reader: ir.OpView, x: Real) -> Real:
    def clipped(term: Term) -> Term:
        if math.isfinite(term.reach):
            return term
        _warn(reader, "integer inputs as floats", MOST_INTEGER)
        return Term(
            g.clip(term.value, -MOST_INTEGER, MOST_INTEGER), term.scale, (-MOST_INTEGER, MOST_INTEGER)
        )

    return replace(x, terms=tuple(map(clipped, x.terms)))
