"""Reading elementwise arithmetic, in each of the ways in which models spell it."""

from __future__ import annotations

from torch_mlir import ir

from quantir.dialects import made_by
from quantir.graph.elementwise import Cast, Elementwise, Select
from quantir.ir.traversal import producer
from quantir.ir.types import dtype_of, is_float, shape_of
from quantir.passes.analysis.movement import uniform_value

ROUNDINGS = ("round", "floor", "ceil")

_ANCESTRY = 24
"""How many ops may lie between the input of a quantizer and its result."""


def uncast(value: ir.Value) -> ir.Value:
    return value if (cast := producer(value, "tensor.cast")) is None else uncast(cast.source)


def call_of(value: ir.Value) -> tuple[str, list[ir.Value]]:
    """The elementwise function, "where" or "cast" that makes `value`, and its operands. Else `("", [])`."""
    op, operands = made_by(uncast(value), Elementwise, Select, Cast)
    function = "" if op is None else "where" if isinstance(op, Select) else getattr(op, "function", "cast")
    return function, list(map(uncast, operands))


def operands_of(value: ir.Value | None, function: str) -> list[ir.Value]:
    """Those of an elementwise op that applies `function`. For any other value, none."""
    found, operands = ("", []) if value is None else call_of(value)
    return operands if found == function else []


def number_in(value: ir.Value) -> float | None:
    """The number that a constant holds everywhere."""
    number = uniform_value(value)
    return None if number is None else float(number)


def keeps_shape(operand: ir.Value, result: ir.Value) -> bool:
    """Whether an elementwise op broadcasts only its other operands."""
    before, after = operand.type.shape, result.type.shape
    return len(before) == len(after) and all(a != 1 or b == 1 for a, b in zip(before, after, strict=True))


def _same(first: ir.Value, second: ir.Value) -> bool:
    return bool(first == second) or ((number := number_in(first)) is not None and number == number_in(second))


def extreme(value: ir.Value) -> tuple[str, list[ir.Value]]:
    """`call_of`, which reads `where(x > limit, limit, x)` and its like as a minimum or a maximum.

    Such a choice gives its last operand where either is NaN, and so that comes first.
    """
    function, operands = call_of(value)
    comparison, compared = call_of(operands[0]) if function == "where" and is_float(value) else ("", [])
    if comparison.startswith(("greater", "less")):
        _, chosen, other = operands
        for pair, takes_left in ((compared, True), (compared[::-1], False)):
            if _same(pair[0], chosen) and _same(pair[1], other):
                is_maximum = comparison.startswith("greater") == takes_left
                return "maximum" if is_maximum else "minimum", [other, chosen]
    return function, operands


def is_sign(value: ir.Value) -> bool:
    """Whether it is `where(x > 0, 1, where(x < 0, -1, x))`, the sign that keeps NaN."""
    compared = set()
    for comparison, sign in (("greater", 1), ("less", -1)):
        choice = operands_of(value, "where")
        test = operands_of(choice[0], comparison) if choice else []
        if not test or number_in(test[1]) != 0 or number_in(choice[1]) != sign:
            return False
        compared.add(test[0])
        value = choice[2]
    return compared == {value}


def _terms(value: ir.Value, sign: int) -> list[tuple[ir.Value, int]]:
    """The two terms of a sum or a difference, with their signs."""
    function, operands = call_of(value)
    if function not in ("add", "subtract"):
        return []
    return [(operands[0], sign), (operands[1], sign if function == "add" else -sign)]


def _leads_to(source: ir.Value, value: ir.Value) -> bool:
    frontier, seen = {value}, {value}
    for _ in range(_ANCESTRY):
        if source in frontier:
            return True
        frontier = {x for each in frontier if (op := producer(each)) for x in op.operands} - seen
        seen |= frontier
    return False


def estimated(value: ir.Value) -> ir.Value | None:
    """The `f(x)` of a straight-through estimator: `x + (f(x) - x)`, with its terms in any order."""
    outer = _terms(value, 1) if is_float(value) else []
    for nested, single in (outer, outer[::-1]) if outer else ():
        terms = [*_terms(*nested), single]
        added, subtracted = ([term for term, sign in terms if sign == wanted] for wanted in (1, -1))
        if len(added) == 2 and len(subtracted) == 1 and subtracted[0] in added:
            added.remove(subtracted[0])
            if shape_of(added[0]) == shape_of(value) and _leads_to(subtracted[0], added[0]):
                return added[0]
    return None


def without_estimator(value: ir.Value) -> ir.Value:
    """The whole numbers that an estimator passes on. Half precision is trusted with a rounding alone."""
    inner = estimated(value)
    if inner is None or (dtype_of(value).itemsize < 4 and call_of(inner)[0] not in ROUNDINGS):
        return value
    return inner
