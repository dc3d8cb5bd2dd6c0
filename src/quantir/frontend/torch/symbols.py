"""Dynamic sizes: as PyTorch's symbols while tracing, and as the shape library's for the builder.

torch.export reasons as if no dynamic size could be 0 or 1, which is harmless only while eager kernels run the
graph. So the importer traces with symbols of its own that have their full range. Whatever a shape rule then
has to assume about them becomes a check at run time.

A size that depends on a tensor's values is an *unbacked* symbol, about which nothing may be assumed.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    free_unbacked_symbols,
    statically_known_true,
)

from quantir.errors import ShapeError, UnsupportedError
from quantir.graph import Builder, Value
from quantir.graph.casts import cast
from quantir.graph.sizes import Relation
from quantir.shape_library.symbolic import Extent, at_most, maximum, minimum, product
from quantir.torch_internals import (
    assume,
    constant_source,
    evaluate_expression,
    original_expression,
    value_range,
)

Size = int
"""Or a `SymInt`, which stands in for an `int` here as it does in PyTorch's own annotations."""
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_SIZE_OPS: dict[str, Callable[[Any, Any], Extent]] = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Max", "Or"), maximum),
    **dict.fromkeys(("Min", "And"), minimum),
    "Add": operator.add,
    "Mul": operator.mul,
}
"""What SymPy's ops are on whole numbers, and on conditions as 0 or 1."""

_FLOAT_OPS = {
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), "power"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "divide"),
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "log2")},
    **{"Add": "add", "Mul": "multiply", "Max": "maximum", "Min": "minimum", "ToFloat": ""},
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round", "TruncToInt": ""},
    **{"Equality": "equal", "Unequality": "not_equal", "StrictLessThan": "less", "LessThan": "less_equal"},
    **{"StrictGreaterThan": "greater", "GreaterThan": "greater_equal"},
}
"""The elementwise function for each of SymPy's ops on floats."""


