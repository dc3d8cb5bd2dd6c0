"""Softmax, L2 normalization and quotients, which on codes are long computations in fixed point."""

from __future__ import annotations

import numpy as np

from quantir.arithmetic.fixed_point import quantize_multiplier
from quantir.errors import InvalidModelError
from quantir.frontend.tflite.model import Affine
from quantir.frontend.tflite.node import Converter, Node, by_type, centred, to_result
from quantir.frontend.tflite.ops import tables
from quantir.frontend.tflite.ops.activations import look_up
from quantir.frontend.tflite.ops.fractions import (
    inverse_root,
    logarithm,
    reciprocal,
    shift_away,
    shift_rounding,
    times,
)
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.composites import softmax
from quantir.graph.fixed_point import requantize, top_bit
from quantir.graph.movement import take
from quantir.graph.reductions import reduce, require_all
from quantir.shape_library.symbolic import at_most


def _gaps(g: Builder, x: Value) -> Value:
    """How far each code lies below the largest of its row, in the codes' own width and so unsigned."""
    return cast(g, cast(g, reduce(g, "maximum", x, [-1]) - x, f"u{x.dtype.itemsize}"), np.int32)


def _total(g: Builder, powers: Value) -> Value:
    """The sum of each row of Q0, in Q12. It is an int64 if the row is so long that it may not fit."""
    wide = np.int32 if at_most(powers.shape[-1], 2**12 - 1) else np.int64
    return reduce(g, "add", cast(g, shift_rounding(g, powers, 12), wide), [-1])


def _softmax(g: Builder, node: Node) -> Value:
    """The result's scale is one over its number of codes, and its zero point the least of them."""
    x, dtype = node[0], node.result.dtype
    if x.dtype == np.int16:
        return _softmax16(g, node)
    low, high = node.result.affine.bounds
    powers = look_up(g, tables.exp_of_gaps(node.scale(0) * node.get("beta", 0)), _gaps(g, x))
    total = _total(g, powers)
    excess = top_bit(g, total) - 19
    left, right = (g.map("maximum", count, 0) for count in (11 - excess, excess - 11))
    mantissa = g.map("shift_right", g.map("shift_left", total, left), right)
    shares = times(g, powers, reciprocal(g, cast(g, mantissa, np.int32)))
    codes = shift_rounding(g, shares, cast(g, excess, np.int32) + (31 - 8 * dtype.itemsize))
    return cast(g, g.map("minimum", codes + low, high), dtype)


def _softmax16(g: Builder, node: Node) -> Value:
    """By tables of `exp` from -10 to 0, and of `1 / (1 + x)` from 0 to 1."""
    x, (low, high) = node[0], tables.INT16
    codes, fraction = np.arange(low, high + 1), Affine(x.dtype, np.float64(2 / 65535), 0)
    exps, reciprocals = (
        tables.interpolated(function, codes, Affine(x.dtype, np.float64(span / 65535), zero), fraction)
        for function, span, zero in ((np.exp, 10, high), (lambda x: 1 / (1 + x), 1, low))
    )
    real = node.scale(0) * node.get("beta", 0) / (10 / 65535)
    places = requantize(g, -_gaps(g, x), real, np.int32, 65535, (0, 65535))
    powers = cast(g, look_up(g, exps.astype(np.int16), places), np.int32)
    total = reduce(g, "add", cast(g, powers, np.int64), [-1])
    top = top_bit(g, total)
    place = g.clip(shift_rounding(g, total * 2**17, top + 1) - 2**16, 0, 65535)
    inverse = look_up(g, reciprocals.astype(np.int16), cast(g, place, np.int32))
    shares = shift_rounding(g, powers * cast(g, inverse, np.int32), cast(g, top, np.int32))
    return cast(g, g.clip(shares, 0, high), np.int16)


