"""Paddle's quantization ops. `Scale` is the largest magnitude, not the step, and `ZeroPoint` is ignored."""

from __future__ import annotations

import numpy as np

from quantir.arithmetic import Scheme
from quantir.arithmetic.quantization import ABS_MAX_FLOOR
from quantir.errors import InvalidModelError, ShapeError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.casts import cast
from quantir.graph.movement import along
from quantir.graph.quantization import dequantize, quantize
from quantir.graph.reductions import reduce
from quantir.shape_library import show
from quantir.shape_library.movement import axis_in

_FLOAT_STORAGE = {448: "float8_e4m3fn", 57344: "float8_e5m2"}


def scheme_of(call: Call, default_round_type: int = 0) -> Scheme:
    """Round type 0 is ties to even, in [-qmax - 1, qmax]. Type 1 is ties away from zero, in [-qmax, qmax]."""
    bits, round_type = call.get("bit_length", 8), call.get("round_type", default_round_type)
    if bits not in range(2, 17):
        raise UnsupportedError(f"its bit_length is {bits!r}; 2 to 16 are supported")
    if round_type not in (0, 1):
        raise InvalidModelError(f"its round_type is {round_type!r}, but must be 0 or 1")
    qmax = call.get("qmax", 2 ** (bits - 1) - 1)
    if qmax in _FLOAT_STORAGE:
        return Scheme(_FLOAT_STORAGE[qmax], scaling="abs_max", qmax=int(qmax))
    if qmax not in range(1, 2**15):
        raise InvalidModelError(f"its qmax is {qmax!r}, but must be from 1 to 32767")
    storage, qmax = "int8" if qmax < 128 else "int16", int(qmax)
    if round_type == 0:
        return Scheme(storage, -qmax - 1, qmax, "abs_max", qmax=qmax)
    return Scheme(storage, -qmax, qmax, "abs_max", "half_away", qmax=qmax)


def _placed(g: OnnxBuilder, call: Call, scale: Value) -> tuple[Value, list[int]]:
    """The scale at rank 0 or the input's, and the block that each of its entries covers."""
    x, axis, scale = call[0], call.get("quant_axis", 0), cast(g, scale, np.float32)
    if scale.count == 1:
        return g.reshape(scale, []), []
    if axis < 0 or scale.count not in x.shape[axis : axis + 1]:
        raise ShapeError(f"it has {scale.count} scales for quant_axis {axis} of the shape {show(x.shape)}")
    return along(g, scale, axis, x.rank), [int(i == axis) for i in range(x.rank)]


def _codes(g: OnnxBuilder, x: Value, scale: Value, scheme: Scheme, block: list[int]) -> Value:
    x = cast(g, x, np.float32)
    # Round type 1 clips to the scale first. Clamping the codes does the same, unless the scale is 0.
    if scheme.rounding == "half_away" and (scale.read is None or (scale.read() <= ABS_MAX_FLOOR).any()):
        x = g.clip(x, -scale, scale)
    return quantize(g, x, scale, None, scheme, block)


def _real(g: OnnxBuilder, codes: Value, scale: Value, qmax: int, block: list[int]) -> Value:
    return dequantize(g, codes, scale, None, Scheme(codes.dtype.name, scaling="abs_max", qmax=qmax), block)


def _stored_codes(g: OnnxBuilder, x: Value, scheme: Scheme) -> Value | None:
    """`x` as codes, if it is: weights are saved as integers, or as floats that hold them."""
    if x.dtype.itemsize == 1 or x.dtype.name in ("int16", "int32"):
        return x
    if x.read is None:
        return None
    for dtype in (scheme.storage.dtype, "int16"):
        with np.errstate(invalid="ignore"):
            codes = g.constant(x.read(), dtype)
        if np.array_equal(codes.contents().astype(x.dtype), x.read()):
            return codes
    return None


def _refuse_training(call: Call) -> None:
    if not call.get("is_test", True):
        raise UnsupportedError("it updates its scale as it runs. Save the model in evaluation mode.")


def _only_observes(call: Call) -> bool:
    if observes := bool(call.get("only_observer", False)):
        call.ignore(1, "qmax", "quant_axis", "round_type")
    return observes


def _fake_quantize(g: OnnxBuilder, call: Call) -> Value:
    """The one-op round trips that quantization-aware training leaves in a model."""
    x, scheme = call[0], scheme_of(call, default_round_type=1)
    if "moving_average" in call.op:
        _refuse_training(call)
        largest = call[1]
    else:
        kept = axis_in(call.get("quant_axis", 0), x.rank) if "channel_wise" in call.op else None
        largest = reduce(g, "maximum", abs(x), [i for i in range(x.rank) if i != kept], keep=False)
    scale, block = _placed(g, call, largest)
    return cast(g, _real(g, _codes(g, x, scale, scheme, block), scale, scheme.qmax, block), x.dtype)


class Quantization:
    """`quantize_linear` gives floats that hold the codes. This keeps the codes for `dequantize_linear`."""

    def __init__(self) -> None:
        self._codes_in: dict[Value, Value] = {}

    def quantize_linear(self, g: OnnxBuilder, call: Call) -> Value:
        if _only_observes(call):
            return call[0]
        _refuse_training(call)
        scale, block = _placed(g, call, call[1])
        codes = _codes(g, call[0], scale, scheme_of(call), block)
        result = cast(g, codes, call[0].dtype)
        if result.dtype.itemsize > codes.dtype.itemsize:  # Otherwise the cast may round.
            self._codes_in[result] = codes
        return result

    def dequantize_linear(self, g: OnnxBuilder, call: Call) -> Value:
        x = call[0]
        if _only_observes(call):
            return x if x.is_float else cast(g, x, call[1].dtype)
        scheme, (scale, block) = scheme_of(call), _placed(g, call, call[1])
        if codes := self._codes_in.get(x) or _stored_codes(g, x, scheme):
            result = _real(g, codes, scale, scheme.qmax, block)
        else:
            result = cast(g, x, np.float32) * scale / scheme.qmax
        return cast(g, result, call[1].dtype)

    def operators(self) -> dict[str, Operator]:
        return {
            "dequantize_linear": self.dequantize_linear,
            "fake_channel_wise_quantize_dequantize_abs_max": _fake_quantize,
            "fake_quantize_dequantize_abs_max": _fake_quantize,
            "fake_quantize_dequantize_moving_average_abs_max": _fake_quantize,
            "quantize_linear": self.quantize_linear,
        }
