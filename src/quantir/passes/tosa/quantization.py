"""`requantize` as `tosa.rescale`, tables, and the conversions from and to floats at a model's two ends."""

from __future__ import annotations

import math

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array, Scheme
from quantir.errors import UnsupportedError
from quantir.graph import DType
from quantir.graph.fixed_point import Requantize, Table
from quantir.graph.quantization import Dequantize, Quantize
from quantir.ir.constants import value_of
from quantir.ir.types import dtype_of, element_type
from quantir.passes.analysis.bounds import peak
from quantir.passes.analysis.movement import uniform_value
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.tosa import builders as tosa
from quantir.passes.tosa.builders import FLOAT32, INT8, INT32, Tensor
from quantir.passes.tosa.tensors import Converter, Held, Tensors

_ROUNDINGS = {"single": "SINGLE_ROUND", "twice": "DOUBLE_ROUND"}


def _rescale(
    x: Tensor, factors: list[Array], rounding: str, dtype: DType, zero_points: tuple[int, int]
) -> Tensor:
    """TOSA's factors run along the last axis, so the axes that they vary along are brought there."""
    shape = tosa.shape_of(x)
    multiplier, shift = (
        each.reshape(each.shape or (1,) * len(shape)) for each in np.broadcast_arrays(*factors)
    )
    order = sorted(range(len(shape)), key=lambda axis: multiplier.shape[axis] != 1)
    moved = rows = tosa.transpose(x, order)
    if multiplier.size not in (1, tosa.shape_of(moved)[-1] if shape else 1):
        rows = tosa.reshape(moved, [-1, multiplier.size])
    counts = np.where(multiplier == 0, 62, 31 - shift).astype(INT8)
    result = tosa.op(
        "rescale",
        [rows, multiplier.ravel(), counts.ravel(), *map(tosa.one, zero_points, (tosa.dtype_of(x), dtype))],
        tosa.shape_of(rows),
        dtype,
        scale32=True,
        rounding_mode=ir.Attribute.parse(f"#tosa.rounding_mode<{_ROUNDINGS[rounding]}>"),
        per_channel=multiplier.size > 1,
        input_unsigned=False,
        output_unsigned=False,
    )
    return tosa.transpose(tosa.reshape(result, tosa.shape_of(moved)), np.argsort(order).tolist())


def _multiplied(t: Tensors, op: Requantize, x: ir.Value, multiplier: ir.Value, shift: ir.Value) -> Tensor:
    """For what `tosa.rescale` does not define: negative or computed multipliers, and large results."""
    known = uniform_value(shift)
    if op.rounding == "single" or known == 0:
        if known is None:
            raise UnsupportedError("TOSA rounds a product only by one constant shift")
        return tosa.apply("mul", t.get(x), t.get(multiplier), shift=31 - int(known))
    raised = tosa.apply("logical_left_shift", t.get(x), tosa.apply("maximum", t.get(shift), 0))
    high = tosa.apply("mul", raised, t.get(multiplier), shift=31)
    count = tosa.apply("maximum", tosa.apply("negate", t.get(shift)), 0)
    is_lowered = tosa.apply("logical_and", tosa.apply("greater", 0, high), tosa.apply("greater", count, 0))
    return tosa.shift_right(tosa.apply("sub", high, tosa.cast(is_lowered, INT32)), count, rounding=True)


def _stored(t: Tensors, x: Tensor, result: ir.Value, zero_point: Tensor | int, low: int, high: int) -> Held:
    """`clip(x + zero_point)` in the result's type, for an `x` that is within its bounds or has 32 bits."""
    is_flipped = _is_flipped(t, result, low, high)
    x = tosa.apply("add", x, offset) if np.any(offset := zero_point - 128 * is_flipped) else x
    return Held(tosa.cast(x, dtype_of(result)), is_flipped)


def _is_flipped(t: Tensors, result: ir.Value, low: int, high: int) -> bool:
    return dtype_of(result) == INT8 and low >= 0 and (high > 127 or t.wants_flipped(result))


