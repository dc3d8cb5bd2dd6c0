"""Checking a call's shapes against the symbolic ones that the model was compiled for."""

from __future__ import annotations

import ast
import bisect
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from quantir.errors import InputError
from quantir.runtime.signature import Signature, TensorSpec

Shape = tuple[int, ...]

_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": min, "max": max}
_LONGEST_FORMULA = 400  # Characters. It also bounds how deeply a formula nests.
_LARGEST_SIZE = 2**48


@dataclass(frozen=True)
class Formula:
    """A dimension's size as a function of symbols."""

    symbols: frozenset[str]
    evaluate: Callable[[Mapping[str, int]], int]


def dimension_formula(signature: Signature, text: str) -> Formula:
    """Text that has a range of its own or is not arithmetic, such as "batch size", names one symbol."""
    return _symbol(text) if text in signature.ranges else _parse(text)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Formula:
    if len(text) <= _LONGEST_FORMULA:
        with contextlib.suppress(SyntaxError, ValueError):
            return _formula(ast.parse(text, mode="eval").body)
    return _symbol(text)


def _symbol(name: str) -> Formula:
    return Formula(frozenset([name]), operator.itemgetter(name))


def _apply(function: Callable[..., int], operands: Sequence[ast.expr]) -> Formula:
    parts = [_formula(operand) for operand in operands]
    symbols = frozenset(symbol for part in parts for symbol in part.symbols)
    return Formula(symbols, lambda sizes: function(*(part.evaluate(sizes) for part in parts)))


def _formula(node: ast.expr) -> Formula:
    match node:
        case ast.Name(name):
            return _symbol(name)
        case ast.Constant(int(number)):
            return _apply(lambda: number, [])
        case ast.UnaryOp(ast.USub(), operand):
            return _apply(operator.neg, [operand])
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], [left, right])
        case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name.lower() in _FUNCTIONS:
            return _apply(_FUNCTIONS[name.lower()], operands)
    raise ValueError("not arithmetic")


@dataclass(frozen=True)
class _Axis:
    """A symbolic axis of an input, and its size in this call."""

    input: TensorSpec
    index: int
    size: int
    formula: Formula

    def __str__(self) -> str:
        return f"axis {self.index} of `{self.input.name}`"


def check_shapes(signature: Signature, shapes: Sequence[Shape]) -> None:
    """Raise `InputError` unless some values of the symbols, within their ranges, give these input shapes."""
    pending = list(_symbolic_axes(signature, shapes))
    sizes: dict[str, int] = {}
    origins: dict[str, _Axis] = {}
    while pending:
        # A bare symbol comes before a formula, which may give one size for several of the symbol's values.
        axis = min(pending, key=lambda a: (len(a.formula.symbols - sizes.keys()), not _is_bare(a)))
        pending.remove(axis)
        unknown = axis.formula.symbols - sizes.keys()
        if len(unknown) > 1:
            continue  # Such as "past + new", with neither given anywhere else: any size will do.
        for symbol in unknown:
            sizes[symbol], origins[symbol] = _solve(axis, symbol, sizes), axis
            _check_range(signature, symbol, sizes[symbol], axis)
        if _evaluate(axis, sizes) != axis.size:
            known = sorted(axis.formula.symbols - unknown)
            facts = " and ".join(f"{name} is {sizes[name]} (from {origins[name]})" for name in known)
            raise InputError(
                f"The size of {axis} is {axis.size}, but it must be {axis.input.shape[axis.index]}, "
                f"where {facts or f'{min(unknown, default=axis.size)} is a whole number'}."
            )


def _symbolic_axes(signature: Signature, shapes: Sequence[Shape]) -> Iterator[_Axis]:
    # A language model's cache is dozens of inputs of one shape, which changes on every call.
    distinct: dict[object, tuple[TensorSpec, Shape]] = {}
    for spec, shape in zip(signature.inputs, shapes, strict=True):
        distinct.setdefault((spec.shape, shape), (spec, shape))
    for spec, shape in distinct.values():
        if len(shape) != len(spec.shape) or any(
            isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, shape, strict=True)
        ):
            raise InputError(
                f"Input `{spec.name}` has shape {list(shape)}, but the model was compiled for {spec}. "
                "To let a size vary, compile with `dynamic_shapes`, or from a file without example inputs."
            )
        for index, dim in enumerate(spec.shape):
            if isinstance(dim, str):
                yield _Axis(spec, index, shape[index], dimension_formula(signature, dim))


def _is_bare(axis: _Axis) -> bool:
    return axis.formula.symbols == {axis.input.shape[axis.index]}


def _evaluate(axis: _Axis, sizes: Mapping[str, int]) -> int:
    try:
        return axis.formula.evaluate(sizes)
    except ZeroDivisionError:
        return -1


def _solve(axis: _Axis, symbol: str, sizes: Mapping[str, int]) -> int:
    """The value of `symbol` that comes nearest to giving the axis its size, for a monotonic formula."""
    if _is_bare(axis):
        return axis.size

    def size_at(value: int) -> int:
        return _evaluate(axis, {**sizes, symbol: value})

    sign = 1 if size_at(_LARGEST_SIZE) >= size_at(1) else -1
    return bisect.bisect_left(range(_LARGEST_SIZE), sign * axis.size, key=lambda value: sign * size_at(value))


def _check_range(signature: Signature, symbol: str, value: int, axis: _Axis) -> None:
    low, high = signature.ranges.get(symbol, (0, None))
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise InputError(
            f"The size of {axis} is {axis.size}, which makes {symbol} {value}. "
            f"The model was compiled for {symbol} {allowed}."
        )
