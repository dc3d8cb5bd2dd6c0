"""Finding the codes behind an operand of a contraction, however their dequantization is spelled.

Besides the `dequantize` op, models write `(codes.float() - zero_point) * scale` with ordinary ops, with views
in between, or multiply a dequantized tensor by a factor, as attention does. Tracing builds the views of the
codes as it goes. If the contraction stays in floats, they are dead and are cleaned up.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Scheme
from quantir.arithmetic.functions import kind_of
from quantir.dialects import made_by
from quantir.graph.elementwise import Cast, Elementwise
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, element_of, is_float, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.concatenation import concatenated
from quantir.passes.analysis.movement import MOVEMENTS, contents, uniform_value
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized

_DEPTH = 12
"""How many ops may stand between the codes and the contraction."""


def trace(value: ir.Value, depth: int = _DEPTH) -> Quantized | None:
    """`value`, a tensor of floats or of widened integers, as codes and parameters."""
    if (quantized := Quantized.of(value)) is not None:
        return quantized
    op = producer(value)
    if op is None or not depth:
        return None
    if name_of(op) in MOVEMENTS:
        source = trace(op.operands[0], depth - 1)
        return None if source is None else source.moved(op)
    if name_of(op) == "tensor.concat":
        pieces = [piece for operand in op.operands if (piece := trace(operand, depth // 2)) is not None]
        return concatenated(op, pieces, merge_parameters=True) if len(pieces) == len(op.operands) else None
    function, operands = made_by(value, Cast, Elementwise)
    if isinstance(function, Cast):
        return _trace_cast(function, operands[0], depth)
    if function is None or function.function not in ("subtract", "multiply", "divide"):
        return None
    is_swapped = function.function == "multiply" and not _is_whole(operands[0], value)
    left, right = operands[::-1] if is_swapped else operands
    is_parameter = _is_whole(left, value) and not _is_activation(right, value)
    if not is_parameter or (quantized := trace(left, depth - 1)) is None:
        return None
    if function.function == "subtract":
        return _subtract(quantized, right)
    return _scale_by(function.function, quantized, parameters.parameter(right)) if is_float(value) else None


def _plain_codes(codes: ir.Value, *, signed: bool, dtype: np.dtype[np.generic]) -> Quantized:
    """Integers that stand for themselves."""
    storage = arithmetic.storage_of(f"{'i' if signed else 'u'}{element_of(codes).width}")
    one, zero = np.ones((), np.float32), np.zeros((), storage.container)
    return Quantized(codes, one, zero, Scheme(storage), (0,) * codes.type.rank, dtype)


def is_plain(quantized: Quantized) -> bool:
    """Whether the codes stand for themselves."""
    unscaled = parameters.is_all(quantized.scale, 1) and quantized.scheme.qmax == 1
    return unscaled and parameters.is_all(quantized.zero_point, 0) and not quantized.scheme.storage.is_float


def _is_whole(operand: ir.Value, result: ir.Value) -> bool:
    return shape_of(operand) == shape_of(result) and uniform_value(operand) is None


def _trace_cast(op: Cast, source: ir.Value, depth: int) -> Quantized | None:
    before, to_float = dtype_of(source), kind_of(op.dtype) == "f"
    widens = op.dtype.itemsize > before.itemsize
    if before.name in ("int8", "int16") and (widens or to_float):
        return _plain_codes(source, signed=not op.unsigned, dtype=op.dtype)
    if is_float(source):  # A half-precision value keeps its dtype, which records that it was rounded.
        return trace(source, depth - 1) if to_float and widens else None
    inner = trace(source, depth - 1) if not op.unsigned and (widens or to_float) else None
    return None if inner is None else replace(inner, dtype=op.dtype)


def _is_activation(operand: ir.Value, result: ir.Value) -> bool:
    """A run-time tensor with an entry for each term of a sum is no parameter."""
    return _is_whole(operand, result) and shape_of(result)[-1:] != (1,) and contents(operand) is None


def _on_grid(quantized: Quantized, p: Parameter) -> tuple[int, ...] | None:
    """The block sizes once `p`, which broadcasts against the codes, joins the parameters."""
    block = [1 if parameters.varies(p, axis) else size for axis, size in enumerate(quantized.block)]
    return None if any(old > new for old, new in zip(quantized.block, block, strict=True)) else tuple(block)


def _subtract(quantized: Quantized, subtrahend: ir.Value) -> Quantized | None:
    zero_point = _zero_point(parameters.parameter(subtrahend), quantized) if is_plain(quantized) else None
    block = None if zero_point is None else _on_grid(quantized, zero_point)
    return None if block is None else quantized.updated(zero_point=zero_point, block=block)


def _zero_point(subtrahend: Parameter, quantized: Quantized) -> Parameter | None:
    """What is subtracted, if it is of the codes' own type, so that the difference is exact."""
    storage = quantized.scheme.storage
    if isinstance(subtrahend, ir.Value):
        codes = trace(subtrahend, _DEPTH // 2)
        is_own = codes is not None and is_plain(codes) and codes.scheme.storage.container == storage.container
        return codes.codes if codes and is_own else None
    known = subtrahend.astype(np.float64)
    is_code = (known % 1 == 0) & (known >= storage.min) & (known <= storage.max)
    return known.astype(storage.container) if is_code.all() else None


def _scale_by(function: str, quantized: Quantized, factor: Parameter) -> Quantized | None:
    if not is_plain(quantized) and {quantized.dtype.name, quantized.scheme.precision} != {"float32"}:
        return None  # Merging the factor into the scale would hide a rounding to half precision.
    if (block := _on_grid(quantized, factor)) is None:
        return None
    step, factor = step_of(quantized), parameters.converted(factor, np.float32)
    is_first = function == "multiply" and parameters.is_all(step, 1)
    scale = factor if is_first else parameters.applied(Elementwise(function), step, factor)
    scheme = replace(quantized.scheme, scaling="divide", qmax=1)
    return quantized.updated(scale=scale, scheme=scheme, block=block)


def step_of(quantized: Quantized) -> Parameter:
    """The float32 distance between the values of neighbouring codes."""
    if isinstance(quantized.scale, np.ndarray):
        with np.errstate(over="ignore"):
            return arithmetic.step_size(quantized.scale, quantized.scheme).astype(np.float32)
    scheme, scale = quantized.scheme, parameters.converted(quantized.scale, np.float32)
    if scheme.scaling == "multiply":
        return parameters.applied(Elementwise("divide"), np.ones((), np.float32), scale)
    if scheme.qmax != 1:
        return parameters.applied(Elementwise("divide"), scale, np.asarray(scheme.qmax, np.float32))
    return scale