def _requantize(
    t: Tensors, op: Requantize, result: ir.Value, x: ir.Value, *factors: ir.Value
) -> Held | Tensor:
    if op.rounding not in _ROUNDINGS:
        raise UnsupportedError("it rescales 64-bit sums, and TOSA is written for 8-bit layers only")
    multiplier, shift = map(value_of, factors)
    scaled: Tensor | None = None
    if multiplier is not None and shift is not None and ((multiplier == 0) | (multiplier >= 2**30)).all():
        source, input_zero = t.codes(x) or (t.get(x), 0)
        # TOSA leaves the result open unless the input is below 2^(shift - 1).
        most = np.asarray(np.minimum(2.0 ** (30 - shift) - 1, 2**31 - 1).astype(INT32))
        is_defined = op.rounding == "single" or peak(t.bounds.of(x)) <= most.min()
        if not is_defined and op.dtype.itemsize < 4:
            source, input_zero, is_defined = tosa.clip(t.get(x), -most, most), 0, True
        if is_defined and shift.max() < 30:
            offset = 128 * (is_flipped := _is_flipped(t, result, op.low, op.high))
            zero, low, high = (each - offset for each in (op.zero_point, op.low, op.high))
            limits = np.iinfo(op.dtype)
            if high <= limits.max and (
                -128 <= zero < 128 if op.dtype == INT8 else op.dtype != INT32 and not zero
            ):
                codes = _rescale(source, [multiplier, shift], op.rounding, op.dtype, (input_zero, zero))
                ends = [ir.IntegerAttr.get(element_type(op.dtype), end) for end in (low, high)]
                is_clamped = (low, high) != (limits.min, limits.max)
                return Held(
                    tosa.apply("clamp", codes, min_val=ends[0], max_val=ends[1]) if is_clamped else codes,
                    is_flipped,
                )
            scaled = _rescale(source, [multiplier, shift], op.rounding, INT32, (input_zero, 0))
    scaled = _multiplied(t, op, x, *factors) if scaled is None else scaled
    if op.high - op.low < 2**32 - 1:
        scaled = tosa.clip(scaled, op.low - op.zero_point, op.high - op.zero_point)
    return _stored(t, scaled, result, op.zero_point, op.low, op.high)


def _parameters(result: ir.Value, codes: ir.Value) -> tuple[Array, Array]:
    """The scale and the zero point, as they broadcast."""
    quantized = Quantized.under(result.owner.opview, codes, FLOAT32)
    if quantized.known is None or quantized.scheme.storage.is_float or not quantized.scheme.is_affine:
        raise UnsupportedError("it needs integer codes, and a scale and a zero point that are constants")
    scale, zero_point = (
        arithmetic.spread(each, codes.type.shape, quantized.block) for each in quantized.known
    )
    return scale, zero_point


def _thresholds(scale: Array, zero_point: Array, scheme: Scheme) -> Array:
    """For each pair of parameters and each code but the last, the least float32 that gets a larger code."""
    codes = np.arange(scheme.quant_min, scheme.quant_max)
    low, high = (np.full((scale.size, codes.size), sign * 0x7F800000) for sign in (-1, 1))

    def floats(order: Array) -> Array:
        return np.copysign(np.abs(order).astype(INT32).view(FLOAT32), order).astype(FLOAT32)

    for _ in range(32):
        middle = (low + high) >> 1
        is_above = (
            arithmetic.quantize(floats(middle), scale.reshape(-1, 1), zero_point.reshape(-1, 1), scheme)
            > codes
        )
        low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
    return floats(high)


