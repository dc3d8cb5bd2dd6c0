"""Rewrites of the graph that come before fixed point. Only the last changes a bit, and that very seldom."""

from __future__ import annotations

import numpy as np
from torch_mlir import ir

from quantir import arithmetic, dialects
from quantir.dialects.emitter import IrBuilder
from quantir.graph import views
from quantir.graph.fixed_point import requantize
from quantir.graph.quantization import Quantize
from quantir.ir.rewriting import Declined, replacement
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of
from quantir.passes.analysis.bounds import Bounds, peak
from quantir.passes.analysis.movement import contents, foldable
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.fake_quantize import as_pair
from quantir.passes.fixed_point.reals import LIMIT


@replacement("quantir.quantize")
def quantize_before_padding(op: ir.OpView) -> list[ir.Value] | Declined:
    """The layer before a pad then ends in one rescale."""
    pad, quantized = producer(op.input, "tensor.pad"), Quantized.under(op, op.output, dtype_of(op.input))
    found = pad and foldable(pad)
    if not found or quantized.known is None or not quantized.is_per_tensor:
        return Declined("it is not a quantize of a padded tensor with one constant scale")
    (record, (source, filler)), g = found, IrBuilder()
    assert isinstance(record, views.Pad)
    scale, zero_point = (each.reshape(()) for each in quantized.known)
    code = arithmetic.quantize(filler, scale, zero_point, op.scheme)
    codes = g.wrap(dialects.build(Quantize(op.scheme, op.block), source, op.scale, op.zero_point))
    return [g.unwrap(g.apply(record, codes, g.constant(code.view(codes.dtype))))]


@replacement("quantir.requantize")
def requantize_in_integers(op: ir.OpView) -> list[ir.Value] | Declined:
    """A product in float64 gets the next larger multiplier of 31 bits, so that ties still go away from 0."""
    sums, ratio = op.operands[0], contents(op.operands[1])
    if op.rounding != "float64" or dtype_of(sums) != np.int32 or ratio is None or (ratio < 0).any():
        return Declined("it does not multiply 32-bit sums by a constant in float64")
    fraction, exponent = np.frexp(ratio)
    ratio, g = np.ldexp(np.floor(fraction * 2.0**31) + (ratio > 0), exponent - 31), IrBuilder()
    x = g.wrap(sums)
    if peak(Bounds().of(sums)) * ratio.max() > LIMIT:
        most = g.constant(np.minimum(LIMIT / np.maximum(ratio, 2**-31), 2**31 - 1), np.int32)
        x = g.clip(x, -most, most)
    return [
        g.unwrap(requantize(g, x, ratio, dtype_of(op.output), op.zero_point, (op.low, op.high), "single"))
    ]


PATTERNS = (replacement("quantir.fake_quantize")(as_pair), quantize_before_padding, requantize_in_integers)
