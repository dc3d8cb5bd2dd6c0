"""Rewrite the scalar ops of every kernel so that the device computes what the CPU does.

- The result of each float add, subtract, multiply and divide is fenced, except in sums, whose order is free.
- Half-precision ops are computed in float32 and rounded, and bfloat16 is converted with integer operations.
- On SPIR-V targets, division is corrected to the nearest float, and bytes are sign-extended by arithmetic.
"""

from __future__ import annotations

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg

from quantir.backends.gpu import exact
from quantir.backends.gpu.erfc import erfc
from quantir.backends.gpu.remainder import remainder
from quantir.backends.gpu.structured import Structured, host_ops, is_control_flow, scalar_constant
from quantir.backends.gpu.targets import GpuTarget
from quantir.errors import UnsupportedError
from quantir.ir import builders, scalars
from quantir.ir.locations import describe
from quantir.ir.rewriting import replace_results
from quantir.ir.scalar_ops import TRANSCENDENTAL
from quantir.ir.traversal import name_of, producer, users, walk
from quantir.ir.types import dtype_of, element_of
from quantir.passes.lowering import CONTRACTION

KEEP_SIGN_EXTENSION = "quantir.packed"
"""Marks a matmul whose layout IREE compiles correctly, to dot products that need to see its `extsi`."""

DEQUANTIZES = "quantir.dequantizes"
"""Marks a contraction whose body also computes a weight, which is rounded as it is outside a sum."""

_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf")
_MOVES = ("arith.constant", "arith.select", "arith.bitcast")
_UNORDERED = int(arith.CmpFPredicate.UNO)


def _is_half(value: ir.Value) -> bool:
    return isinstance(value.type, ir.F16Type | ir.BF16Type)


class _Rewriter:
    def __init__(self, target: GpuTarget, zero: ir.Value) -> None:
        self.target, self.zero = target, zero

    def rewrite(self, op: ir.OpView, *, in_sum: bool, packed: bool) -> ir.Value | None:
        """A replacement for an op with one scalar result, or None to keep it."""
        name, operands, result = name_of(op), list(op.operands), op.result
        if name in ("arith.truncf", "arith.extf") and (known := scalar_constant(operands[0])) is not None:
            with np.errstate(over="ignore"):
                return builders.scalar(float(known.astype(dtype_of(result))), result.type)
        if name in _MOVES or not name.startswith(("arith.", "math.")):
            return None
        if name in ("arith.extsi", "arith.sitofp") and operands[0].type.width == 8:
            if not self.target.spirv or packed:
                return None
            wide = exact.sign_extend(operands[0], ir.IntegerType.get_signless(32))
            return (
                self._narrowed(scalars.convert(wide, ir.F32Type.get()), result.type)
                if _is_half(result)
                else scalars.convert(wide, result.type)
            )
        if in_sum and name == "arith.extf" and not isinstance(operands[0].type, ir.BF16Type):
            return None
        if not any(map(_is_half, (*operands, result))):
            return self._single(op, operands, result.type, in_sum)
        wide_type = ir.F32Type.get() if _is_half(result) else result.type
        operands = [self._widened(operand) for operand in operands]
        if name in ("arith.truncf", "arith.extf"):
            return self._narrowed(scalars.convert(operands[0], wide_type), result.type)
        value = self._single(op, operands, wide_type, in_sum)
        return self._narrowed(_like(op, operands, wide_type) if value is None else value, result.type)

    def _single(
        self, op: ir.OpView, operands: list[ir.Value], type_: ir.Type, in_sum: bool
    ) -> ir.Value | None:
        name, single = name_of(op), isinstance(operands[0].type, ir.F32Type)
        if self.target.spirv and isinstance(type_, ir.F64Type) and name in TRANSCENDENTAL:
            raise UnsupportedError(
                f"{describe(op.location)}: this needs float64 `{name.removeprefix('math.')}`, which "
                f"{self.target.backend} does not have. Compute it in float32, or use another back end."
            )
        if name == "arith.fptosi":  # Mesa takes a trip through an integer for `trunc`, which keeps a -0.
            return arith.xori(_like(op, operands, type_), scalars.convert(self.zero, type_))
        if name == "arith.remf":
            return remainder(*operands)
        if self.target.spirv and single and name == "math.erfc":
            return erfc(*operands)
        if name == "math.round":
            return exact.round_half_away(*operands)
        if self.target.spirv and single and name == "arith.cmpf" and op.predicate.value == _UNORDERED:
            return arith.ori(*map(exact.is_nan, operands))
        if name not in _ARITHMETIC or in_sum:
            return None
        if name == "arith.subf" and operands[0] == operands[1]:  # Mesa makes it 0, even for an infinity.
            return exact.fence(arith.subf(operands[0], exact.fence(operands[1], self.zero)), self.zero)
        corrected = self.target.spirv and single and name == "arith.divf"
        return exact.fence(exact.divide(*operands) if corrected else _like(op, operands, type_), self.zero)

    def _widened(self, value: ir.Value) -> ir.Value:
        if isinstance(value.type, ir.BF16Type):
            return exact.widen_bfloat16(value)
        return scalars.convert(value, ir.F32Type.get()) if _is_half(value) else value

    def _narrowed(self, value: ir.Value, to: ir.Type) -> ir.Value:
        if isinstance(to, ir.BF16Type):
            return exact.round_to_bfloat16(value)
        return value if value.type == to else exact.fence(scalars.convert(value, to), self.zero)