def _log_softmax(g: Builder, node: Node) -> Value:
    """The result's scale is 1/16, and its zero point the largest code."""
    x, (low, high) = node[0], node.result.affine.bounds
    if x.dtype.itemsize != 1 or node.result.affine != Affine(x.dtype, np.float32(1 / 16), high):
        raise InvalidModelError(
            f"its output must be 8-bit codes with a scale of 1/16 and a zero point of {high}"
        )
    gaps = _gaps(g, x)
    total = g.map("minimum", _total(g, look_up(g, tables.exp_of_gaps(node.scale(0)), gaps)), 2**31 - 1)
    log = logarithm(g, cast(g, total, np.int32))
    exponents, counts = tables.scaled_gaps(node.scale(0))
    # Anything below -16 gets the least code, so raising it to that changes nothing and avoids overflow.
    exponents = np.where(counts, exponents, -(2**30)).clip(-(2**30)).astype(np.int32)
    return cast(
        g, g.map("maximum", shift_away(g, look_up(g, exponents, gaps) - log, 22) + high, low), x.dtype
    )


def quotient(g: Builder, node: Node) -> Value:
    """The dividend is shifted left as far as it goes, and multiplied by the divisor's reciprocal."""
    a, b = centred(g, node, 0), centred(g, node, 1)
    require_all(g, ~b.equals(0), "it divides by zero")
    a, b = g.where(b < 0, -a, a), abs(b)
    top, room = top_bit(g, b), 30 - top_bit(g, abs(a))
    inverse = reciprocal(g, g.map("shift_left", b, 30 - top))
    multiplier, shift = quantize_multiplier(node.ratio(0) / node.scale(1))
    unscaled, count = times(g, g.map("shift_left", a, room), inverse), g.clip(top + room - int(shift), 0, 32)
    factors = g.constant(multiplier), -g.map("minimum", count, 31)
    return to_result(g, node, g.where(count > 31, 0, unscaled), factors, node.activation())


def _float_softmax(g: Builder, node: Node) -> Value:
    beta = node.get("beta", 0)
    return softmax(g, node[0] if beta == 1 else node[0] * beta, [-1])


def _float_l2_norm(g: Builder, node: Node) -> Value:
    x = node[0]
    return x / g.map("maximum", g.map("sqrt", reduce(g, "add", x * x, [-1])), 1e-6)


def _l2_norm(g: Builder, node: Node) -> Value:
    x, codes = centred(g, node, 0), node.result.affine
    if codes.scale != 1 / 128 or codes.dtype.itemsize != 1:
        raise InvalidModelError("its output must be 8-bit codes with a scale of 1/128")
    multiplier, shift = inverse_root(g, reduce(g, "add", x * x, [-1]))
    x, shift = (x * 128, shift) if codes.dtype == np.uint8 else (x, shift + 7)
    return to_result(g, node, x, (multiplier, shift))


def _rsqrt(g: Builder, node: Node) -> Value:
    """What is not positive gives the largest code."""
    source, target, x = node.tensor(0).affine, node.result.affine, centred(g, node, 0)
    if source.dtype == np.int16:
        largest = np.float32(target.bounds[1]) * target.scale
        table = tables.interpolated(
            lambda x: np.where(x > 0, 1 / np.sqrt(x), largest), np.arange(-(2**15), 2**15), source, target
        )
        return look_up(g, table.astype(np.int16), cast(g, node[0], np.int32) + 2**15)
    multiplier, shift = inverse_root(g, g.constant(np.arange(256), np.int32))
    roots = requantize(g, g.constant(np.ones(256), np.int32), (multiplier, shift + 20))
    table = to_result(g, node, roots, 2**-20 / (node.scale(0) ** 0.5 * float(target.scale)))
    return g.where(x > 0, take(g, table, g.map("maximum", x, 0), 0), target.bounds[1])


CONVERTERS: dict[str, Converter] = {
    "L2_NORMALIZATION": by_type(_float_l2_norm, _l2_norm),
    "LOG_SOFTMAX": by_type(lambda g, node: softmax(g, node[0], [-1], log=True), _log_softmax),
    "RSQRT": by_type(lambda g, node: g.map("rsqrt", node[0]), _rsqrt),
    "SOFTMAX": by_type(_float_softmax, _softmax),
}
