"""Each quantization op as one elementwise `linalg.generic`, step for step as in `quantir.arithmetic`.

The bodies have no branches and clamp in float, so that they vectorize to a handful of instructions. Work on
the scale alone, such as its reciprocal, is done once: here if the scale is constant, else in a generic of its
own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir import arithmetic
from quantir.arithmetic import Scheme, Storage, numpy_dtype
from quantir.arithmetic.quantization import ABS_MAX_EPSILON, ABS_MAX_FLOOR
from quantir.ir import builders
from quantir.ir.constants import constant, is_zero, value_of
from quantir.ir.error_free import fused_multiply_add
from quantir.ir.scalars import add, clamp, compare, convert, is_nan, like, mask, multiply, select, subtract
from quantir.ir.types import element_of, element_type, is_float, shape_of
from quantir.passes.lowering import small_floats


def _factor(scale: ir.Value, scheme: Scheme) -> ir.Value:
    """The tensor that `arithmetic.quantize_factor` computes."""
    precision = element_type(scheme.precision)
    if (array := value_of(scale)) is not None:
        return constant(arithmetic.quantize_factor(array, scheme))
    if scheme.scaling in ("divide", "multiply"):
        return scale

    def invert(s: ir.Value) -> ir.Value:
        if scheme.scaling == "reciprocal":
            s = s if isinstance(s.type, ir.F64Type) else convert(s, precision)
            return convert(arith.divf(like(1, s), s), precision)
        s = convert(s, precision)
        s = select(compare("ole", s, ABS_MAX_FLOOR), add(s, ABS_MAX_EPSILON), s)
        return multiply(arith.divf(like(1, s), s), scheme.qmax)

    return builders.elementwise([scale], precision, invert)


def _step(scale: ir.Value, scheme: Scheme) -> ir.Value:
    """A constant float64 scale, rounded now, so that no target needs float64 for it."""
    array = value_of(scale)
    if array is None or array.dtype.name != "float64":
        return scale
    return constant(array.astype(numpy_dtype(scheme.precision)))


def _code_value(code: ir.Value, storage: Storage, type_: ir.Type) -> ir.Value:
    """The number that a code or zero point stands for, as `arithmetic.code_values` reads it."""
    if is_float(code) or code.type.width != 8 * storage.container.itemsize:
        return convert(code, type_)
    if storage.is_float:
        return convert(small_floats.decode(code, storage), type_)
    return convert(code, type_, signed=storage.signed)


def _unclamped(x: ir.Value, factor: ir.Value, zero: ir.Value | None, scheme: Scheme) -> ir.Value:
    precision = element_type(scheme.precision)
    wide = element_type("float64" if scheme.storage.bits > 16 or scheme.precision == "float64" else "float32")
    x, factor = convert(x, precision), convert(factor, precision)
    if zero is not None and scheme.fused:
        scaled, zero = fused_multiply_add(x, factor, _code_value(zero, scheme.storage, precision)), None
    else:
        scaled = (arith.divf if scheme.scaling == "divide" else arith.mulf)(x, factor)
    if zero is not None and (scheme.zero_point_first or scheme.storage.is_float):
        offset = _code_value(zero, scheme.storage, precision)
        scaled, zero = subtract(scaled, subtract(like(0, offset), offset)), None
    value = convert(scaled, wide)
    if not scheme.storage.is_float:
        value = math.roundeven(value) if scheme.rounding == "half_even" else math.round(value)
    return value if zero is None else add(value, _code_value(zero, scheme.storage, wide))


def _code(value: ir.Value, scheme: Scheme) -> ir.Value:
    """Clamp the result of `_unclamped` and make it an `i32` code."""
    storage, low, high = scheme.storage, scheme.quant_min, scheme.quant_max
    if storage.format is not None and storage.format.nan is not None:
        clamped = clamp(value, low, high) if scheme.saturate else value
    else:
        # NaN fails the first comparison, and so becomes `low`. Each line is one instruction on x86.
        clamped = select(compare("ogt", value, low), value, low)
        clamped = select(compare("olt", clamped, high), clamped, high)
        if scheme.nan == "zero" and low != 0:
            clamped = select(is_nan(value), 0, clamped)
    if storage.is_float:
        return small_floats.encode(convert(clamped, ir.F32Type.get()), storage, in_range=scheme.clamps)
    return convert(clamped, ir.IntegerType.get_signless(32))


def _real(value: ir.Value, scale: ir.Value, zero: ir.Value | None, scheme: Scheme) -> ir.Value:
    """Dequantize the `value` of a code: a signed integer, or a float for a float storage type."""
    precision = element_type(scheme.precision)
    if zero is not None and not is_float(value) and not is_float(zero):
        wide = ir.IntegerType.get_signless(64 if scheme.storage.bits > 16 else 32)
        value, zero = subtract(convert(value, wide), _code_value(zero, scheme.storage, wide)), None
    value, scale = convert(value, precision), convert(scale, precision)
    if zero is not None:
        value = subtract(value, _code_value(zero, scheme.storage, precision))
    real = arith.divf(value, scale) if scheme.scaling == "multiply" else multiply(value, scale)
    return arith.divf(real, like(scheme.qmax, real)) if scheme.qmax != 1 else real


def _parameter_access(op: ir.OpView, parameter: ir.Value, loops: Sequence[ir.AffineExpr]) -> builders.Access:
    indices: list[builders.Index] = []
    for axis, (count, block) in enumerate(zip(shape_of(parameter), op.block, strict=False)):
        if count != 1 and None in (count, shape_of(op.input)[axis]):
            needed = builders.affine_size(builders.size(op.input, axis), 1, block - 1, block) if block else 1
            builders.require_equal(
                builders.size(parameter, axis), needed, "a scale or zero point does not fit its tensor"
            )
        shared = count == 1 or block == 0
        indices.append(0 if shared else ir.AffineExpr.get_floor_div(loops[axis], block))
    return parameter, indices


def _map(
    op: ir.OpView, scales: Sequence[ir.Value], body: Callable[..., Sequence[ir.Value]]
) -> list[ir.Value]:
    """The generic for `op`. `body` takes an element, its `scales` and its zero point, or None for zero."""
    loops = builders.loops(op.input.type.rank)
    parameters = list(scales) if is_zero(op.zero_point) else [*scales, op.zero_point]
    inputs = [(op.input, loops), *(_parameter_access(op, parameter, loops) for parameter in parameters)]
    sizes, elements = builders.sizes(op.input), [element_of(result) for result in op.results]

    def converted(*arguments: ir.Value) -> list[ir.Value]:
        results = body(*[*arguments[: len(inputs)], None][: len(scales) + 2])
        return [convert(result, element) for result, element in zip(results, elements, strict=True)]

    outputs = [(builders.empty(sizes, element), loops) for element in elements]
    return list(builders.generic(inputs, outputs, converted, parallel=len(loops)).results)


def lower_quantize(op: ir.OpView) -> list[ir.Value]:
    scheme = op.scheme
    return _map(op, [_factor(op.scale, scheme)], lambda x, f, z: [_code(_unclamped(x, f, z, scheme), scheme)])


def lower_dequantize(op: ir.OpView) -> list[ir.Value]:
    scheme = op.scheme
    carrier = element_type("float32" if scheme.storage.is_float else "int32")
    table = constant(np.array(scheme.table, np.float32)) if scheme.table else None

    def body(code: ir.Value, scale: ir.Value, zero: ir.Value | None) -> list[ir.Value]:
        value = _code_value(code, scheme.storage, carrier)
        if table is not None:
            value = builders.extract(table, [convert(mask(value, len(scheme.table) - 1), ir.IndexType.get())])
        if not scheme.offset or zero is None:
            return [_real(value, scale, zero, scheme)]
        real = _real(value, scale, None, scheme)
        return [add(real, convert(zero, real.type))]

    return _map(op, [_step(op.scale, scheme)], body)


def lower_fake_quantize(op: ir.OpView) -> list[ir.Value]:
    scheme = op.scheme

    def body(x: ir.Value, factor: ir.Value, scale: ir.Value, zero: ir.Value | None) -> list[ir.Value]:
        value = _unclamped(x, factor, zero, scheme)
        code = _code(value, scheme)
        number = small_floats.decode(code, scheme.storage) if scheme.storage.is_float else code
        real = _real(number, scale, zero, scheme)
        if len(op.results) == 1:
            return [real]
        inside = arith.andi(compare("oge", value, scheme.quant_min), compare("ole", value, scheme.quant_max))
        return [real, inside]

    return _map(op, [_factor(op.scale, scheme), _step(op.scale, scheme)], body)