def _like(op: ir.OpView, operands: list[ir.Value], type_: ir.Type) -> ir.Value:
    copy = builders.copy_op(op, dict(zip(op.operands, operands, strict=True)))
    copy.result.set_type(type_)
    return copy.result


def _accumulates(op: ir.OpView, kernel: Structured | None) -> bool:
    """Whether `op` is a step of a reduction, which IREE must recognize in order to run it in parallel."""
    if kernel is None or not kernel.reductions:
        return False
    totals = list(kernel.body.arguments)[len(kernel.inputs) :]
    if DEQUANTIZES in kernel.op.attributes:  # Only the addition and its product.
        return any(operand in totals for each in (op, *users(op.result)) for operand in each.operands)
    return CONTRACTION in kernel.op.attributes or any(operand in totals for operand in op.operands)


def make_scalars_exact(function: ir.OpView, target: GpuTarget, zero: ir.Value) -> None:
    """`zero` is the argument that fences need."""
    rewriter = _Rewriter(target, zero)
    for outer in host_ops(function):
        kernel, packed = Structured.of(outer), KEEP_SIGN_EXTENSION in outer.attributes
        is_kernel = len(outer.regions) and not is_control_flow(outer)
        if name_of(outer) == "linalg.fill" or not (is_kernel or name_of(outer) == "arith.truncf"):
            continue
        if kernel and name_of(outer) != "linalg.generic" and linalg.isa_contraction_op(outer.operation):
            continue  # The body of a named matmul is fixed.
        for op in walk(outer):
            if len(op.results) == 1 and not isinstance(op.results[0].type, ir.ShapedType):
                with ir.InsertionPoint(op), op.location:
                    if new := rewriter.rewrite(op, in_sum=_accumulates(op, kernel), packed=packed):
                        replace_results(op, [new])


def refuse_float64(function: ir.OpView, target: GpuTarget) -> None:
    values = [*function.arguments, *(result for op in walk(function) for result in op.results)]
    wide = [value for value in values if isinstance(element_of(value), ir.F64Type)]
    if wide:
        located = next((value for value in wide if producer(value, "arith.constant") is None), wide[0])
        raise UnsupportedError(
            f"{describe(located.location)}: this needs float64, which {target.backend} does not have. "
            "Use float32 inputs and scales, and storage types of at most 16 bits."
        )
