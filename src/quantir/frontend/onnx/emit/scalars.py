"""What elementwise steps compute on one element, where torch-mlir's ops would be wrong.

It loses the sign of unsigned integers and the NaN of a maximum, negates integers as floats, computes a
remainder from a rounded quotient, and folds `x == x` to true, which is how exporters test for NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.errors import ShapeError
from quantir.frontend.onnx.emit.emitter import is_unsigned
from quantir.frontend.onnx.trace import Value
from quantir.ir.scalars import add, compare, like, select
from quantir.ir.types import is_float

Function: TypeAlias = Callable[..., ir.Value]


def _negate(a: ir.Value) -> ir.Value:
    return arith.subi(like(0, a), a)


def _shift(shift: Function, a: ir.Value, count: ir.Value) -> ir.Value:
    """A negative count, or one of the width or more, shifts every bit out."""
    last = like(a.type.width - 1, a)
    shifted = shift(a, arith.minui(count, last))
    return shifted if shift is arith.shrsi else select(compare("ule", count, last), shifted, 0)


def _modulo(a: ir.Value, b: ir.Value) -> ir.Value:
    """The remainder that has the divisor's sign."""
    remainder, less, differs = (arith.remf, "olt", "one") if is_float(a) else (arith.remsi, "slt", "ne")
    rest = remainder(a, b)
    opposed = arith.xori(compare(less, rest, 0), compare(less, b, 0))
    rest = select(arith.andi(opposed, compare(differs, rest, 0)), add(rest, b), rest)
    return math.copysign(rest, b) if is_float(a) else rest


def _comparisons(*predicates: str) -> tuple[Function, ...]:
    return tuple(partial(compare, predicate) for predicate in predicates)


def _on_bits(function: Function) -> tuple[Function | None, ...]:
    return None, function, function


# For floats, signed integers and unsigned integers.
FUNCTIONS: dict[str, tuple[Function | None, ...]] = {
    "Abs": (None, lambda a: arith.maxsi(a, _negate(a)), lambda a: a),
    "Add": (arith.addf, arith.addi, arith.addi),
    "BitwiseAnd": _on_bits(arith.andi),
    "BitwiseNot": _on_bits(lambda a: arith.xori(a, like(-1, a))),
    "BitwiseOr": _on_bits(arith.ori),
    "BitwiseXor": _on_bits(arith.xori),
    "Div": (None, arith.divsi, arith.divui),
    "Equal": _comparisons("oeq", "eq", "eq"),
    "Less": _comparisons("olt", "slt", "ult"),
    "LessOrEqual": _comparisons("ole", "sle", "ule"),
    "Max": (arith.maximumf, arith.maxsi, arith.maxui),
    "Min": (arith.minimumf, arith.minsi, arith.minui),
    "Mod": (_modulo, _modulo, arith.remui),
    "Mul": (arith.mulf, arith.muli, arith.muli),
    "Neg": _on_bits(_negate),
    "Relu": (None, lambda a: arith.maxsi(a, like(0, a)), lambda a: a),
    "Remainder": (arith.remf, arith.remsi, arith.remui),
    "ShiftLeft": _on_bits(partial(_shift, arith.shli)),
    "ShiftRight": (None, partial(_shift, arith.shrsi), partial(_shift, arith.shrui)),
    "Sub": _on_bits(arith.subi),
    "Where": _on_bits(arith.select),
}


def function_of(kind: str, x: Value) -> Function:
    """For elements of the dtype of `x`. The sum of booleans is their disjunction."""
    kind = "Max" if (kind, x.dtype.kind) == ("Add", "b") else kind
    function = FUNCTIONS[kind][0 if x.is_float else 1 + is_unsigned(x.dtype)] if kind in FUNCTIONS else None
    if function is None:
        raise ShapeError(f"it is not defined on {x.dtype.name}")
    return function
