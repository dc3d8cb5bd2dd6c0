"""One side of an integer contraction, and the reasons why a float tensor cannot be one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array
from quantir.graph.attention import NOT_QUANTIZED
from quantir.ir.locations import describe
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, element_of, is_float, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import MOVEMENTS, contents, unmoved
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.ranges import integer_range
from quantir.passes.integer.tracing import is_plain, step_of, trace


class StaysFloat(Exception):
    """Why a contraction cannot run on integers, in the words of the model's report."""


@dataclass(frozen=True, eq=False)
class Operand:
    """The tensor `(codes - zero_point) * step`, whose parameters broadcast against the codes.

    `peak` bounds the magnitude of `codes - zero_point`.
    """

    codes: ir.Value
    signed: bool
    zero_point: Parameter
    step: Parameter
    peak: int

    @staticmethod
    def of(quantized: Quantized, role: str) -> Operand:
        zero_point, low_zero, high_zero = _integer_zero_point(quantized, role)
        low, high = quantized.code_range()
        zero_point = parameters.spread(zero_point, quantized.codes, quantized.block)
        step = parameters.spread(step_of(quantized), quantized.codes, quantized.block)
        peak = max(abs(high - low_zero), abs(high_zero - low))
        return Operand(quantized.codes, quantized.scheme.storage.signed, zero_point, step, peak)

    def largest_sum(self, axes: Sequence[int]) -> int | None:
        """The greatest sum of `|codes - zero_point|` over `axes`, if the codes are known."""
        codes = contents(self.codes)
        if codes is None or not isinstance(self.zero_point, np.ndarray):
            return None
        values = codes.view(f"{'i' if self.signed else 'u'}{codes.itemsize}")
        centred = np.subtract(values, self.zero_point, dtype=np.int32 if self.peak < 2**31 else np.int64)
        return int(np.abs(centred, out=centred).sum(tuple(axes), dtype=np.int64).max(initial=0))


def accumulator_for(
    lhs: Operand, rhs: Operand, lhs_axes: Sequence[int] | None, rhs_axes: Sequence[int]
) -> str:
    """int32 if no sum over these axes can leave it, or else int64. A convolution's input has no axes."""
    limit = np.iinfo(np.int32).max
    for first, axes, second in ((rhs, rhs_axes, lhs), (lhs, lhs_axes, rhs)):
        if axes is None or any(shape_of(first.codes)[axis] is None for axis in axes):
            continue
        if math.prod(first.codes.type.shape[axis] for axis in axes) * first.peak * second.peak <= limit:
            return "int32"
        if (total := first.largest_sum(axes)) is not None and total * second.peak <= limit:
            return "int32"
    # In int64, 16-bit codes leave room for 2^31 terms.
    if lhs.peak * rhs.peak > 2**48:
        raise StaysFloat("the zero points may be so large that the sum overflows 64 bits")
    return "int64"


def quantized_operands(values: Sequence[ir.Value], roles: Sequence[str]) -> list[Quantized]:
    """The codes and parameters of both operands, if integer arithmetic on them is exact."""
    traced = [trace(value) for value in values]
    found = [quantized for quantized in traced if quantized is not None]
    for quantized, role in zip(traced, roles, strict=True):
        if quantized is not None and quantized.scheme.storage.is_float:
            raise StaysFloat(f"the {role} is {quantized.scheme.storage.dtype}, which is widened to floats")
    if len(found) < len(traced):
        raise StaysFloat(_missing_codes(values, traced, roles))
    for quantized, role in zip(found, roles, strict=True):
        _check_arithmetic(quantized, role)
    return found


def _missing_codes(
    values: Sequence[ir.Value], traced: Sequence[Quantized | None], roles: Sequence[str]
) -> str:
    floats = [
        (value, role) for value, codes, role in zip(values, traced, roles, strict=True) if codes is None
    ]
    for value, role in floats:
        if (op := producer(unmoved(value), "quantir.dequantize")) and not op.scheme.is_affine:
            return f"the {role} has a table of values or an offset, and is widened to floats"
    if len(floats) == len(roles):
        return NOT_QUANTIZED
    value, role = floats[0]
    if (op := _obstacle(value)) is not None:
        return f"the {role} is dequantized, but its codes cannot be carried past {describe(op.location)}"
    return f"the {role} is not quantized"


