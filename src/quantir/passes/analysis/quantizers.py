"""Finding the parts of a quantizer that is spelled in ordinary arithmetic. Nothing here changes the IR."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir.arithmetic.scheme import Scaling
from quantir.ir.rewriting import Declined
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, is_float, shape_of
from quantir.passes.analysis import parameters
from quantir.passes.analysis.movement import groups_of
from quantir.passes.analysis.parameters import Parameter
from quantir.passes.analysis.ranges import Clamp
from quantir.passes.analysis.spellings import (
    call_of,
    keeps_shape,
    number_in,
    operands_of,
    uncast,
    without_estimator,
)
from quantir.passes.analysis.whole_numbers import Interval, interval, origins


@dataclass(frozen=True, eq=False)
class Blockwise:
    """An operand with one entry for each `block` of a tensor, as in a quantization op.

    If the model repeats the entries, `entries` is what it repeats, and `shape` says how those are laid out.
    """

    entries: ir.Value
    block: tuple[int, ...]
    shape: tuple[Any, ...] | None = None

    @staticmethod
    def of(value: ir.Value, tensor: ir.Value) -> Blockwise | None:
        """None if `value` has an entry for each element of `tensor`."""
        if number_in(value) is not None or not value.type.rank:
            return Blockwise(value, (0,) * tensor.type.rank)
        if (repeated := Blockwise._repeated(value)) is not None:
            return repeated
        is_elementwise = keeps_shape(value, tensor) and set(shape_of(tensor)) != {1}
        return None if is_elementwise else Blockwise(value, tuple(int(n != 1) for n in shape_of(value)))

    @staticmethod
    def _repeated(value: ir.Value) -> Blockwise | None:
        """The result of `expand` or `repeat_interleave`: a broadcast, whose new axes may join others."""
        collapse = producer(value, "tensor.collapse_shape")
        broadcast = producer(value if collapse is None else collapse.src, "linalg.broadcast")
        if broadcast is None or not broadcast.input.type.has_static_shape:
            return None
        sizes: Any = shape_of(broadcast.init)
        added, block, shape = list(broadcast.dimensions), [], []
        for group in [[axis] for axis in range(len(sizes))] if collapse is None else groups_of(collapse):
            kept, repeats = [a for a in group if a not in added], [sizes[a] for a in group if a in added]
            if group[: len(kept)] != kept or (kept and None in repeats):
                return None
            shape.append(math.prod(sizes[axis] for axis in kept))
            block.append(0 if shape[-1] == 1 else math.prod(repeats))
        return Blockwise(broadcast.input, tuple(block), tuple(shape))

    def parameter(self) -> Parameter:
        """Build it, unless it is known."""
        p = parameters.parameter(self.entries)
        if self.shape is None or not parameters.shape(p):
            return p
        flat = parameters.collapsed(p, [range(self.entries.type.rank)])
        return parameters.expanded(flat, [self.shape])


def common_block(tensor: ir.Value, *parts: Blockwise | None) -> tuple[int, ...] | None:
    """The block of an op that has these parameters, if one suits them all."""
    sizes = [{part.block[axis] for part in parts if part} - {0} for axis in range(tensor.type.rank)]
    return None if any(len(each) > 1 for each in sizes) else tuple(max(each, default=0) for each in sizes)


def applications(value: ir.Value, *functions: str) -> Iterator[tuple[str, ir.Value, Blockwise]]:
    """Each way to read `value` as one of `functions` of a tensor and a parameter."""
    function, operands = call_of(value)
    if function in functions:
        for x, other in [operands, operands[::-1]] if function in ("add", "multiply") else [operands]:
            if keeps_shape(x, value) and (parameter := Blockwise.of(other, value)) is not None:
                yield function, x, parameter


def _split(value: ir.Value, *functions: str) -> tuple[str, ir.Value, Blockwise | None]:
    return next(applications(value, *functions), ("", value, None))


def _unclamped(value: ir.Value, *, is_rounded: bool) -> ir.Value:
    """After rounding, an estimator cannot move a code to another. Before, it could."""
    if is_rounded and (inner := without_estimator(value)) != value:
        return _unclamped(inner, is_rounded=True)
    return value if (clamp := Clamp.of(value)) is None else _unclamped(clamp.source, is_rounded=is_rounded)


@dataclass(frozen=True, eq=False)
class Encoding:
    """The operands of a `quantize` that gives a tensor's whole numbers as codes, if it has their range."""

    source: ir.Value
    scale: Blockwise | None = None
    zero_point: Blockwise | None = None
    scaling: Scaling = "divide"
    zero_point_first: bool = False

    @staticmethod
    def of(codes: ir.Value) -> Encoding:
        """Steps that the op does not have stay in `source`. The range takes the place of the clamps."""
        _, rounded, after = _split(_unclamped(codes, is_rounded=True), "add")
        has_one_range = after is None or number_in(after.entries) is not None
        rounded = _unclamped(rounded, is_rounded=True) if has_one_range else without_estimator(rounded)
        if dtype_of(codes) != np.float32 or not (operands := operands_of(rounded, "round")):
            return Encoding(without_estimator(codes))
        scaled = _unclamped(operands[0], is_rounded=False) if has_one_range else operands[0]
        _, scaled, before = _split(scaled, "add") if after is None else ("", scaled, None)
        function, x, scale = _split(scaled, "divide", "multiply")
        zero_point = after or before
        if common_block(codes, scale, zero_point) is None:
            x, scale = scaled, None
        is_first = before is not None and number_in(before.entries) != 0
        return Encoding(x, scale, zero_point, "multiply" if function == "multiply" else "divide", is_first)


