"""OpenVINO's FakeQuantize, which NNCF writes.

It finds the nearest of `levels` evenly spaced points of an input range, and gives the same point of an output
range. The level is computed as OpenVINO's reference does. If both ends of the output range are constant, the
value is written `(level - zero_point) * step`, which is the same up to float rounding.
"""

from __future__ import annotations

import numpy as np

from quantir.arithmetic import Array
from quantir.errors import InvalidModelError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.onnx.ops.levels import MOST_LEVELS, as_codes, integer_scheme, operands
from quantir.graph import Value
from quantir.graph.casts import cast

_ROUNDING_ERRORS = 4
"""By how many units in the last place of a range's ends a level may miss zero, and still stand for it."""


def _level(g: OnnxBuilder, x: Value, low: Value, high: Value, last: int) -> Value:
    level = g.map("round", (x - low) / (high - low) * last)
    if low.read is not None and high.read is not None and (low.contents() < high.contents()).all():
        return g.clip(level, 0, last)
    above = g.where(x > g.map("maximum", low, high), last, level)
    return g.where(x <= g.map("minimum", low, high), 0, above)


def _on_grid(g: OnnxBuilder, level: Value, low: Array, high: Array, last: int, widest: int) -> Value | None:
    """Where zero lies midway between two levels, codes up to `widest` may count half steps."""
    wide = low.astype(np.float64)
    with np.errstate(all="ignore"):
        step = (high - wide) / last
        zero = np.where(wide == 0, 0, -wide / step)
    if not (np.isfinite(step) & np.isfinite(zero)).all():
        return None
    slack = _ROUNDING_ERRORS * np.finfo(low.dtype).eps * np.maximum(abs(low), abs(high))
    for parts in (1, 2) if 2 * last <= widest else (1,):
        if (abs(np.rint(zero * parts) / parts * step + wide) <= slack).all():
            level, last = level * parts if parts > 1 else level, last * parts
            step, zero = step / parts, np.rint(zero * parts)
            break
    first = 0
    if zero.size and (zero == zero.flat[0]).all() and zero.flat[0] == (last + 1) // 2:
        # Signed codes with no zero point are as narrow, and cheaper to multiply.
        first, zero = -int(zero.flat[0]), np.zeros(())
        level = level + first
    scheme = integer_scheme(level, first, first + last)
    return as_codes(g, level, scheme, g.constant(step, low.dtype), g.constant(zero, low.dtype))


def _fake_quantize(g: OnnxBuilder, call: Call) -> Value:
    if (last := call.need("levels") - 1) < 1:
        raise InvalidModelError(f"levels is {last + 1}, but must be at least 2")
    x, input_low, input_high, low, high = operands(g, call, 1, 2, 3, 4)
    level, result = _level(g, x, input_low, input_high, last), None
    if low.read is not None and high.read is not None and last < MOST_LEVELS:
        widest = 255 if x.read is not None else MOST_LEVELS - 1  # A weight does not grow beyond a byte.
        result = _on_grid(g, level, low.contents(), high.contents(), last, widest)
    return cast(g, result or level / last * (high - low) + low, call[0].dtype)


OPENVINO_OPERATORS: dict[str, Operator] = {"FakeQuantize": _fake_quantize}
