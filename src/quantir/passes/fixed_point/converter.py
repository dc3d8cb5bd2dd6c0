"""The walk that gives each float op its integer form, and decides which stay floats."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch_mlir import ir

from quantir import arithmetic
from quantir.arithmetic import Array
from quantir.dialects import definition_of
from quantir.dialects.emitter import IrBuilder
from quantir.errors import UnsupportedError
from quantir.graph import Op, Value
from quantir.graph.contractions import IntConv, IntMatmul
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.graph.fixed_point import Requantize, look_up
from quantir.graph.quantization import Dequantize, Quantize
from quantir.ir.traversal import name_of, producer, users
from quantir.ir.types import dtype_of, is_float
from quantir.passes.analysis.bounds import Bounds
from quantir.passes.analysis.movement import contents, uniform_value
from quantir.passes.analysis.quantized import Quantized
from quantir.passes.analysis.static import describe_op, record_of
from quantir.passes.fixed_point import curves, inputs, reals
from quantir.passes.fixed_point.curves import BYTES, Curve
from quantir.passes.fixed_point.limits import Limit, find_limits
from quantir.passes.fixed_point.reals import EXTREME, LIMIT, NoFixedPoint, Real, Unbounded
from quantir.passes.fixed_point.rules import RULES, Site

_MAKE_CODES = (Dequantize, IntConv, IntMatmul, Quantize, Requantize)
_NEED_CODES = (IntConv, IntMatmul, Quantize)
_MOST_TERMS = 16


def _is_bytes(quantized: Quantized) -> bool:
    """Whether 256 entries cover all of its values."""
    return quantized.is_per_tensor and dtype_of(quantized.codes).itemsize == 1


class Converter:
    """Builds each op's integer form before it. The float ops die, unless a result of the model needs them."""

    def __init__(self, ops: Sequence[ir.OpView]) -> None:
        self.g, self.bounds, self.limits = IrBuilder(), Bounds(), find_limits(ops)
        self.reals: dict[ir.Value, Real] = {}
        self.curves: dict[ir.Value, Curve] = {}
        self.quantized: set[ir.Value] = set()
        """What depends on codes. Anything else may stay in floats, at the model's front."""
        self.obstacles: dict[ir.Value, str] = {}
        """What depends on codes by way of an op that stays in floats, and why that one does."""
        self.before_codes: set[ir.Value] = set()
        for op in reversed(ops):
            if isinstance(definition_of(op), _NEED_CODES) or not self.before_codes.isdisjoint(op.results):
                self.before_codes.update(op.operands)

    def convert(self, op: ir.OpView) -> None:
        record, operands = record_of(op)
        result, tensors = op.results[0], list(op.operands)
        if isinstance(record, _MAKE_CODES) or not self.quantized.isdisjoint(tensors):
            self.quantized.add(result)
        obstacle = next((self.obstacles[x] for x in tensors if x in self.obstacles), None)
        try:
            if isinstance(record, Quantize) and self._quantize(op, record):
                return
            if obstacle is not None and isinstance(record, Elementwise | Select | Cast):
                # A function may have a table though a part of it has none, as `log1p(exp(x))` does.
                if (curve := self._follow(op, record)) and is_float(result):
                    self._note(op, curves.tabulate(self.g, curve, self.limits.get(result, Limit()).size))
                    return
            elif obstacle is None and self._is_convertible(op, record):
                self._note(op, self._converted(op, record, operands))
        except NoFixedPoint as reason:
            obstacle = obstacle or f"{describe_op(op)} cannot be computed in integers: {reason}"
        if obstacle and result in self.quantized:
            self.obstacles[result] = obstacle
            if isinstance(record, _NEED_CODES):
                raise UnsupportedError(
                    f"{obstacle}. Quantize around it statically, to 8 bits, or cut the model there."
                )

    def _is_convertible(self, op: ir.OpView, record: Op | None) -> bool:
        """A float op is left alone if it reads the model's float inputs, and no codes."""
        if isinstance(record, Quantize) or not any(map(is_float, (*op.operands, *op.results))):
            return False
        floats = [x for x in op.operands if is_float(x) and producer(x, "tensor.empty") is None]
        is_known = [x in self.reals or contents(x) is not None for x in floats]
        return bool(op.operands) and (op.results[0] in self.quantized or all(is_known))

    def _converted(self, op: ir.OpView, record: Any, operands: Sequence[Any]) -> Real | Value:
        result = op.results[0]
        limit, is_last = self.limits.get(result, Limit()).size, result not in self.before_codes
        site = Site(self.g, op, partial(self._real, op), self.bounds, limit, is_last)
        curve = self._follow(op, record) if isinstance(record, Elementwise | Select | Cast) else None
        curve = curve if is_float(result) else None
        is_sum = getattr(record, "function", "") in ("add", "subtract", "maximum", "minimum")
        if curve and not is_sum and sum(uniform_value(x) is None for x in op.operands) > 1:
            with suppress(NoFixedPoint):  # One table does better than a product, as for `x * sigmoid(x)`.
                return curves.tabulate(self.g, curve, limit, level=True)
        if type(record) not in RULES:
            raise NoFixedPoint("it has no integer form")
        try:
            return RULES[type(record)](site, record, *operands)
        except Unbounded:
            if is_last or result not in self.quantized:
                raise
            return RULES[type(record)](replace(site, real=partial(self._bounded, op)), record, *operands)
        except NoFixedPoint:
            if curve is None:
                raise
            return curves.tabulate(self.g, curve, limit)

    def _note(self, op: ir.OpView, converted: Real | Value) -> None:
        result = op.results[0]
        if isinstance(converted, Value):
            self._replace(result, converted)
            return
        # A sum that several ops read, such as a residual stream, is computed once.
        is_shared = len(converted.terms) > 1 and len(users(result)) > 1 and converted.reach < EXTREME
        is_long = len(converted.terms) > _MOST_TERMS
        self.reals[result] = reals.rounded(self.g, converted) if is_shared or is_long else converted

    def _replace(self, old: ir.Value, value: Value) -> None:
        old.replace_all_uses_with(new := self.g.unwrap(value))
        if old in self.quantized:
            self.quantized.add(new)
        if old in self.curves:
            self.curves[new] = self.curves[old]

    def _real(self, op: ir.OpView, value: ir.Value | Array) -> Real:
        if (array := value if isinstance(value, np.ndarray) else contents(value)) is not None:
            return Real.constant(array)
        if value in self.reals:
            return self.reals[value]
        if op.results[0] not in self.before_codes:
            raise NoFixedPoint("it reads a float input")
        return inputs.from_floats(self.g, op, value, [self._reach(op, x) for x in op.operands if x != value])

    def _reach(self, op: ir.OpView, operand: ir.Value) -> float:
        """That of the sum of a `rescale` is scaled."""
        if operand in self.reals:
            return self.reals[operand].reach
        is_sum = name_of(op) == "quantir.rescale" and operand == op.accumulator and op.scale is not None
        scale = contents(op.scale) if is_sum else None
        return 0.0 if scale is None else self.bounds.of(operand)[1] * float(np.abs(scale).max())

    def _bounded(self, op: ir.OpView, value: ir.Value | Array) -> Real:
        return inputs.bounded(self.g, op, self._real(op, value))

    def _follow(self, op: ir.OpView, record: Op) -> Curve | None:
        operands = [self._curve(x) if (number := uniform_value(x)) is None else number for x in op.operands]
        known, result = [x for x in operands if x is not None], op.results[0]
        if len(known) < len(operands) or dtype_of(result).kind in "iu":
            return None
        curve = curves.through(record, known, dtype_of(result))
        if curve and curve.real.shape == tuple(result.type.shape):
            self.curves[result] = curve
        return self.curves.get(result)

    def _curve(self, value: ir.Value) -> Curve | None:
        """The function that `value` is of an earlier tensor, or else of itself."""
        if value in self.curves or value not in self.reals:
            return self.curves.get(value)
        real, quantized = self.reals[value], Quantized.of(value)
        if quantized and quantized.known and _is_bytes(quantized):
            scale, zero_point = (each.reshape(()) for each in quantized.known)
            points = arithmetic.dequantize(BYTES, scale, zero_point, quantized.scheme, (), quantized.dtype)
            self.curves[value] = Curve(value, real, points, points, self.g.wrap(quantized.codes))
        elif real.reach < EXTREME:
            self.curves[value] = Curve.of_real(value, real)
        return self.curves.get(value)

    def _quantize(self, op: ir.OpView, record: Quantize) -> bool:
        """Whether the op now has an integer form. One that reads a float input needs none."""
        quantized, scheme = Quantized.under(op, op.output, dtype_of(op.input)), record.scheme
        if quantized.known is None:
            raise NoFixedPoint("its scale is computed at run time")
        if scheme.storage.is_float:
            raise NoFixedPoint(f"its codes are {scheme.storage.dtype}")
        container, shape = scheme.storage.container, op.output.type.shape
        scale, zero_point = (arithmetic.spread(each, shape, quantized.block) for each in quantized.known)
        curve = self.curves.get(op.input)
        if curve and curve.codes and curve.root != op.input and _is_bytes(quantized):
            table = arithmetic.quantize(curve.samples, scale.reshape(()), zero_point.reshape(()), scheme)
            self._replace(op.output, look_up(self.g, curve.codes, arithmetic.to_container(table)))
            return True
        if op.input not in self.reals:
            return False
        with np.errstate(divide="ignore"):
            steps = reals.scale(self.g, self._bounded(op, op.input), 1 / arithmetic.step_size(scale, scheme))
        zero = int(zero_point.flat[0])
        if (zero_point != zero).any():
            steps = reals.add(self.g, steps, Real.constant(zero_point.astype(np.float64) - zero))
        bounds = max(scheme.quant_min, -LIMIT), min(scheme.quant_max, LIMIT)
        self._replace(op.output, reals.to_codes(self.g, steps, container, zero, bounds))
        return True

    def release(self, ops: Sequence[ir.OpView]) -> None:
        """Give the float ops that are still needed their operands, from the integers."""
        needed = set(ops[-1].operands)
        for op in reversed(ops[:-1]):
            if needed.isdisjoint(op.results):
                continue
            result = op.results[0]
            is_plain = isinstance(definition_of(op), Dequantize) or result not in self.quantized
            if result in self.reals and not is_plain and self.reals[result].reach < EXTREME:
                with ir.InsertionPoint(op), op.location:
                    self._replace(result, reals.to_floats(self.g, self.reals[result], dtype_of(result)))
            else:
                needed.update(op.operands)
