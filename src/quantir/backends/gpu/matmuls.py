"""Give integer contractions the one form that IREE runs on matrix or dot-product instructions.

That form is a plain matmul of signed bytes, [batch, rows, K] by [batch, columns, K]. Gathering a
convolution's windows into rows is im2col. An unsigned byte is made signed by flipping its top bit, which
takes 128 from its zero point too, and the zero points are applied to the product afterwards:

    sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * (sum(b) - K * zb)

Every term may wrap in `i32`, and the total is still right. A contraction is left as it is if its operands are
wider than bytes, a zero point varies along the sum, or it has no columns, as in a depthwise convolution.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith

from quantir.backends.gpu.nests import captured
from quantir.backends.gpu.products import integer_sums, multiply_matrices
from quantir.backends.gpu.structured import Structured
from quantir.backends.gpu.targets import GpuTarget
from quantir.ir import builders
from quantir.ir.builders import Access
from quantir.ir.constants import constant, value_of
from quantir.ir.rewriting import replace_results
from quantir.ir.scalars import add, convert, like, multiply, subtract
from quantir.ir.types import dtype_of
from quantir.loops.contractions import split_zero_point
from quantir.loops.expr import I8, I32, Expr, Op, is_const
from quantir.loops.index import Var
from quantir.loops.reader import read_contraction
from quantir.passes.analysis import parameters


@dataclass(frozen=True)
class _Element:
    """An element of the operand at `position`, extended to the accumulator's type."""

    position: int
    signed: bool


@dataclass(frozen=True)
class _Factor:
    code: _Element
    zero_point: _Element | None


def _element(value: Expr, elements: Sequence[Expr]) -> _Element | None:
    match value:
        case Op(name="arith.extsi" | "arith.extui" | "arith.trunci", operands=(x,)) if x in elements:
            return _Element(elements.index(x), value.name != "arith.extui")
    return _Element(elements.index(value), True) if value in elements else None


def _factor(side: Expr, k: Sequence[Var], elements: Sequence[Expr]) -> _Factor | None:
    """One side of a contraction, if its codes are the bytes of an operand and its zero point is another."""
    codes, zero_point = split_zero_point(side, k)
    code, zero = _element(codes, elements), _element(zero_point, elements)
    if code is None or elements[code.position].dtype != I8 or not zero_point.vars <= codes.vars:
        return None
    return _Factor(code, zero) if zero or is_const(zero_point, 0) else None


class _Lowering:
    def __init__(self, kernel: Structured, factors: Sequence[_Factor], groups: Sequence[list[int]]) -> None:
        self.kernel, self.factors, self.sizes = kernel, factors, kernel.sizes()
        self.batch, self.rows, self.columns = groups
        self.i32 = ir.IntegerType.get_signless(32)

    def _packed(self, factor: _Factor, own: list[int]) -> ir.Value:
        """One side as signed bytes, over the batch loops, its `own` loops and those of the sum."""
        order, byte = [*self.batch, *own, *self.kernel.reductions], ir.IntegerType.get_signless(8)
        position, offset = factor.code.position, 0 if factor.code.signed else -128
        weight, axes = value_of(self.kernel.operands[position]), self.kernel.axes(position)
        if weight is not None and weight.ndim and axes is not None:
            places = tuple(None if loop is None else order.index(loop) for loop in axes)
            return constant(parameters.arranged(weight, places, len(order)) ^ np.int8(offset))
        access, shape = self.kernel.renumbered(position, order), [self.sizes[loop] for loop in order]
        return builders.mapped(
            [access], shape, byte, lambda x: arith.xori(x, like(offset, x)) if offset else x
        )

    def _sums(self, packed: ir.Value, own: list[int]) -> Access:
        kept, loops = [*self.batch, *own], builders.loops(packed.type.rank)
        at = [ir.AffineDimExpr.get(loop) for loop in kept]
        if (weight := value_of(packed)) is not None:
            return constant(weight.sum(tuple(range(len(kept), weight.ndim)), dtype=np.int32)), at
        return integer_sums(packed, loops, [self.sizes[loop] for loop in kept]), at

    def _matrix(self, packed: ir.Value, own: list[int]) -> ir.Value:
        first, second = len(self.batch), len(self.batch) + len(own)
        groups = (range(first), range(first, second), range(second, packed.type.rank))
        return builders.collapse(packed, [group for group in groups if group])

    def build(self, target: GpuTarget) -> tuple[ir.Value, str]:
        sides = list(zip(self.factors, (self.rows, self.columns), strict=True))
        packed = [self._packed(factor, own) for factor, own in sides]
        product, instruction = multiply_matrices(
            self._matrix(packed[0], self.rows), self._matrix(packed[1], self.columns), target
        )
        groups = [group for group in (self.batch, self.rows, self.columns) if group]
        shape = [[self.sizes[loop] for loop in group] for group in groups]
        at = [ir.AffineDimExpr.get(loop) for group in groups for loop in group]
        accesses: dict[str, Access] = {"product": (builders.expand(product, shape), at)}
        shifted = [factor.zero_point is not None or not factor.code.signed for factor in self.factors]
        for side, (factor, own) in enumerate(sides):
            if shifted[1 - side]:
                accesses[f"sums{side}"] = self._sums(packed[side], own)
            if factor.zero_point is not None:
                position = factor.zero_point.position
                accesses[f"zero{side}"] = (self.kernel.operands[position], self.kernel.indices[position])
        return self._corrected(accesses, shifted), instruction

    def _corrected(self, accesses: dict[str, Access], shifted: Sequence[bool]) -> ir.Value:
        count = self.kernel.loop_count - len(self.kernel.reductions)
        k = builders.index(builders.product([self.sizes[loop] for loop in self.kernel.reductions]))

        def zero_point(side: int, values: dict[str, ir.Value]) -> ir.Value:
            factor = self.factors[side]
            offset = builders.scalar(0 if factor.code.signed else -128, self.i32)
            if factor.zero_point is None:
                return offset
            return add(convert(values[f"zero{side}"], self.i32, signed=factor.zero_point.signed), offset)

        def body(*arguments: ir.Value) -> ir.Value:
            values = dict(zip(accesses, arguments, strict=False))
            total = values["product"]
            for side in (0, 1):
                if shifted[side]:
                    total = subtract(total, multiply(zero_point(side, values), values[f"sums{1 - side}"]))
            if all(shifted):
                both = multiply(zero_point(0, values), zero_point(1, values))
                total = add(total, multiply(both, convert(k, self.i32)))
            return total

        return builders.mapped(list(accesses.values()), self.sizes[:count], self.i32, body)


def pack_contraction(kernel: Structured, target: GpuTarget) -> str | None:
    """Replace a contraction and name the instruction that it now runs on, or leave it and return None."""
    count = kernel.loop_count - len(kernel.reductions)
    in_order = kernel.axes(len(kernel.inputs)) == tuple(range(count))
    if dtype_of(kernel.op.result) != I32 or not in_order or 0 in kernel.extents or captured(kernel.op):
        return None
    contraction, loops, elements = read_contraction(kernel.op)
    if contraction is None or not (contraction.rows and contraction.columns):
        return None
    lhs, rhs = (_factor(side, contraction.k, elements) for side in (contraction.lhs, contraction.rhs))
    if lhs is None or rhs is None:
        return None
    groups = [
        [*map(loops.index, each)] for each in (contraction.batch, contraction.rows, contraction.columns)
    ]
    with ir.InsertionPoint(kernel.op), kernel.op.location:
        result, instruction = _Lowering(kernel, (lhs, rhs), groups).build(target)
        replace_results(kernel.op, [result])
    return instruction