@dataclass(frozen=True, eq=False)
class Decoding:
    """A tensor as `(codes - zero_point) * scale`, or with a division, where `codes` are floats in `range`."""

    codes: ir.Value
    range: Interval
    scale: Blockwise | None
    zero_point: Blockwise | None
    scaling: Scaling
    precision: Any

    @staticmethod
    def of(value: ir.Value) -> Decoding | Declined | None:
        """None if it does not look quantized, and the reason if it does and has no codes."""
        function, operands = call_of(value)
        is_narrowed = function == "cast" and dtype_of(operands[0]) == np.float32
        product = operands[0] if is_narrowed and dtype_of(value).itemsize == 2 else uncast(value)
        if not is_float(value):
            return None
        readings = [*applications(product, "multiply", "divide"), ("multiply", product, None)]
        declined = None
        for function, centred, scale in readings:
            found = Decoding._unscaled(centred, scale, "multiply" if function == "divide" else "divide")
            if isinstance(found, Decoding):
                return found
            declined = declined or found
        return declined

    @staticmethod
    def _unscaled(centred: ir.Value, scale: Blockwise | None, scaling: Scaling) -> Decoding | Declined | None:
        if not (causes := origins(centred)):
            return None
        whole = interval(centred)
        if not whole.is_whole or ("rounding" not in causes and (whole.low, whole.high) != (-1, 1)):
            return None  # A comparison makes a quantizer only as a sign.
        precision, widened = dtype_of(centred), operands_of(centred, "cast")
        is_exact = widened and is_float(widened[0]) and whole.within(-255, 255)  # Even in bfloat16.
        difference = widened[0] if is_exact and dtype_of(widened[0]).itemsize == 2 else centred
        _, codes, zero_point = _split(without_estimator(difference), "subtract")
        span = whole if zero_point is None else interval(codes)
        if not span.is_whole or common_block(centred, scale, zero_point) is None:
            codes, zero_point, span = centred, None, whole
        if math.isinf(span.high - span.low):
            return Declined("nothing is known to bound its codes; clamp them")
        if not (span.within(-(2**15), 2**15 - 1) or span.within(0, 2**16 - 1)):
            return Declined(f"its codes run from {span.low:.0f} to {span.high:.0f}, which needs over 16 bits")
        return Decoding(codes, span, scale, zero_point, scaling, precision.name)
