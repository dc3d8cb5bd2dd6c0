"""The quantizers of QONNX, which Brevitas and FINN write. Each takes floats and gives floats on a grid."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quantir.arithmetic import Scheme
from quantir.arithmetic.storage import STORAGES, Storage
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.casts import bitcast
from quantir.frontend.onnx.ops.levels import MOST_LEVELS, as_codes, integer_scheme, operands, round_trip
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.movement import unsqueeze
from quantir.graph.reductions import reduce
from quantir.shape_library import show

Rounding: TypeAlias = Callable[[OnnxBuilder, Value], Value]


def _to_even(g: OnnxBuilder, x: Value) -> Value:
    return g.map("round", x)


def _by_magnitude(function: str, shift: float, g: OnnxBuilder, x: Value) -> Value:
    magnitude = g.map(function, abs(x) + shift)
    return g.where(x < 0, -magnitude, magnitude)


# UP is away from zero, and DOWN toward it. The last two are Brevitas' own.
_ROUNDINGS: dict[str, Rounding] = {
    "ROUND": _to_even,
    "HALF_EVEN": _to_even,
    "CEIL": lambda g, x: g.map("ceil", x),
    "FLOOR": lambda g, x: g.map("floor", x),
    "UP": functools.partial(_by_magnitude, "ceil", 0),
    "DOWN": functools.partial(_by_magnitude, "floor", 0),
    "HALF_UP": functools.partial(_by_magnitude, "floor", 0.5),
    "HALF_DOWN": functools.partial(_by_magnitude, "ceil", -0.5),
    "ROUND_TO_ZERO": functools.partial(_by_magnitude, "floor", 0),
    "DPU": lambda g, x: g.map("round", g.where((x < 0) & (x % 1).equals(0.5), x + 0.5, x)),
}


def _rounding(call: Call, default: str = "ROUND") -> Rounding:
    if (mode := call.get("rounding_mode", default).upper()) not in _ROUNDINGS:
        raise UnsupportedError(f"rounding_mode={mode!r} is not supported. Use one of {list(_ROUNDINGS)}.")
    return _ROUNDINGS[mode]


def _signs(g: OnnxBuilder, x: Value, scale: Value, zero_point: Value | None) -> Value:
    signs = g.where(x >= 0, 1, g.constant(-1, x.dtype))
    return as_codes(g, signs, integer_scheme(x, -1, 1), scale, zero_point)


def _bipolar_quant(g: OnnxBuilder, call: Call) -> Value:
    x, scale = operands(g, call, 1)
    return _signs(g, x, scale, None)


def _limits(g: OnnxBuilder, bits: Value, signed: int, narrow: int) -> tuple[Value, Value]:
    if bits.read is not None and not (bits.contents() >= 1).all():
        raise InvalidModelError(f"its bit width is {bits.contents().min()}, but must be at least 1")
    count = g.map("power", 2, bits)
    return (narrow - count / 2, count / 2 - 1) if signed else (count * 0, count - (1 + narrow))


def _integer_scheme(low: Value, high: Value, zero_point_first: bool = False) -> Scheme | None:
    """None if the limits are not known, are not whole, or lie too far apart."""
    if low.read is None or high.read is None:
        return None
    lows, highs = low.contents(), high.contents()
    if not highs.max() - lows.min() < MOST_LEVELS or (highs % 1).any():
        return None
    return integer_scheme(low, int(lows.min()), int(highs.max()), zero_point_first)


def _clamped(
    g: OnnxBuilder, x: Value, rounding: Rounding, limits: tuple[Value, Value], scale: Value, zero_point: Value
) -> Value:
    """`x`, which is in steps, clamped, rounded and dequantized."""
    rounded, scheme = rounding(g, g.clip(x, *limits)), _integer_scheme(*limits)
    return as_codes(g, rounded, scheme, scale, zero_point) if scheme else (rounded - zero_point) * scale


def _int_quant(g: OnnxBuilder, call: Call) -> Value:
    """The zero point is added before rounding. One signed bit stands for -1 or 1."""
    x, scale, zero_point, bits = operands(g, call, 1, 2, 3)
    signed, rounding = call.choice("signed", 1, 0), _rounding(call)
    limits = _limits(g, bits, signed, call.choice("narrow", 1, 0))
    if signed and bits.scalar() == 1:
        return _signs(g, x / scale + zero_point, scale, zero_point)
    is_symmetric = zero_point.read is not None and not zero_point.contents().any()
    if rounding is _to_even and not bits.rank and (scheme := _integer_scheme(*limits, not is_symmetric)):
        return round_trip(g, x, scheme, scale, zero_point)
    steps = x / scale + zero_point
    result = _clamped(g, steps, rounding, limits, scale, zero_point)
    if signed and (bits.read is None or (bits.contents() == 1).any()):
        return g.where(bits.equals(1), _signs(g, steps, scale, zero_point), result)
    return result


def _trunc(g: OnnxBuilder, call: Call) -> Value:
    """Drops the low bits of codes. The form with five inputs neither clamps nor changes the scale."""
    rounding = _rounding(call, "FLOOR")
    if len(call.inputs) <= 5:
        x, scale, zero_point, before, after = operands(g, call, 1, 2, 3, 4)
        codes = _to_even(g, x / scale + zero_point)
        return (rounding(g, codes / g.map("power", 2, before - after)) - zero_point) * scale
    call.ignore(3)  # The two scales tell how many bits are dropped.
    x, scale, zero_point, output_scale, bits = operands(g, call, 1, 2, 4, 5)
    divisor = g.map("power", 2, _to_even(g, g.map("log2", output_scale / scale)))
    limits = _limits(g, bits, call.choice("signed", 1, 0), call.choice("narrow", 0, 1))
    steps = _to_even(g, x / scale + zero_point) / divisor
    return _clamped(g, steps, rounding, limits, output_scale, zero_point / divisor)


def _float_storage(mantissa_bits: float, bias: float, largest: float) -> Storage | None:
    """The narrowest storage type that holds every number of a small float."""
    for storage in sorted(STORAGES, key=lambda each: each.bits):
        if (own := storage.format) is None or mantissa_bits > own.mantissa_bits or largest > own.largest:
            continue
        is_held = np.asarray(largest).astype(storage.dtype) == largest
        if is_held and bias + mantissa_bits <= own.bias + own.mantissa_bits:
            return storage
    return None


def _float_quant(g: OnnxBuilder, call: Call) -> Value:
    """Rounds to a float with any number of exponent and mantissa bits, and with subnormals."""
    call.ignore("has_subnormal")  # It only informs hardware.
    x, scale, exponent_bits, mantissa_bits, bias, limit = operands(g, call, 1, 2, 3, 4, 5)
    has_inf, has_nan, unit = call.get("has_inf"), call.get("has_nan"), g.map("power", 2, -mantissa_bits)
    largest = g.map(
        "minimum", (2 - unit) * g.map("power", 2, g.map("power", 2, exponent_bits) - 1 - bias), limit
    )
    scaled, layout = x / scale, np.finfo(x.dtype)
    exponent = bitcast(g, abs(scaled), f"int{layout.bits}") & -(1 << layout.nmant)
    step = (
        g.clip(bitcast(g, exponent, x.dtype), g.map("power", 2, 1 - bias), 2.0 ** (layout.maxexp - 1)) * unit
    )
    rounded = _rounding(call)(g, scaled / step) * step
    if not call.get("saturation", 1):
        if not (has_inf or has_nan):
            raise InvalidModelError("without saturation it needs has_inf or has_nan")
        return g.where(abs(rounded) > largest, rounded * (np.inf if has_inf else np.nan), rounded) * scale
    rounded, known = g.clip(rounded, -largest, largest), [p.scalar() for p in (mantissa_bits, bias, largest)]
    if None in known or x.dtype != np.float32 or (storage := _float_storage(*known)) is None:
        return rounded * scale
    return as_codes(g, rounded, Scheme(storage), scale, None)


def _multi_threshold(g: OnnxBuilder, call: Call) -> Value:
    """Counts the thresholds of its channel that each element reaches, and scales and shifts the count."""
    call.ignore("out_dtype")  # An annotation of the result's range.
    (x,), layout = operands(g, call), call.get("data_layout") or ("NCHW" if call[0].rank == 4 else "NC")
    if call[1].rank != 2 or not isinstance(count := call[1].shape[1], int):
        raise ShapeError(f"its thresholds are {show(call[1].shape)}, but must be [channels, a fixed number]")
    channels = layout.index("C") if len(layout) == x.rank else x.rank - 1
    g.require_broadcast(call[1].shape[:1], x.shape[channels : channels + 1])
    thresholds = unsqueeze(g, cast(g, call[1], x.dtype), range(1, x.rank - channels))
    reached = reduce(g, "add", cast(g, unsqueeze(g, x, [-1]) >= thresholds, x.dtype), [-1], keep=False)
    scale, bias = float(call.get("out_scale", 1)), float(call.get("out_bias", 0))
    levels, (low, high) = reached * scale + bias, sorted((bias, count * scale + bias))
    if scale % 1 or bias % 1 or not -MOST_LEVELS // 2 <= low <= high < MOST_LEVELS // 2:
        return levels
    return as_codes(g, levels, integer_scheme(x, int(low), int(high)), g.constant(1, x.dtype), None)


def _in_own_dtype(converter: Callable[[OnnxBuilder, Call], Value]) -> Operator:
    return lambda g, call: cast(g, converter(g, call), call[0].dtype)


_CONVERTERS: dict[str, Callable[[OnnxBuilder, Call], Value]] = {
    "BipolarQuant": _bipolar_quant,
    "FloatQuant": _float_quant,
    "IntQuant": _int_quant,
    "MultiThreshold": _multi_threshold,
    "Quant": _int_quant,
    "Trunc": _trunc,
}

QONNX_OPERATORS: dict[str, Operator] = {name: _in_own_dtype(each) for name, each in _CONVERTERS.items()}
