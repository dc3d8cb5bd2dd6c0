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

from quantir.backends.gpu.nests import loop_sizes, loops_of, renumbered
from quantir.backends.gpu.products import multiply_matrices
from quantir.backends.gpu.structured import Structured
from quantir.backends.gpu.targets import GpuTarget
from quantir.ir import builders
from quantir.ir.builders import Access
from quantir.ir.constants import constant, value_of
from quantir.ir.scalars import add, convert, like, multiply, subtract
from quantir.ir.traversal import name_of, producer
from quantir.ir.types import element_of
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


def _element(kernel: Structured, value: ir.Value) -> _Element | None:
    cast = producer(value, "arith.extsi", "arith.extui", "arith.trunci")
    position = kernel.position(value if cast is None else cast.operands[0])
    return None if position is None else _Element(position, cast is None or name_of(cast) != "arith.extui")


def _factors(kernel: Structured) -> list[_Factor] | None:
    """The two sides of `acc + (a - za) * (b - zb)`, if they are bytes and za and zb can leave the sum."""
    terms = [producer(term, "arith.muli") for term in kernel.yielded[0].owner.operands]
    product = next((term for term in terms if term is not None), None)
    if product is None or product.result.type.width != 32:
        return None
    factors = []
    for value in product.operands:
        difference = producer(value, "arith.subi")
        code, *zero = [
            _element(kernel, part) for part in ([value] if difference is None else difference.operands)
        ]
        if code is None or None in zero or element_of(kernel.operands[code.position]).width != 8:
            return None
        if zero and zero[0] and loops_of(kernel, zero[0].position) & set(kernel.reductions):
            return None
        factors.append(_Factor(code, zero[0] if zero else None))
    return factors


class _Lowering:
    def __init__(self, kernel: Structured, factors: Sequence[_Factor], groups: Sequence[list[int]]) -> None:
        self.kernel, self.factors, self.sizes = kernel, factors, loop_sizes(kernel)
        self.batch, self.rows, self.columns = groups
        self.i32 = ir.IntegerType.get_signless(32)

    def _packed(self, factor: _Factor, own: list[int]) -> ir.Value:
        """One side as signed bytes, over the batch loops, its `own` loops and those of the sum."""
        order, byte = [*self.batch, *own, *self.kernel.reductions], ir.IntegerType.get_signless(8)
        weight, axes = (
            value_of(self.kernel.operands[factor.code.position]),
            self.kernel.axes(factor.code.position),
        )
        if weight is not None and weight.ndim and axes is not None:
            places = tuple(None if loop is None else order.index(loop) for loop in axes)
            return constant(
                parameters.arranged(weight, places, len(order)) ^ np.int8(0 if factor.code.signed else -128)
            )
        output = (builders.empty([self.sizes[loop] for loop in order], byte), builders.loops(len(order)))

        def flip(x: ir.Value, _: ir.Value) -> ir.Value:
            return x if factor.code.signed else arith.xori(x, like(-128, x))

        access = renumbered(self.kernel, factor.code.position, order)
        return builders.generic([access], [output], flip, parallel=len(order)).result

    def _sums(self, packed: ir.Value, own: list[int]) -> Access:
        kept, loops = [*self.batch, *own], builders.loops(packed.type.rank)
        at = [ir.AffineDimExpr.get(loop) for loop in kept]
        if (weight := value_of(packed)) is not None:
            return constant(weight.sum(tuple(range(len(kept), weight.ndim)), dtype=np.int32)), at
        init = builders.filled([self.sizes[loop] for loop in kept], builders.scalar(0, self.i32))
        sums = builders.generic(
            [(packed, loops)],
            [(init, loops[: len(kept)])],
            lambda x, total: add(total, convert(x, self.i32)),
            parallel=len(kept),
            reductions=len(loops) - len(kept),
        )
        return sums.result, at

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
        accesses: dict[str, Access] = {
            "product": (
                builders.expand(product, shape),
                [ir.AffineDimExpr.get(loop) for group in groups for loop in group],
            )
        }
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
                total = add(
                    total,
                    multiply(multiply(zero_point(0, values), zero_point(1, values)), convert(k, self.i32)),
                )
            return total

        output = (builders.empty(self.sizes[:count], self.i32), builders.loops(count))
        return builders.generic(list(accesses.values()), [output], body, parallel=count).result


def pack_contraction(kernel: Structured, target: GpuTarget) -> str | None:
    """Replace a contraction and name the instruction that it now runs on, or leave it and return None."""
    count = kernel.loop_count - len(kernel.reductions)
    factors = _factors(kernel)
    if factors is None or kernel.axes(len(kernel.inputs)) != tuple(range(count)) or 0 in kernel.extents:
        return None
    lhs, rhs = (loops_of(kernel, factor.code.position) for factor in factors)
    batch = [loop for loop in range(count) if loop in lhs and loop in rhs]
    rows = [loop for loop in range(count) if loop not in rhs]
    columns = [loop for loop in range(count) if loop in rhs and loop not in lhs]
    if not (rows and columns and kernel.reductions):
        return None
    with ir.InsertionPoint(kernel.op), kernel.op.location:
        result, instruction = _Lowering(kernel, factors, (batch, rows, columns)).build(target)
        kernel.op.result.replace_all_uses_with(builders.cast(result, kernel.op.result.type))
    kernel.op.operation.erase()
    return instruction