class Symbols:
    """The symbols of one import."""

    def __init__(self, program: ExportedProgram, g: Builder) -> None:
        self.g = g
        self.environment = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.ranges: dict[str, tuple[int, int | None]] = {}
        self._constraints = program.range_constraints
        self._exported: Any = None
        self._sizes: dict[sympy.Symbol, torch.SymInt] = {}
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._extents: dict[sympy.Basic, Extent] = {}
        self._checked = 0
        self._asserted: set[int] = set()
        self._outer: set[sympy.Basic] = set()  # What was known before the current region.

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

    def bind(self, size: torch.SymInt, actual: Extent) -> None:
        """Learn a symbol from what an input has for `size`, which export keeps linear in it."""
        expression = original_expression(size)
        unknown = expression.free_symbols - self._extents.keys()
        if len(unknown) == 1:
            (symbol,) = unknown
            offset = expression.subs(symbol, 0)
            factor = sympy.expand(expression - offset).coeff(symbol)
            if factor.is_Integer and factor != 0:
                self._extents[symbol] = (actual - self._extent(offset)) // int(factor)
        self._extents.setdefault(expression, actual)

    def bind_scalar(self, size: torch.SymInt, actual: Extent, name: str) -> None:
        """As `bind`, for an integer argument. The runtime checks only dimensions, so this checks it."""
        self.bind(size, actual)
        expression = original_expression(size)
        if (excess := self._extent(expression) - actual) != 0:
            self.g.check("eq", excess, f"input `{name}` must equal {self.show(expression)}")
        for symbol in sorted(expression.free_symbols, key=str):
            low, high = self.ranges[self._names[symbol].name]
            self._require(sympy.Ge(symbol, low, evaluate=False))
            if high is not None:
                self._require(sympy.Le(symbol, high, evaluate=False))

    def unbacked(self, extent: Extent, name: str = "size") -> Size:
        """A symbol for a number that the values of a tensor decide. `name` is for messages."""
        if isinstance(extent, int):
            return extent
        size: Any = self.environment.create_unbacked_symint()
        symbol, taken = size.node.expr, {each.name for each in self._names.values()}
        name = next(each for i in itertools.count() if (each := f"{name}{i or ''}") not in taken)
        self._extents[symbol], self._names[symbol] = extent, sympy.Symbol(name, integer=True)
        if at_most(0, extent):
            self.environment.var_to_range[symbol] = value_range(
                0, self.environment.var_to_range[symbol].upper
            )
        return size

    def is_known(self, size: Size) -> bool:
        """Whether `size` is in scope, and not one of a region that has ended."""
        return isinstance(size, int) or size.node.expr.free_symbols <= self._extents.keys()

    def extent(self, size: Size | torch.SymInt) -> Extent:
        return size if isinstance(size, int) else self._extent(size.node.expr)

    def number(self, number: Any) -> Value:
        """A symbolic number as an int64, a float64 or a bool of rank 0."""
        if isinstance(number, torch.SymFloat):
            return self._real(number.node.expr)
        whole = self.g.holding(self._extent(number.node.expr))
        return cast(self.g, whole, bool) if isinstance(number, torch.SymBool) else whole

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

    @contextmanager
    def region(self) -> Iterator[None]:
        """A region's sizes end with it. PyTorch's assumptions do not, so they are checked again after it."""
        outer = dict(self._extents), self._checked, set(self._asserted), self._outer
        self._outer = set(self._extents)
        try:
            yield
        finally:
            self._extents, self._checked, self._asserted, self._outer = outer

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
        if self.environment.num_deferred_runtime_asserts > len(self._asserted):
            for assertion in itertools.chain(*self.environment.deferred_runtime_asserts.values()):
                if id(assertion) not in self._asserted:
                    self._asserted.add(id(assertion))
                    if assertion.expr.free_symbols <= self._extents.keys():
                        self._require(assertion.expr)

    def require(self, condition: bool | torch.SymBool) -> None:
        """Check a condition on sizes: now if it can be decided, and else in every call."""
        if condition is False:
            raise ShapeError("its operands have sizes that it cannot take")
        if isinstance(condition, torch.SymBool) and not statically_known_true(condition):
            self._require(condition.node.expr)
            # Later shape rules may need to know it. For an outer symbol, it would outlast the region.
            is_local = set(free_unbacked_symbols(condition)) - self._outer
            if is_local and not statically_known_true(torch.sym_not(condition)):
                assume(condition)

    def require_elements(self, size: Size) -> None:
        """`size > 0` would not do, since PyTorch's symbols claim to be positive whatever their range."""
        if isinstance(size, int):
            self.require(size > 0)
        elif self.environment.bound_sympy(size.node.expr).lower < 1:
            self._require(sympy.Gt(size.node.expr, 0, evaluate=False))

    def _require(self, condition: Any) -> None:
        if condition.is_Relational and _is_whole(condition):
            relation, size = self._against_zero(condition)
        else:
            relation, size = "ne", self._extent(condition)
        if condition is not sympy.true and not (
            at_most(0, size) if relation == "sge" else size == 0 and relation == "eq"
        ):
            subject = "sizes that its values decide" if depends_on_values(condition) else "input sizes"
            self.g.check(relation, size, f"the {subject} must satisfy {self.show(condition)}")

    def show(self, expression: sympy.Basic) -> str:
        """An expression in the names that the user knows."""
        return str(expression.xreplace(self._names))

    def _against_zero(self, condition: Any) -> tuple[Relation, Extent]:
        excess, operator_ = self._extent(condition.lhs) - self._extent(condition.rhs), condition.rel_op
        if operator_ in ("==", "!="):
            return "eq" if operator_ == "==" else "ne", excess
        return "sge", (excess if ">" in operator_ else -excess) - ("=" not in operator_)

    def _extent(self, expression: Any) -> Extent:
        if expression not in self._extents:
            self._extents[expression] = self._convert(expression)
        return self._extents[expression]

    def _convert(self, expression: Any) -> Extent:
        """A whole number, or a condition as 0 or 1."""
        kind, arguments = type(expression).__name__, expression.args
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return int(expression if expression.is_Integer else bool(expression))
        if kind == "Not":
            return 1 - self._extent(arguments[0])
        if _is_whole(expression):
            if expression.is_Relational:
                relation, size = self._against_zero(expression)
                held = minimum(maximum(size + 1, 0) if relation == "sge" else maximum(size, -size), 1)
                return 1 - held if relation == "eq" else held
            if kind in _SIZE_OPS:
                return functools.reduce(_SIZE_OPS[kind], map(self._extent, arguments))
            if _FLOAT_OPS.get(kind) == "power" and arguments[1].is_Integer and arguments[1] > 0:
                return product([self._extent(arguments[0])] * int(arguments[1]))
        if (
            kind in ("TruncToInt", "FloorToInt")
            and (scaled := self._scaled_exactly(arguments[0])) is not None
        ):
            return scaled
        return self.g.extents(cast(self.g, self._real(expression, is_root=True), np.int64))[0]

    def _scaled_exactly(self, real: Any) -> Extent | None:
        """The floor of a size times a float of few bits, such as the 2.0 or 0.5 of an upsampling."""
        factor, rest = real.as_coeff_Mul()
        numerator, denominator = float(factor).as_integer_ratio()
        size = self._extent(rest.args[0]) if type(rest).__name__ == "ToFloat" else -1
        return size * numerator // denominator if 0 < numerator < 2**12 and at_most(0, size) else None

    def _real(self, expression: Any, is_root: bool = False) -> Value:
        """An expression computed in float64, as Python does."""
        kind = type(expression).__name__
        if expression.is_Number:
            return self.g.constant(float(expression))
        if expression.is_integer and not is_root:
            return cast(self.g, self.g.holding(self._extent(expression)), np.float64)
        if kind not in _FLOAT_OPS:
            raise UnsupportedError(
                f"the size {self.show(expression)} cannot be computed from the inputs' sizes"
            )
        function, operands = _FLOAT_OPS[kind], [self._real(argument) for argument in expression.args]
        if len(operands) == 1:
            return self.g.map(function, *operands) if function else operands[0]
        return functools.reduce(functools.partial(self.g.map, function), operands)


def _is_whole(expression: Any) -> bool:
    """Whether its arguments are all whole numbers or conditions."""
    return all(each.is_integer or isinstance(each, sympy.logic.boolalg.Boolean) for each in expression.args)


def _only_excludes_one(condition: sympy.Basic) -> bool:
    """PyTorch asks whether a size is 0 or 1 to choose strides, which traced tensors do not have."""
    if not isinstance(condition, sympy.Ne):
        return False
    sides = condition.args  # `a * n != n` asks it of `a`.
    return 0 in sides or any(sympy.denom(sympy.cancel(a / b)) == 1 for a, b in (sides, sides[::-1]))


def depends_on_values(*sizes: Any) -> bool:
    """Whether any of these numbers or expressions has an unbacked symbol."""
    return any(not isinstance(size, int | None) and free_unbacked_symbols(size) for size in sizes)


def is_negative(number: Size) -> Size:
    """1 or 0. It is a formula if the sign depends on values, and else the sign is assumed to stay."""
    if depends_on_values(number) and not any(map(statically_known_true, (number < 0, number >= 0))):
        return torch.sym_min(torch.sym_max(-number, 0), 1)
    return 1 if number < 0 else 0


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are equal for every input. Unlike `==`, asking assumes nothing."""
    return statically_known_true(first == second)


def same_shape(first: Sequence[Size], second: Sequence[Size]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))
