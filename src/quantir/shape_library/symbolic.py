"""Sizes that are known only as expressions of symbols, such as `batch*seq` or `(height + 1)//2`.

A `Size` is a polynomial with integer coefficients over symbols, floor divisions, minima and maxima. It is
kept in one canonical form, so `==` proves two sizes equal; `!=` proves nothing. Whatever simplifies to a
number is a plain `int`, so code that does arithmetic on sizes need not care which kind it holds.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, TypeAlias

Extent: TypeAlias = "int | Size"
Extents: TypeAlias = "tuple[Extent, ...]"

_MOST_CASE_SPLITS = 4  # Each minimum or maximum that `bounds` looks into doubles its work.


@dataclass(frozen=True)
class Symbol:
    """An unknown integer. It is not negative unless it is `signed`."""

    name: str
    signed: bool = False

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Apply:
    """A function of sizes that a polynomial cannot express."""

    function: Literal["//", "min", "max"]
    arguments: Extents

    def __str__(self) -> str:
        if self.function != "//":
            return f"{self.function}({', '.join(map(str, self.arguments))})"
        return "//".join(
            str(a) if str(a).isalnum() or str(a).isidentifier() else f"({a})" for a in self.arguments
        )


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True)
class Size:
    """A sum of `coefficient * atom * atom...` terms, highest degree first. Build one from `symbol`."""

    terms: tuple[tuple[Monomial, int], ...]

    @property
    def atom(self) -> Atom | None:
        """The atom that this size consists of, if it is no more than that."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    def __add__(self, other: Extent) -> Extent:
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _polynomial(total)

    def __mul__(self, other: Extent) -> Extent:
        product: Counter[Monomial] = Counter()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                product[tuple(sorted(left + right, key=str))] += a * b
        return _polynomial(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_divide(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - self // other * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - other // self * self

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
            factors = [f"({a})" if _is(a, "//") and not alone else str(a) for a in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.insert(0, str(abs(coefficient)))
            sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
            text += sign + "*".join(factors)
        return text


def symbol(name: str, *, signed: bool = False) -> Size:
    return _of(Symbol(name, signed))


def symbols_in(size: Extent) -> Iterator[Symbol]:
    for monomial in _terms(size):
        for atom in monomial:
            if isinstance(atom, Symbol):
                yield atom
            else:
                for argument in atom.arguments:
                    yield from symbols_in(argument)


def product(sizes: Extents | list[Extent]) -> Extent:
    result: Extent = 1
    for size in sizes:
        result = result * size
    return result


def minimum(*sizes: Extent) -> Extent:
    return _extremum("min", sizes)


def maximum(*sizes: Extent) -> Extent:
    return _extremum("max", sizes)


def at_most(a: Extent, b: Extent) -> bool:
    """Whether `a <= b` is proven for all values of the symbols."""
    return bounds(b - a)[0] >= 0


def bounds(size: Extent) -> tuple[float, float]:
    """Numbers, perhaps infinite, that the size lies between."""
    return _bounds(size, _MOST_CASE_SPLITS)


def exact_quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None
    leading, leading_coefficient = next(iter(_terms(divisor).items()))
    quotient: Extent = 0
    while dividend != 0:
        monomial, coefficient = next(iter(_terms(dividend).items()))
        if coefficient % leading_coefficient or Counter(leading) - Counter(monomial):
            return None
        factors = tuple((Counter(monomial) - Counter(leading)).elements())
        term = _polynomial({factors: coefficient // leading_coefficient})
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _of(atom: Atom) -> Size:
    return Size((((atom,), 1),))


def _is(atom: Atom | None, function: str) -> bool:
    return isinstance(atom, Apply) and atom.function == function


def _terms(size: Extent) -> dict[Monomial, int]:
    return dict(size.terms) if isinstance(size, Size) else {(): int(size)}


def _polynomial(terms: Mapping[Monomial, int]) -> Extent:
    kept = sorted(((m, c) for m, c in terms.items() if c), key=lambda t: (-len(t[0]), [str(a) for a in t[0]]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return Size(tuple(kept))


def _floor_divide(dividend: Extent, divisor: Extent) -> Extent:
    if (quotient := exact_quotient(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Size):
        return _of(Apply("//", (dividend, divisor)))
    if divisor < 0:
        return -dividend // -divisor
    # (d*whole + rest)//d = whole + rest//d, where every coefficient of rest is in [0, d).
    whole = _polynomial({m: c // divisor for m, c in _terms(dividend).items()})
    rest = _terms(dividend - whole * divisor)
    offset = rest.pop((), 0)
    if not rest:
        return whole
    common = math.gcd(divisor, *rest.values())
    varying = _polynomial({m: c // common for m, c in rest.items()})
    offset, divisor = offset // common, divisor // common
    inner = varying.atom if isinstance(varying, Size) else None
    if isinstance(inner, Apply) and inner.function == "//" and isinstance(inner.arguments[1], int):
        numerator, first = inner.arguments  # (n//a + c)//b = (n + c*a)//(a*b)
        return whole + (numerator + offset * first) // (first * divisor)
    return whole + _of(Apply("//", (varying + offset, divisor)))


def _extremum(function: Literal["min", "max"], sizes: Extents) -> Extent:
    def beats(a: Extent, b: Extent) -> bool:
        return at_most(a, b) if function == "min" else at_most(b, a)

    kept: list[Extent] = []
    for size in sizes:
        atom = size.atom if isinstance(size, Size) else None
        for candidate in atom.arguments if isinstance(atom, Apply) and atom.function == function else (size,):
            if not any(beats(other, candidate) for other in kept):
                kept = [other for other in kept if not beats(candidate, other)] + [candidate]
    kept.sort(key=lambda size: (isinstance(size, int), str(size)))
    return kept[0] if len(kept) == 1 else _of(Apply(function, tuple(kept)))


@lru_cache(maxsize=4096)
def _bounds(size: Extent, splits: int) -> tuple[float, float]:
    """Interval arithmetic. It splits on a lone minimum or maximum, to see that `n - min(n, 9) >= 0`."""
    low: float = 0
    high: float = 0
    for monomial, coefficient in _terms(size).items():
        atom = monomial[0] if len(monomial) == 1 else None
        if splits and isinstance(atom, Apply) and atom.function != "//":
            rest = size - _of(atom) * coefficient
            cases = [_bounds(rest + a * coefficient, splits - 1) for a in atom.arguments]
            pick = min if (atom.function == "min") == (coefficient > 0) else max
            return pick(case[0] for case in cases), pick(case[1] for case in cases)
        interval: tuple[float, float] = (coefficient, coefficient)
        for factor in monomial:
            corners = [a * b if a and b else 0 for a in interval for b in _atom_bounds(factor)]
            interval = min(corners), max(corners)
        low, high = low + interval[0], high + interval[1]
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return (-math.inf if atom.signed else 0), math.inf
    lows, highs = zip(*map(bounds, atom.arguments), strict=True)
    if atom.function == "//":
        return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)
    pick = min if atom.function == "min" else max
    return pick(lows), pick(highs)
