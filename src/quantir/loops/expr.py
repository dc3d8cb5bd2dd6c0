"""Scalar expressions: what one element of a tensor is. Integers are signless, as in MLIR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from quantir.ir import scalar_ops
from quantir.loops.index import Atom, Index, Indexable, Var, index, is_nonnegative
from quantir.loops.node import Interned, Node, Rule, rewrite

DType = np.dtype[Any]
BOOL, I8, I16, I32, I64 = map(np.dtype, ("bool", "int8", "int16", "int32", "int64"))
F16, BF16, F32, F64 = map(np.dtype, ("float16", ml_dtypes.bfloat16, "float32", "float64"))


SOFTMAX_EXP = "softmax.exp"
"""An op on float32: `exp` of a number that is at most 0, with an error that is small beside 1."""


def is_float(dtype: DType) -> bool:
    return dtype in (F16, BF16, F32, F64)


class Expr(Node):
    """A scalar. The operators pick the float or the signed integer op, and take Python numbers too."""

    dtype: DType

    def like(self, other: Expr | float) -> Expr:
        return other if isinstance(other, Expr) else const(other, self.dtype)

    def _arithmetic(self, name: str, other: Expr | float) -> Expr:
        return apply(f"arith.{name}{'f' if is_float(self.dtype) else 'i'}", self, self.like(other))

    def __add__(self, other: Expr | float) -> Expr:
        return self._arithmetic("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("arith.divf", self, self.like(other))

    def __and__(self, other: Expr | int) -> Expr:
        return apply("arith.andi", self, self.like(other))

    def __or__(self, other: Expr | int) -> Expr:
        return apply("arith.ori", self, self.like(other))

    def __lshift__(self, other: Expr | int) -> Expr:
        return apply("arith.shli", self, self.like(other))

    def __rshift__(self, other: Expr | int) -> Expr:
        return apply("arith.shrsi", self, self.like(other))

    def compare(self, predicate: str, other: Expr | float) -> Expr:
        name = "arith.cmpf" if is_float(self.dtype) else "arith.cmpi"
        return apply(name, self, self.like(other), dtype=BOOL, predicate=predicate)

    def cast(self, name: str, dtype: DType) -> Expr:
        return self if dtype == self.dtype else apply(f"arith.{name}", self, dtype=dtype)

    def to(self, dtype: DType) -> Expr:
        """A float as another float type, or a signed integer as another integer type."""
        wider, narrower = ("extf", "truncf") if is_float(dtype) else ("extsi", "trunci")
        return self.cast(wider if dtype.itemsize > self.dtype.itemsize else narrower, dtype)


class Const(Expr, metaclass=Interned):
    """A number, identified by its bits so that -0.0 and NaN intern properly. Build one with `const`."""

    def __init__(self, bits: bytes, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype
        self.value = np.frombuffer(bits, dtype)[0]


class IndexValue(Expr, metaclass=Interned):
    """An index as an i64. Build one with `value_of`."""

    dtype = I64

    def __init__(self, position: Index) -> None:
        super().__init__(position)
        self.index = position

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        return value_of(parts[0])


class Computed(Atom, metaclass=Interned):
    """An i64 as an index: a token id, say. Only a mask bounds it. Build one with `index_of`."""

    def __init__(self, expr: Expr) -> None:
        super().__init__(expr)
        self.expr = expr

    def rebuild(self, parts: Sequence[Expr]) -> Index:
        return index_of(parts[0])

    def bounds(self) -> tuple[Index, Index] | None:
        match self.expr:
            case Op(name="arith.extsi", operands=(Op(name="arith.andi", operands=(_, Const() as mask)),)):
                return (index(0), index(int(mask.value))) if mask.value >= 0 else None
        return None


class NonNegative(Expr, metaclass=Interned):
    """Whether an index is at least zero. Build one with `at_least`."""

    dtype = BOOL

    def __init__(self, position: Index) -> None:
        super().__init__(position)
        self.index = position

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        return at_least(parts[0], 0)


class Op(Expr, metaclass=Interned):
    """An op of the arith or math dialect. Build one with `apply`."""

    def __init__(self, name: str, operands: tuple[Expr, ...], dtype: DType, predicate: str | None) -> None:
        super().__init__(*operands)
        self.name, self.operands, self.dtype, self.predicate = name, operands, dtype, predicate

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        return apply(self.name, *parts, dtype=self.dtype, predicate=self.predicate)


class Guard(Expr, metaclass=Interned):
    """A choice whose other side is not evaluated, and may be out of bounds. Build one with `guard`."""

    def __init__(self, condition: Expr, then: Expr, otherwise: Expr) -> None:
        super().__init__(condition, then, otherwise)
        self.condition, self.then, self.otherwise, self.dtype = condition, then, otherwise, then.dtype

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        return guard(*parts)

    def rewrite_parts(self, rule: Rule, done: dict[Node, Any]) -> Node:
        if isinstance(condition := rewrite(self.condition, rule, done), Const):
            return rewrite(self.then if condition is TRUE else self.otherwise, rule, done)
        return super().rewrite_parts(rule, done)


class Fault(Expr, metaclass=Interned):
    """Evaluating this fails the call with `message`. Its value is zero."""

    def __init__(self, message: str, dtype: DType) -> None:
        super().__init__()
        self.message, self.dtype = message, dtype


class Reduce(Expr, metaclass=Interned):
    """`initial` and `body` at every value of `over`, combined in any order by the op called `combiner`."""

    def __init__(self, combiner: str, over: tuple[Var, ...], body: Expr, initial: Expr) -> None:
        super().__init__(body, initial)
        self.combiner, self.over, self.body, self.initial = combiner, over, body, initial
        self.dtype = body.dtype
        self.vars -= set(over)

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        return Reduce(self.combiner, self.over, *parts)


class Carried(Expr):
    """A value that a `Fold` carries from one iteration to the next."""

    def __init__(self, dtype: DType) -> None:
        super().__init__()
        self.dtype = dtype


class Fold(Expr):
    """A sequential reduction, such as arg-max. Its value is the last state of `carried[0]`."""

    def __init__(
        self,
        over: tuple[Var, ...],
        carried: Sequence[Carried],
        initial: Sequence[Expr],
        updates: Sequence[Expr],
    ) -> None:
        super().__init__(*initial, *updates)
        self.over, self.carried, self.initial, self.updates = over, carried, initial, updates
        self.dtype = carried[0].dtype
        self.vars -= set(over)

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        count = len(self.carried)
        return Fold(self.over, self.carried, parts[:count], parts[count:])


def const(value: Any, dtype: DType) -> Const:
    return Const(np.asarray(value).astype(dtype).tobytes(), dtype)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def is_const(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and bool(expr.value == value)


def value_of(position: Indexable) -> Expr:
    position = index(position)
    if position.static is not None:
        return const((position.static + 2**63) % 2**64 - 2**63, I64)
    return position.atom.expr if isinstance(position.atom, Computed) else IndexValue(position)


def index_of(expr: Expr) -> Index:
    if isinstance(expr, Const):
        return index(int(expr.value))
    return expr.index if isinstance(expr, IndexValue) else index(Computed(expr))


def at_least(left: Indexable, right: Indexable) -> Expr:
    difference = index(left) - right
    if is_nonnegative(difference):
        return TRUE
    return FALSE if is_nonnegative(difference * -1 - 1) else NonNegative(difference)


def within(position: Indexable, size: Indexable) -> Expr:
    return at_least(position, 0) & at_least(index(size) - 1, position)


def equal(left: Indexable, right: Indexable) -> Expr:
    return TRUE if left is right else at_least(left, right) & at_least(right, left)


def least(left: Indexable, right: Indexable) -> Index:
    ordered = at_least(right, left), at_least(left, right)
    if TRUE in ordered:
        return index(left if ordered[0] is TRUE else right)
    return index_of(apply("arith.minsi", value_of(left), value_of(right)))


def guard(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Const) or then is otherwise:
        return then if condition is TRUE else otherwise
    return Guard(condition, then, otherwise)


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return apply("arith.select", condition, then, otherwise, dtype=then.dtype)


def multiply_add(a: Expr, b: Expr | float, c: Expr | float) -> Expr:
    return apply("llvm.intr.fmuladd", a, a.like(b), a.like(c))


def apply(name: str, *operands: Expr, dtype: DType | None = None, predicate: str | None = None) -> Expr:
    """The op `name` on `operands`, folded if it can be. Its type is the first operand's unless given."""
    dtype = operands[0].dtype if dtype is None else dtype
    values = [np.asarray(operand.value) for operand in operands if type(operand) is Const]
    if len(values) == len(operands) and scalar_ops.can_evaluate(name):
        with np.errstate(all="ignore"):
            return const(scalar_ops.evaluate(name, values, dtype, predicate), dtype)
    return _drop_identity(name, operands, dtype) or Op(name, operands, dtype, predicate)


def _drop_identity(name: str, operands: tuple[Expr, ...], dtype: DType) -> Expr | None:
    match name, operands:
        case "arith.select", (condition, then, otherwise) if (
            isinstance(condition, Const) or then is otherwise
        ):
            return then if condition is TRUE else otherwise
        case "arith.addi" | "arith.subi" | "arith.shli" | "arith.shrsi", (x, y) if is_const(y, 0):
            return x
        case "arith.muli" | "arith.mulf", (x, y) if is_const(y, 1):
            return x
        case "arith.addi", (x, y) if is_const(x, 0):
            return y
        case "arith.andi" | "arith.ori", (x, y) if dtype == BOOL and Const in (type(x), type(y)):
            known, other = (x, y) if isinstance(x, Const) else (y, x)
            return other if (known is TRUE) == (name == "arith.andi") else known
        case "arith.trunci", (Op(name="arith.extsi" | "arith.extui", operands=(x,)),) if x.dtype == dtype:
            return x
    return None
