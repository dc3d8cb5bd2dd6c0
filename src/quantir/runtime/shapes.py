"""The symbolic sizes of a signature, such as "2*batch + 1", as formulas."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from quantir.runtime.signature import Signature

Operator = Callable[[int, int], int]

_OPERATORS: dict[type[ast.operator], Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Operator] = {"min": min, "max": max}
_LONGEST_FORMULA = 400  # Characters. It also bounds how deeply a formula nests.


@dataclass(frozen=True)
class Formula:
    """Numbers, names of symbols and binary operators, in prefix order."""

    terms: tuple[int | str | Operator, ...]

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        return frozenset(term for term in self.terms if isinstance(term, str))

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        stack: list[int] = []
        for term in reversed(self.terms):
            if callable(term):
                stack.append(term(stack.pop(), stack.pop()))
            else:
                stack.append(sizes[term] if isinstance(term, str) else term)
        return stack.pop()


def dimension_formula(signature: Signature, text: str) -> Formula:
    """Text that has a range of its own or is not arithmetic, such as "batch size", names one symbol."""
    return Formula((text,)) if text in signature.ranges else _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Formula:
    if len(text) <= _LONGEST_FORMULA:
        with contextlib.suppress(SyntaxError, ValueError):
            return Formula(tuple(_terms(ast.parse(text, mode="eval").body)))
    return Formula((text,))


def _terms(node: ast.expr) -> Iterator[int | str | Operator]:
    operands: list[ast.expr] = []
    match node:
        case ast.Name(name):
            yield name
        case ast.Constant(int(number)):
            yield int(number)
        case ast.UnaryOp(ast.USub(), operand):
            operands = [operand]
            yield from (operator.sub, 0)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            operands = [left, right]
            yield _OPERATORS[type(op)]
        case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name.lower() in _FUNCTIONS:
            yield from [_FUNCTIONS[name.lower()]] * (len(operands) - 1)
        case _:
            raise ValueError("not arithmetic")
    for operand in operands:
        yield from _terms(operand)
