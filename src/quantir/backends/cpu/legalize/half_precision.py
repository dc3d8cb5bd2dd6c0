"""Converting float16 and bfloat16 to and from float32, by bit operations where the CPU has no instruction."""

from __future__ import annotations

from quantir.loops.expr import BF16, F32, I16, I32, Const, DType, Expr, apply, select
from quantir.runtime.targets import Target

_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000


def _converts_float16(target: Target) -> bool:
    return target.has("f16c") or target.architecture == "aarch64"


def widen(value: Expr, target: Target) -> Expr:
    if isinstance(value, Const) or (value.dtype != BF16 and _converts_float16(target)):
        return value.to(F32)
    bits = value.cast("bitcast", I16).cast("extui", I32)
    if value.dtype == BF16:
        return (bits << 16).cast("bitcast", F32)
    # Moved into place, the number is too small by the difference of the exponent biases, subnormals included.
    moved = (bits & 0x7FFF) << 13
    finite = (moved.cast("bitcast", F32) * 2.0**112).cast("bitcast", I32)
    magnitude = select((bits & 0x7C00).compare("eq", 0x7C00), moved | _INFINITY, finite)
    return (magnitude | (bits & 0x8000) << 16).cast("bitcast", F32)


def narrow(value: Expr, dtype: DType, target: Target) -> Expr:
    """Round a float32 to the nearest `dtype`, ties to even."""
    if isinstance(value, Const) or (dtype != BF16 and _converts_float16(target)):
        return value.to(dtype)
    bits, is_nan = value.cast("bitcast", I32), value.compare("uno", value)
    if dtype == BF16:
        return select(is_nan, bits.like(0x7FC0), _shift_rounding(bits, 16)).to(I16).cast("bitcast", dtype)
    magnitude = bits & _MAGNITUDE
    normal = apply("arith.minsi", _shift_rounding(magnitude - (112 << 23), 13), bits.like(0x7C00))
    # Beside 0.5, a float32's last place is float16's least subnormal, so the addition does the rounding.
    subnormal = (magnitude.cast("bitcast", F32) + 0.5).cast("bitcast", I32) - 0x3F000000
    rounded = select(
        is_nan, bits.like(0x7E00), select(magnitude.compare("slt", 113 << 23), subnormal, normal)
    )
    return (rounded | bits >> 16 & 0x8000).to(I16).cast("bitcast", dtype)


def _shift_rounding(bits: Expr, places: int) -> Expr:
    return bits + ((bits >> places & 1) + (2 ** (places - 1) - 1)) >> places