def _quantize(t: Tensors, op: Quantize, result: ir.Value, x: ir.Value, *parameters: ir.Value) -> Held:
    """TOSA has no float division, and rounds ties to even. Other schemes settle a tie by a table."""
    (scale, zero_point), scheme = _parameters(result, result), op.scheme
    floats, low, high = tosa.cast(t.get(x), FLOAT32), scheme.quant_min, scheme.quant_max
    drops_nan = {"nan_mode": ir.Attribute.parse("#tosa.nan_mode<IGNORE>")}
    is_native = (scheme.rounding, scheme.precision, scheme.zero_point_first) == (
        "half_even",
        "float32",
        False,
    )
    factor = arithmetic.quantize_factor(scale, scheme)
    if is_native and (scheme.scaling != "divide" or (np.abs(np.frexp(factor)[0]) == 0.5).all()):
        scaled = tosa.apply("mul", floats, np.asarray(1 / factor if scheme.scaling == "divide" else factor))
        ends = (np.asarray(end - zero_point.astype(np.float64), FLOAT32) for end in (low, high))
        steps = tosa.cast(tosa.clip(scaled, *ends, **drops_nan), INT32)
        return _stored(t, steps, result, zero_point.astype(INT32), low, high)
    scale, zero_point = np.broadcast_arrays(scale, zero_point)
    step = arithmetic.step_size(scale, scheme)
    if not (step > 0).all() or scale.size * (high - low) > 2**20 or low == high:
        raise UnsupportedError(
            "TOSA cannot round as it does, with so many codes or a scale that is not positive"
        )
    # The estimate is the code or the one below it, counted from the least.
    estimate = tosa.apply("mul", floats, np.asarray(1 / step, FLOAT32))
    estimate = tosa.apply("add", estimate, np.asarray(zero_point - (low + 0.5), FLOAT32))
    below = tosa.cast(tosa.clip(estimate, 0, high - low - 1, **drops_nan), INT32)
    rows = np.arange(scale.size, dtype=INT32).reshape(scale.shape) * (high - low)
    places = tosa.apply("add", below, np.asarray(rows)) if scale.size > 1 else below
    is_above = tosa.apply(
        "greater_equal", floats, tosa.look_up(_thresholds(scale, zero_point, scheme), places)
    )
    return _stored(t, tosa.apply("add", below, tosa.cast(is_above, INT32)), result, low, low, high)


def _dequantize(t: Tensors, op: Dequantize, result: ir.Value, x: ir.Value, *parameters: ir.Value) -> Tensor:
    """A scheme that divides has its 256 values in a table."""
    (scale, zero_point), scheme = _parameters(result, x), op.scheme
    is_flipped = t.is_flipped(x) and not scheme.storage.signed
    codes = tosa.cast(t.get(x, True), INT32) if is_flipped else t.wide(x, not scheme.storage.signed)
    is_native = scheme.scaling in ("divide", "reciprocal") and scheme.precision == "float32"
    if not is_native and math.prod((scale.size, zero_point.size, dtype_of(x).itemsize)) == 1:
        first = -128 * scheme.storage.signed
        each = np.arange(first, first + 256).astype(scheme.storage.container)
        values = arithmetic.dequantize(each, scale.reshape(()), zero_point.reshape(()), scheme, (), op.dtype)
        return tosa.look_up(values, tosa.apply("add", codes, 128 * is_flipped - first))
    floats, offset = tosa.cast(codes, FLOAT32), np.asarray(zero_point - 128.0 * is_flipped, FLOAT32)
    floats = tosa.apply("sub", floats, offset) if offset.any() else floats
    return tosa.cast(tosa.apply("mul", floats, arithmetic.step_size(scale, scheme).astype(FLOAT32)), op.dtype)


def _table(t: Tensors, op: Table, result: ir.Value, x: ir.Value, table: ir.Value) -> Held:
    """A table of bytes does the flipping itself."""
    entries, reads_flipped, is_flipped = (
        t.get(table, t.wants_flipped(result)),
        t.is_flipped(x),
        t.wants_flipped(result),
    )
    if reads_flipped:
        halves = [tosa.narrow(entries, 0, start, 128) for start in (128, 0)]
        entries = np.concatenate(halves) if isinstance(entries, np.ndarray) else tosa.concatenate(halves, 0)
    return Held(
        tosa.op("table", [t.get(x, reads_flipped), entries], x.type.shape, dtype_of(result)), is_flipped
    )


CONVERTERS: dict[type, Converter] = {
    Dequantize: _dequantize,
    Quantize: _quantize,
    Requantize: _requantize,
    Table: _table,
}
