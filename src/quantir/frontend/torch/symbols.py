"""Dynamic sizes: as symbols while tracing, and as arithmetic on the inputs' dimensions in IR.

torch.export reasons as if no dynamic size could be 0 or 1, which is harmless only while eager kernels run the
graph. So the importer traces with symbols of its own that have their full range. Whatever a shape rule then
has to assume about them becomes a check at run time.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true
from torch_mlir import ir
from torch_mlir.dialects import arith, cf
from torch_mlir.dialects import math as math_dialect

from quantir.errors import ShapeError, UnsupportedError
from quantir.ir import builders
from quantir.torch_internals import constant_source, evaluate_expression, original_expression, value_range

Size = int
"""Or a `SymInt`, which stands in for an `int` here as it does in PyTorch's own annotations."""
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_INTEGER_OPS = {
    "Add": arith.addi,
    "Mul": arith.muli,
    "Max": arith.maxsi,
    "Min": arith.minsi,
    "And": arith.andi,
    "Or": arith.ori,
}
_FLOAT_OPS = {
    "Add": arith.addf,
    "Mul": arith.mulf,
    "Max": arith.maximumf,
    "Min": arith.minimumf,
    "Pow": math_dialect.powf,
    "FloatPow": math_dialect.powf,
    "IntTrueDiv": arith.divf,
    "FloatTrueDiv": arith.divf,
}
_ROUNDINGS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "FloorToInt": math_dialect.floor,
    "CeilToInt": math_dialect.ceil,
    "RoundToInt": math_dialect.roundeven,
    "TruncToInt": lambda value: value,
}
_FUNCTIONS = {f"OpaqueUnaryFn_{name}": getattr(math_dialect, name) for name in ("sqrt", "exp", "log", "log2")}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class Symbols:
    """The symbols of one import."""

    def __init__(self, program: ExportedProgram) -> None:
        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.ranges: dict[str, tuple[int, int | None]] = {}
        self._constraints = program.range_constraints
        self._exported: Any = None
        self._sizes: dict[sympy.Symbol, torch.SymInt] = {}
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._values: dict[sympy.Basic, ir.Value] = {}
        self._checked = 0

    def adopt(self, size: Any, name: str = "size") -> Any:
        """A size of the exported graph, in this import's symbols. `name` is for a symbol that has none."""
        if not isinstance(size, SYMBOLIC):
            return size
        self._exported = size.node.shape_env
        expression = size.node.expr
        for symbol in sorted(expression.free_symbols - self._sizes.keys(), key=str):
            self._declare(symbol, name)
        return evaluate_expression(expression, self._sizes)

    def _declare(self, symbol: sympy.Symbol, name: str) -> None:
        known = self._constraints.get(symbol) or self._exported.var_to_range[symbol]
        # Export reports "at least 2" for every size that it was given no bound for, and accepts 1 itself.
        low = 1 if known.lower == 2 else max(int(known.lower), 0) if known.lower.is_Integer else 0
        high = int(known.upper) if known.upper.is_Integer else None
        example = self._exported.backed_var_to_val.get(symbol, low)
        example = min(max(int(example), 2), math.inf if high is None else high)
        own = self.environment.create_symbol(
            int(example), constant_source()(symbol.name), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        self.environment.var_to_range[own] = value_range(low, known.upper)
        self._sizes[symbol] = self.environment.create_symintnode(own, hint=int(example))  # type: ignore[assignment]
        sources = self._exported.var_to_sources.get(symbol, ())
        names = self._exported.source_name_to_debug_name
        # The root of a derived dimension, such as `2 * half`, is its own source.
        given = [
            each.name if isinstance(each, constant_source()) else names.get(each.name, "") for each in sources
        ]
        name = next((each for each in given if each.isidentifier()), name)
        while name in self.ranges:
            name += "_"
        self._names[own] = sympy.Symbol(name, integer=True)
        self.ranges[name] = (low, high)

    def bind(self, size: Any, actual: ir.Value) -> None:
        """Learn a symbol from the `i64` that an input has for `size`, which export keeps linear in it."""
        expression = original_expression(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)
        unknown = expression.free_symbols - self._values.keys()
        if len(unknown) == 1:
            (symbol,) = unknown
            offset = expression.subs(symbol, 0)
            factor = sympy.expand(expression - offset).coeff(symbol)
            if factor.is_Integer and factor != 0:
                value = arith.subi(actual, self._value(offset)) if offset != 0 else actual
                self._values[symbol] = arith.divsi(value, self._value(factor)) if factor != 1 else value
        self._values.setdefault(expression, actual)

    def bind_scalar(self, size: torch.SymInt, actual: ir.Value, name: str) -> None:
        """As `bind`, for an integer argument. The runtime checks only dimensions, so this checks it."""
        self.bind(size, actual)
        expression = original_expression(size)
        same = arith.cmpi(arith.CmpIPredicate.eq, self._value(expression), actual)
        cf.AssertOp(same, f"input `{name}` must equal {self.show(expression)}")
        for symbol in sorted(expression.free_symbols, key=str):
            low, high = self.ranges[self._names[symbol].name]
            self._require(sympy.Ge(symbol, low, evaluate=False))
            if high is not None:
                self._require(sympy.Le(symbol, high, evaluate=False))

    def value(self, number: Any) -> ir.Value:
        """A symbolic number as an `i64`, an `f64` or an `i1`."""
        value = self._value(number.node.expr)
        return _to_float(value) if isinstance(number, torch.SymFloat) else value

    def index(self, size: Size) -> builders.Size:
        return size if isinstance(size, int) else arith.index_cast(ir.IndexType.get(), self.value(size))

    def check_exported_guards(self, saved: Iterable[Any]) -> None:
        """Check what the model's Python code assumed about sizes. A loaded program has only `saved`."""
        if self._exported is None:
            return
        for holds in () if self._exported.guards else saved:
            if isinstance(holds, torch.SymBool) and not _only_excludes_one(holds.node.expr):
                self.require(holds)
        for guard in self._exported.guards:
            condition = self._exported.replace(guard.expr)
            if condition.free_symbols <= self._sizes.keys() and not _only_excludes_one(condition):
                self._require(
                    condition.xreplace({old: original_expression(own) for old, own in self._sizes.items()})
                )

    def check_new_guards(self) -> None:
        """Check what tracing has assumed about sizes since the last call."""
        guards, self._checked = self.environment.guards[self._checked :], len(self.environment.guards)
        for guard in guards:
            if isinstance(guard.expr, sympy.Eq) and guard.expr.lhs.is_Symbol and guard.expr.rhs.is_Integer:
                raise UnsupportedError(
                    f"it needs a fixed size where the input has {self.show(guard.expr.lhs)}"
                )
            if not _only_excludes_one(guard.expr):
                self._require(guard.expr)

    def require(self, condition: bool | torch.SymBool) -> None:
        """Check a condition on sizes: now if it can be decided, and else in every call."""
        if condition is False:
            raise ShapeError("its operands have sizes that it cannot take")
        if isinstance(condition, torch.SymBool) and not statically_known_true(condition):
            self._require(condition.node.expr)

    def require_elements(self, size: Size) -> None:
        """`size > 0` would not do, since PyTorch's symbols claim to be positive whatever their range."""
        if isinstance(size, int):
            self.require(size > 0)
        elif self.environment.bound_sympy(size.node.expr).lower < 1:
            self._require(sympy.Gt(size.node.expr, 0, evaluate=False))

    def _require(self, condition: sympy.Basic) -> None:
        if condition is not sympy.true and condition not in self._values:
            cf.AssertOp(self._value(condition), f"the input sizes must satisfy {self.show(condition)}")

    def show(self, expression: sympy.Basic) -> str:
        """An expression in the names that the user knows."""
        return str(expression.xreplace(self._names))

    def _value(self, expression: sympy.Basic) -> ir.Value:
        if expression not in self._values:
            self._values[expression] = self._compute(expression)
        return self._values[expression]

    def _compute(self, expression: Any) -> ir.Value:
        i64 = ir.IntegerType.get_signless(64)
        if expression in (sympy.true, sympy.false):
            return builders.scalar(bool(expression), ir.IntegerType.get_signless(1))
        if expression.is_Number:
            return builders.scalar(expression, i64 if expression.is_Integer else ir.F64Type.get())
        kind, values = type(expression).__name__, [self._value(argument) for argument in expression.args]
        whole = all(isinstance(value.type, ir.IntegerType) for value in values)
        if expression.is_Relational:
            relation = _RELATIONS[expression.rel_op]
            if whole:
                signed = relation if relation in ("eq", "ne") else f"s{relation}"
                return arith.cmpi(getattr(arith.CmpIPredicate, signed), *values)
            return arith.cmpf(getattr(arith.CmpFPredicate, f"O{relation.upper()}"), *map(_to_float, values))
        if whole and kind in _INTEGER_OPS:
            return functools.reduce(_INTEGER_OPS[kind], values)
        if (
            whole
            and kind in ("Pow", "PowByNatural")
            and expression.args[1].is_Integer
            and expression.args[1] > 0
        ):
            return functools.reduce(arith.muli, [values[0]] * int(expression.args[1]))
        if whole and kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            quotient = self._floor_divide(expression, *values)
            return arith.subi(values[0], arith.muli(quotient, values[1])) if "Mod" in kind else quotient
        if kind in _FLOAT_OPS:
            return functools.reduce(_FLOAT_OPS[kind], map(_to_float, values))
        if kind in _ROUNDINGS:
            return arith.fptosi(i64, _ROUNDINGS[kind](_to_float(values[0])))
        if kind in _FUNCTIONS:
            return _FUNCTIONS[kind](_to_float(values[0]))
        if kind == "ToFloat":
            return _to_float(values[0])
        if kind == "Not":
            return arith.xori(values[0], self._value(sympy.true))
        raise UnsupportedError(f"the size {self.show(expression)} cannot be computed from the inputs' sizes")

    def _floor_divide(self, expression: Any, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        top, bottom = (self.environment.bound_sympy(argument) for argument in expression.args)
        if bottom.lower <= 0 <= bottom.upper:  # Dividing by the size of an empty input must not trap.
            is_zero = arith.cmpi(arith.CmpIPredicate.eq, divisor, self._value(sympy.S.Zero))
            divisor = arith.select(is_zero, self._value(sympy.S.One), divisor)
        return (arith.divsi if top.lower >= 0 and bottom.lower >= 0 else arith.floordivsi)(dividend, divisor)


def _to_float(value: ir.Value) -> ir.Value:
    return value if isinstance(value.type, ir.FloatType) else arith.sitofp(ir.F64Type.get(), value)


def _only_excludes_one(condition: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to choose strides, which traced tensors do not have."""
    if not isinstance(condition, sympy.Ne):
        return False
    sides = condition.args  # `a * n != n` asks it of `a`.
    return 0 in sides or any(sympy.denom(sympy.cancel(a / b)) == 1 for a, b in (sides, sides[::-1]))


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal for every input. Unlike `==`, asking assumes nothing."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))