def _obstacle(value: ir.Value) -> ir.OpView | None:
    """The pad, concatenation or view that stands between a `dequantize` and `value`."""
    while (op := producer(value, *MOVEMENTS)) is not None:
        if Quantized.of(value := op.operands[0]):
            return op
    concat = producer(value, "tensor.concat")
    return concat if concat is not None and any(map(Quantized.of, concat.operands)) else None


def _check_arithmetic(quantized: Quantized, role: str) -> None:
    storage = quantized.scheme.storage
    if storage.bits > 16:
        raise StaysFloat(f"the {role} has {storage.bits}-bit codes, and integer kernels take at most 16")
    for dtype in (quantized.dtype.name, quantized.scheme.precision):
        if dtype == "float64":
            raise StaysFloat(f"the {role} is float64, and an integer sum is scaled in float32")
        if dtype in ("float16", "bfloat16") and not _is_exact_in(dtype, quantized):
            raise StaysFloat(
                f"the {role} is rounded to {dtype} after scaling, which an integer sum would skip"
            )
    scales = parameters.possible_values(quantized.scale)
    if scales is not None and not np.isfinite(step_of(replace(quantized, scale=scales))).all():
        raise StaysFloat(f"the {role} has a scale that is not finite")


def _is_exact_in(dtype: str, quantized: Quantized) -> bool:
    """Whether every code dequantizes to the same number as it would in float32."""
    scale, zero_point = parameters.possible_values(quantized.scale), _possible_zero_points(quantized)
    if scale is None or zero_point is None or quantized.scheme.storage.bits > 8:
        return False
    low, high = quantized.code_range()
    least, most = low - float(zero_point.max()), high - float(zero_point.min())
    steps = np.unique(arithmetic.step_size(scale, quantized.scheme))
    if steps.size > 256 or not most - least < 1024 or quantized.scheme.scaling in ("multiply", "abs_max"):
        return False
    centred = np.arange(least, most + 1)
    with np.errstate(over="ignore"):
        values = np.append(np.outer(steps, centred), centred)
        return bool((values.astype(arithmetic.numpy_dtype(dtype)).astype(np.float64) == values).all())


def _possible_zero_points(quantized: Quantized) -> Array | None:
    found = parameters.possible_values(quantized.zero_point)
    if found is None or found is quantized.zero_point:
        return found
    return arithmetic.code_values(found, quantized.scheme.storage)


def _integer_zero_point(quantized: Quantized, role: str) -> tuple[Parameter, int, int]:
    """The zero point in the narrowest type that is known to hold it, with its least and greatest value."""
    zero_point, container = quantized.zero_point, quantized.scheme.storage.container
    own = np.iinfo(container)
    if (numbers := _possible_zero_points(quantized)) is not None:
        low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 0.0)
        if not -(2**31) < low <= high < 2**31 or (numbers.dtype.kind not in "iu" and (numbers % 1).any()):
            raise StaysFloat(f"the {role}'s zero point is not a 32-bit integer")
        dtype = container if own.min <= low and high <= own.max else np.dtype(np.int32)
        if isinstance(zero_point, np.ndarray):
            return numbers.astype(np.float64).astype(dtype), int(low), int(high)
        if is_float(zero_point):
            zero_point = parameters.converted(zero_point, np.int32)
        return parameters.converted(zero_point, f"i{dtype.itemsize}"), int(low), int(high)
    if element_of(zero_point) == element_of(quantized.codes):
        return zero_point, own.min, own.max
    narrow = trace(zero_point)
    if narrow is not None and is_plain(narrow) and narrow.scheme.storage.container == container:
        return narrow.codes, own.min, own.max
    if is_float(zero_point):
        raise StaysFloat(f"the {role}'s zero point is a float that is computed at run time")
    low, high = integer_range(zero_point)
    if own.min <= low and high <= own.max:
        return parameters.converted(zero_point, dtype_of(quantized.codes)), low, high
    return zero_point, low, high
