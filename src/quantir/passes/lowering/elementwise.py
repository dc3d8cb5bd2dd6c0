"""Each elementwise function and cast as one `linalg.generic`. They must equal `arithmetic.functions`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import pi, sqrt
from typing import TypeAlias

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import arith, math

from quantir.graph.elementwise import Bitcast, Cast, Elementwise, Select
from quantir.ir import builders
from quantir.ir.constants import value_of
from quantir.ir.scalars import add, compare, convert, like, multiply, select
from quantir.ir.types import element_of, is_float, shape_of

Scalar: TypeAlias = Callable[..., ir.Value]


def _negate(a: ir.Value) -> ir.Value:
    return arith.subi(like(0, a), a)


def _shift(shift: Scalar, a: ir.Value, count: ir.Value) -> ir.Value:
    last = like(a.type.width - 1, a)
    shifted = shift(a, arith.minui(count, last))
    return shifted if shift is arith.shrsi else select(compare("ule", count, last), shifted, 0)


def _modulo(a: ir.Value, b: ir.Value) -> ir.Value:
    remainder, less, differs = (arith.remf, "olt", "one") if is_float(a) else (arith.remsi, "slt", "ne")
    rest = remainder(a, b)
    opposed = arith.xori(compare(less, rest, 0), compare(less, b, 0))
    rest = select(arith.andi(opposed, compare(differs, rest, 0)), add(rest, b), rest)
    return math.copysign(rest, b) if is_float(a) else rest


def _sigmoid(x: ir.Value) -> ir.Value:
    return arith.divf(like(1, x), add(math.exp(arith.negf(x)), 1))


def _gelu(x: ir.Value) -> ir.Value:
    return multiply(x, multiply(add(math.erf(arith.divf(x, like(sqrt(2), x))), 1), 0.5))


def _gelu_tanh(x: ir.Value) -> ir.Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for a negative u."""
    cube = multiply(multiply(x, x), x)
    return multiply(x, _sigmoid(multiply(add(x, multiply(cube, 0.044715)), sqrt(8 / pi))))


def _comparison(*predicates: str) -> tuple[Scalar, ...]:
    return tuple(partial(compare, predicate) for predicate in predicates)


_IN_MATH = (
    "acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp expm1 floor log log10 log1p log2 "
    "rsqrt sin sinh sqrt tan tanh"
)

# For floats, signed integers and unsigned integers. The last entry of a row stands for those left out.
_SCALARS: dict[str, tuple[Scalar, ...]] = {
    **{name: (getattr(math, name),) for name in _IN_MATH.split()},
    "abs": (math.absf, lambda a: arith.maxsi(a, _negate(a)), lambda a: a),
    "add": (arith.addf, arith.addi),
    "and": (arith.andi,),
    "divide": (arith.divf, arith.divsi, arith.divui),
    "equal": _comparison("oeq", "eq"),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "greater": _comparison("ogt", "sgt", "ugt"),
    "greater_equal": _comparison("oge", "sge", "uge"),
    "less": _comparison("olt", "slt", "ult"),
    "less_equal": _comparison("ole", "sle", "ule"),
    "maximum": (arith.maximumf, arith.maxsi, arith.maxui),
    "minimum": (arith.minimumf, arith.minsi, arith.minui),
    "modulo": (_modulo, _modulo, arith.remui),
    "multiply": (arith.mulf, arith.muli),
    "negative": (arith.negf, _negate),
    "not": (lambda a: arith.xori(a, like(-1, a)),),
    "not_equal": _comparison("une", "ne"),
    "or": (arith.ori,),
    "power": (math.powf,),
    "remainder": (arith.remf, arith.remsi, arith.remui),
    "round": (math.roundeven,),
    "shift_left": (partial(_shift, arith.shli),),
    "shift_right": (partial(_shift, arith.shrsi), partial(_shift, arith.shrsi), partial(_shift, arith.shrui)),
    "sigmoid": (_sigmoid,),
    "subtract": (arith.subf, arith.subi),
    "xor": (arith.xori,),
}


def scalar_function(name: str, unsigned: bool, data: ir.Value) -> Scalar:
    """What builds a function of elements like those of `data`."""
    row = _SCALARS[name]
    column = 0 if is_float(data) else 2 if unsigned or element_of(data).width == 1 else 1
    return row[min(column, len(row) - 1)]


def _against_a_number(op: Elementwise, operands: Sequence[ir.Value]) -> Scalar | None:
    """Against a constant that is not NaN, one comparison keeps NaN, and is one instruction on x86."""
    if op.function not in ("maximum", "minimum") or not is_float(operands[1]) or operands[1].type.rank:
        return None
    if (bound := value_of(operands[1])) is None or np.isnan(bound.astype(np.float64)):
        return None
    return lambda x, y: select(compare("olt" if op.function == "maximum" else "ogt", x, y), y, x)


def lower_elementwise(op: Elementwise, result: ir.Value, *operands: ir.Value) -> ir.Value:
    function = _against_a_number(op, operands) or scalar_function(op.function, op.unsigned, operands[0])
    is_half = is_float(operands[0]) and element_of(operands[0]).width < 32

    def body(*scalars: ir.Value) -> ir.Value:
        arguments = [convert(x, ir.F32Type.get()) if is_half else x for x in scalars]
        return convert(function(*arguments), element_of(result))

    return _mapped(body, result, operands)


def _mapped(body: Scalar, result: ir.Value, operands: Sequence[ir.Value]) -> ir.Value:
    loops = builders.loops(result.type.rank)
    sizes = [
        next(builders.size(x, axis) for x in operands if x.type.rank and x.type.shape[axis] != 1)
        if size is None
        else size
        for axis, size in enumerate(shape_of(result))
    ]
    return builders.mapped([builders.broadcast(x, loops) for x in operands], sizes, element_of(result), body)


def lower_cast(op: Cast, result: ir.Value, source: ir.Value) -> ir.Value:
    to = element_of(result)

    def body(x: ir.Value) -> ir.Value:
        if to.width == 1:
            return compare("une" if is_float(x) else "ne", x, 0)
        if is_float(x) and is_float(to) and x.type.width > to.width:
            return arith.truncf(to, x)
        if is_float(x) and not is_float(to):  # By way of a type that holds the result's whole range.
            if op.unsigned_result and to.width == 64:
                return arith.fptoui(to, x)
            x = convert(x, ir.IntegerType.get_signless(max(to.width << op.unsigned_result, 32)))
        return convert(x, to, signed=not op.unsigned)

    return builders.elementwise([source], to, body)


def lower_bitcast(op: Bitcast, result: ir.Value, source: ir.Value) -> ir.Value:
    return builders.elementwise([source], element_of(result), partial(arith.bitcast, element_of(result)))


LOWERINGS = {
    Bitcast: lower_bitcast,
    Cast: lower_cast,
    Elementwise: lower_elementwise,
    Select: lambda op, result, *operands: _mapped(arith.select, result, operands),
}
