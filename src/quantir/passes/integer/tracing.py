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
from quantir.arithmetic import Array, Scheme
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import dtype_of, element_of, is_float, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.concatenation import concatenated
from quantir.passes.analysis.movement import as_movement, contents
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.structured import Structured, Term

_DEPTH = 12
"""How many ops may stand between the codes and the contraction."""

_SIGNS = {"arith.extsi": True, "arith.sitofp": True, "arith.extui": False, "arith.uitofp": False}


def trace(value: ir.Value, depth: int = _DEPTH) -> Quantized | None:
    """`value`, a tensor of floats or of widened integers, as codes and parameters."""
    if (quantized := Quantized.of(value)) is not None:
        return quantized
    op = producer(value)
    if op is None or not depth:
        return None
    if (movement := as_movement(op)) is not None:
        source = trace(movement.source, depth - 1)
        return None if source is None else source.moved(movement)
    if name_of(op) == "tensor.concat":
        pieces = [piece for operand in op.operands if (piece := trace(operand, depth // 2)) is not None]
        return concatenated(op, pieces, merge_parameters=True) if len(pieces) == len(op.operands) else None
    structured = Structured.of(op)
    if structured is None or not structured.is_elementwise or structured.has_checks:
        return None
    if (cast := structured.element(structured.yielded[0])) is not None:
        return _trace_term(cast, value, depth)
    if (binary := structured.binary()) is None:
        return None
    name, left, right = binary
    if name == "arith.mulf" and not _is_whole(left, value):
        left, right = right, left
    if isinstance(right, Term) and _is_activation(right, value):
        return None
    if name not in _COMBINE or (quantized := _trace_term(left, value, depth)) is None:
        return None
    return _COMBINE[name](quantized, right)


def _plain_codes(codes: ir.Value, *, signed: bool, dtype: np.dtype[np.generic]) -> Quantized:
    """Integers that stand for themselves."""
    storage = arithmetic.storage_of(f"{'i' if signed else 'u'}{element_of(codes).width}")
    one, zero = np.ones((), np.float32), np.zeros((), storage.container)
    return Quantized(codes, one, zero, Scheme(storage), (0,) * codes.type.rank, dtype)


def is_plain(quantized: Quantized) -> bool:
    """Whether the codes stand for themselves."""
    unscaled = parameters.is_all(quantized.scale, 1) and quantized.scheme.qmax == 1
    return unscaled and parameters.is_all(quantized.zero_point, 0) and not quantized.scheme.storage.is_float


def _is_whole(term: Term | Array, result: ir.Value) -> bool:
    return isinstance(term, Term) and term.spans(shape_of(result))


def _is_activation(term: Term, result: ir.Value) -> bool:
    """A run-time tensor with an entry for each term of a sum is no parameter."""
    return _is_whole(term, result) and shape_of(result)[-1:] != (1,) and contents(term.value) is None


def _trace_term(term: Term | Array, result: ir.Value, depth: int) -> Quantized | None:
    if not isinstance(term, Term) or not _is_whole(term, result):
        return None
    if term.cast is None:
        return trace(term.value, depth - 1)
    if term.cast in _SIGNS and dtype_of(term.value).name in ("int8", "int16"):
        return _plain_codes(term.value, signed=_SIGNS[term.cast], dtype=dtype_of(result))
    if term.cast == "arith.extf" or _SIGNS.get(term.cast):
        inner = trace(term.value, depth - 1)
        # A half-precision value keeps its dtype, which records that it was rounded.
        return inner if inner is None or is_float(term.value) else replace(inner, dtype=dtype_of(result))
    return None


def _on_grid(quantized: Quantized, p: Parameter) -> tuple[int, ...] | None:
    """The block sizes once `p`, which broadcasts against the codes, joins the parameters."""
    block = [1 if parameters.varies(p, axis) else size for axis, size in enumerate(quantized.block)]
    return None if any(old > new for old, new in zip(quantized.block, block, strict=True)) else tuple(block)


def _subtract(quantized: Quantized, term: Term | Array) -> Quantized | None:
    zero_point = _zero_point(term, quantized) if is_plain(quantized) else None
    block = None if zero_point is None else _on_grid(quantized, zero_point)
    return None if block is None else quantized.updated(zero_point=zero_point, block=block)


def _zero_point(term: Term | Array, quantized: Quantized) -> Parameter | None:
    """What is subtracted, if it is of the codes' own type, so that the difference is exact."""
    storage = quantized.scheme.storage
    if isinstance(term, Term) and not isinstance(parameters.parameter(term.value), np.ndarray):
        whole = Term(term.value, tuple(range(len(term.axes))), term.cast)
        codes = _trace_term(whole, term.value, _DEPTH // 2)
        if codes is None or not is_plain(codes) or codes.scheme.storage.container != storage.container:
            return None
        return parameters.arranged(codes.codes, term.axes, quantized.rank)
    known = np.asarray(parameters.from_term(term, quantized.rank))
    if isinstance(term, Term) and _SIGNS.get(term.cast or "") is False:
        known = known.view(f"u{known.itemsize}")
    known = known.astype(np.float64)
    is_code = (known % 1 == 0) & (known >= storage.min) & (known <= storage.max)
    return known.astype(storage.container) if is_code.all() else None


def _scale_by(name: str, quantized: Quantized, term: Term | Array) -> Quantized | None:
    if isinstance(term, Term) and term.cast not in (None, "arith.extf"):
        return None
    if not is_plain(quantized) and {quantized.dtype.name, quantized.scheme.precision} != {"float32"}:
        return None  # Merging the factor into the scale would hide a rounding to half precision.
    factor = parameters.from_term(term, quantized.rank)
    if (block := _on_grid(quantized, factor)) is None:
        return None
    step, factor = step_of(quantized), as_float32(factor)
    is_first = name == "arith.mulf" and parameters.is_all(step, 1)
    scale = factor if is_first else parameters.mapped(name, ir.F32Type.get(), step, factor)
    scheme = replace(quantized.scheme, scaling="divide", qmax=1)
    return quantized.updated(scale=scale, scheme=scheme, block=block)


_COMBINE = {
    "arith.subi": _subtract,
    "arith.subf": _subtract,
    "arith.mulf": lambda quantized, term: _scale_by("arith.mulf", quantized, term),
    "arith.divf": lambda quantized, term: _scale_by("arith.divf", quantized, term),
}


def as_float32(p: Parameter) -> Parameter:
    itemsize = parameters.dtype(p).itemsize
    if itemsize == 4:
        return p
    return parameters.mapped("arith.extf" if itemsize < 4 else "arith.truncf", ir.F32Type.get(), p)


def step_of(quantized: Quantized) -> Parameter:
    """The float32 distance between the values of neighbouring codes."""
    if isinstance(quantized.scale, np.ndarray):
        with np.errstate(over="ignore"):
            return arithmetic.step_size(quantized.scale, quantized.scheme).astype(np.float32)
    scheme, scale, f32 = quantized.scheme, as_float32(quantized.scale), ir.F32Type.get()
    if scheme.scaling == "multiply":
        return parameters.mapped("arith.divf", f32, np.ones((), np.float32), scale)
    if scheme.qmax != 1:
        return parameters.mapped("arith.divf", f32, scale, np.asarray(scheme.qmax, np.float32))
    return scale
