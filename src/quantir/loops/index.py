"""Index arithmetic: integer polynomials over loop variables, run-time sizes and floor divisions.

There is no remainder. `x % c` is written `x - c * (x // c)`, so that splitting an index into digits and
joining them again cancels by ordinary algebra. That is what makes a chain of reshapes cost nothing.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from quantir.loops.node import Interned, N, Node, find, rewrite

LARGEST_SIZE = 2**48
"""No dimension reaches this: it is more than a process can address."""

_LONG = 2**16
"""What cost models take a run-time size to be, if their usual guess is too short for even one window."""


class Atom(Node):
    """A factor of a term."""

    def bounds(self) -> tuple[Index, Index] | None:
        """The least and the greatest value, free of loop variables, if both are known."""
        return None


Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]


class Symbol(Atom):
    """A size that is known only at run time. Cost models may take it to be at most `limit`."""

    def __init__(self, name: str, limit: int | None = None) -> None:
        super().__init__()
        self.name, self.limit = name, limit
        self.quotients: list[Quotient] = []

    def bounds(self) -> tuple[Index, Index]:
        return index(self), index(self)

    def __repr__(self) -> str:
        return self.name


class Var(Atom):
    """A loop variable, which counts from 0 up to `size`."""

    def __init__(self, size: Index | int) -> None:
        super().__init__()
        self.size = index(size)
        self.vars = frozenset([self])

    def bounds(self) -> tuple[Index, Index]:
        return ZERO, self.size - 1

    def __repr__(self) -> str:
        return f"i{self.serial}"


class Quotient(Atom, metaclass=Interned):
    """The floor of `dividend / divisor`, for a positive divisor. Build one with `//`."""

    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__(dividend, divisor)
        self.dividend, self.divisor = dividend, divisor
        # Terms are ordered by age. If this could die and be made again, the garbage collector would set that.
        for symbol in () if self.vars else find(Symbol, self):
            symbol.quotients.append(self)

    def rebuild(self, parts: Sequence[Index]) -> Index:
        return parts[0] // parts[1]

    def bounds(self) -> tuple[Index, Index] | None:
        if not self.vars:
            return index(self), index(self)
        if self.divisor.vars or (known := self.dividend.bounds) is None:
            return None
        return known[0] // self.divisor, known[1] // self.divisor

    def text(self, name: Callable[[Any], str] = repr) -> str:
        sides = (name(side) for side in (self.dividend, self.divisor))
        return f"({'//'.join(side if side.isalnum() else f'({side})' for side in sides)})"

    __repr__ = text


class Index(Node, metaclass=Interned):
    """A sum of monomials with integer coefficients. Build one with `index` and the operators."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        super().__init__(*{atom: None for monomial, _ in terms for atom in monomial})
        self.terms = terms
        self.offset = terms[0][1] if terms and not terms[0][0] else 0
        self.static: int | None = None if self.parts else self.offset

    def rebuild(self, parts: Sequence[Any]) -> Index:
        new = {old: part for old, part in zip(self.parts, parts, strict=True) if part is not old}
        terms: list[Term] = []
        for monomial, factor in self.terms:
            expansion: Sequence[Term] = [(tuple([atom for atom in monomial if atom not in new]), factor)]
            for atom in monomial:
                if atom in new:
                    expansion = _multiply(expansion, index(new[atom]).terms)
            terms += expansion
        return _collect(terms)

    @property
    def atom(self) -> Atom | None:
        """The atom that this index consists of, if it is no more than that."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    def __add__(self, other: Indexable) -> Index:
        other = index(other)
        if other.static is None:
            return other if self is ZERO else _collect(self.terms + other.terms)
        return self._shifted(other.static)

    def __sub__(self, other: Indexable) -> Index:
        other = index(other)
        if other.static is None:
            return _collect([*self.terms, *[(monomial, -factor) for monomial, factor in other.terms]])
        return self._shifted(-other.static)

    def __mul__(self, other: Indexable) -> Index:
        other = index(other)
        if other.static is not None:
            return self._scaled(other.static)
        return _collect(_multiply(self.terms, other.terms)) if self.parts else other._scaled(self.offset)

    # Most arithmetic is with a number. That keeps the order of the terms, so they need no collecting.

    def _shifted(self, number: int) -> Index:
        offset, rest = self.offset + number, self.terms[bool(self.offset) :]
        if not rest or not number:
            return self if rest else _number(offset)
        return Index((((), offset), *rest) if offset else rest)

    def _scaled(self, number: int) -> Index:
        if number in (0, 1):
            return self if number else ZERO
        if self.static is not None:
            return _number(self.static * number)
        return Index(tuple([(monomial, factor * number) for monomial, factor in self.terms]))

    def __floordiv__(self, other: Indexable) -> Index:
        return _floor_divide(self, index(other))

    def __mod__(self, other: Indexable) -> Index:
        return self - self // other * other

    def ceil_div(self, other: Indexable) -> Index:
        return (self + other - 1) // other

    def split(self, var: Var) -> tuple[Index, Index]:
        """The terms that are free of `var`, and the others."""
        moving = tuple([term for term in self.terms if any(var in atom.vars for atom in term[0])])
        return Index(tuple([term for term in self.terms if term not in moving])), Index(moving)

    def stride(self, var: Var) -> Index | None:
        """How far one step of `var` moves this index, if that is the same everywhere."""
        if var not in self.vars:
            return ZERO
        if all(atom is var or var not in atom.vars for atom in self.parts):  # The usual case, done quickly.
            terms = [term for term in self.terms if var in term[0]]
            if len(terms) == 1 and len(terms[0][0]) == 1:
                return index(terms[0][1])
        moving = self.split(var)[1]
        step = substitute(moving, {var: ONE})
        return step if not step.vars and step * var is moving else None

    @cached_property
    def bounds(self) -> tuple[Index, Index] | None:
        """The least and the greatest value over all loop variables, in terms of run-time sizes."""
        if not self.vars and all(isinstance(atom, Symbol) for atom in self.parts):
            return self, self
        if (remainder := self._find_remainder()) is not None:
            rest, greatest = remainder
            return rest.bounds and (rest.bounds[0], rest.bounds[1] + greatest)
        low = high = ZERO
        for monomial, factor in self.terms:
            known = [bounds for atom in monomial if (bounds := atom.bounds())]
            if len(known) < len(monomial):
                return None
            if len(known) > 1 and not all(is_nonnegative(least) for least, _ in known):
                return None
            ends = [product(ends[side] for ends in known) * factor for side in (0, 1)]
            low, high = low + ends[factor < 0], high + ends[factor > 0]
        return low, high

    def _find_remainder(self) -> tuple[Index, Index] | None:
        """Read this index as `rest + k * (x % c)`, and give `rest` and the other part's maximum."""
        for monomial, factor in self.terms:
            for atom in monomial:
                if isinstance(atom, Quotient) and factor < 0:
                    multiple, left = _divide_terms(_collect([(monomial, -factor)]), atom.divisor * atom)
                    rest = self - multiple * (atom.dividend - atom.divisor * atom)
                    simpler = len(rest.terms) <= len(self.terms) - 1 - len(atom.dividend.terms)
                    if left is ZERO and simpler and not multiple.vars and is_nonnegative(multiple):
                        return rest, multiple * (atom.divisor - 1)
        return None

    def estimate(self, unknown: int = 64) -> int:
        """A plausible value for cost models, which take each run-time size to be `unknown`."""
        if self.static is not None:
            return self.static
        guess = rewrite(self, lambda node: index(unknown) if isinstance(node, Symbol) else None)
        if (guess.static or 0) < 0 and 1 < unknown < _LONG:
            return self.estimate(_LONG)
        return max(guess.static or unknown, 1)

    def text(self, name: Callable[[Any], str] = repr) -> str:
        """The largest strides come first, and the number last. `name` spells an atom."""
        text = ""
        for monomial, factor in sorted(self.terms, key=lambda term: (-len(term[0]), -abs(term[1]))):
            number = [str(abs(factor))] if abs(factor) != 1 or not monomial else []
            text += (" - " if factor < 0 else " + ") + "*".join([*number, *map(name, monomial)])
        return text[1:].removeprefix("+ ").replace("- ", "-", text.startswith(" -")) or "0"

    __repr__ = text


Indexable = Index | Atom | int


_serial = operator.attrgetter("serial")


def _multiply(first: Iterable[Term], second: Sequence[Term]) -> list[Term]:
    return [
        (tuple(sorted(left + right, key=_serial)) if left and right else left + right, a * b)
        for left, a in first
        for right, b in second
    ]


def _collect(terms: Iterable[Term]) -> Index:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (len(term[0]), *map(_serial, term[0])))
    return Index(tuple(kept))


def index(value: Indexable) -> Index:
    if type(value) is Index:
        return value
    if isinstance(value, Atom):
        return ZERO if type(value) is Var and value.size is ONE else Index((((value,), 1),))
    return _number(value)


@lru_cache(maxsize=4096)
def _number(value: int) -> Index:
    return Index((((), int(value)),) if value else ())


ZERO, ONE = index(0), index(1)


def total(values: Iterable[Indexable]) -> Index:
    return _collect(term for value in values for term in index(value).terms)


def product(values: Iterable[Indexable]) -> Index:
    result = ONE
    for value in values:
        result = index(value) if result is ONE else result * value
    return result


def extent(variables: Iterable[Var]) -> Index:
    """How many iterations the loops over `variables` make together."""
    return product(var.size for var in variables)


def substitute(root: N, values: Mapping[Var, Indexable]) -> N:
    changed = {var: new for var in values if var in root.vars and (new := index(values[var])).atom is not var}
    variables = frozenset(changed)
    return rewrite(root, lambda node: node if variables.isdisjoint(node.vars) else changed.get(node))


def linearize(digits: Sequence[Indexable], sizes: Sequence[Index]) -> Index:
    """The position of `digits` in a row-major array of `sizes`."""
    terms: list[Term] = []
    for digit, size in zip(digits, sizes, strict=True):
        terms = [*_multiply(terms, size.terms), *index(digit).terms]
    return _collect(terms)


def delinearize(position: Indexable, sizes: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `linearize`, for a position that is in range."""
    digits = [ZERO] * len(sizes)
    wide = [axis for axis, size in enumerate(sizes) if size is not ONE]
    rest = index(position)
    for axis in reversed(wide):
        digits[axis], rest = (rest, ZERO) if axis == wide[0] else (rest % sizes[axis], rest // sizes[axis])
    return tuple(digits)


def flatten(variables: Sequence[Var]) -> Index:
    """The iteration number of the loops over `variables`."""
    return linearize(variables, [var.size for var in variables])


def unflatten(position: Indexable, variables: Sequence[Var]) -> dict[Var, Index]:
    """The values of `variables` in iteration number `position`."""
    return dict(zip(variables, delinearize(position, [var.size for var in variables]), strict=True))


def each_value(variables: Sequence[Var]) -> Iterator[dict[Var, int]]:
    """Every iteration of loops of static size."""
    for values in itertools.product(*(range(var.size.estimate()) for var in variables)):
        yield dict(zip(variables, values, strict=True))


def is_nonnegative(value: Index) -> bool:
    """Whether `value >= 0` can be proved."""
    if value.static is not None:
        return value.static >= 0
    if value.bounds is None:
        return False
    least = value.bounds[0]
    worst = 0
    for monomial, factor in least.terms:
        if any(isinstance(atom, Quotient) and not is_nonnegative(atom.dividend) for atom in monomial):
            return False
        worst += min(factor * LARGEST_SIZE ** len(monomial), 0) if monomial else factor
    return worst >= 0


def is_within(value: Index, size: Indexable) -> bool:
    """Whether `0 <= value < size` can be proved."""
    return is_nonnegative(value) and is_nonnegative(index(size) - value - 1)


def _divide_terms(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """The multiple of `divisor` that the terms of `dividend` spell out, and the rest."""
    lead, lead_factor = divisor.terms[-1]
    if not lead:
        whole = [(x, factor // lead_factor) for x, factor in dividend.terms if factor % lead_factor == 0]
        return Index(tuple(whole)), Index(tuple([term for term in dividend.terms if term[1] % lead_factor]))
    multiple, rest = ZERO, dividend
    for monomial, factor in reversed(dividend.terms):
        others = Counter(monomial)
        others.subtract(lead)
        if factor % lead_factor == 0 and min(others.values(), default=0) >= 0:
            term = _collect([(tuple(others.elements()), factor // lead_factor)])
            if len((smaller := rest - term * divisor).terms) < len(rest.terms):
                multiple, rest = multiple + term, smaller
    return multiple, rest


def _floor_divide(dividend: Index, divisor: Index) -> Index:
    if divisor in (ONE, ZERO):  # A zero divisor is the size of an empty tensor, which nobody reads.
        return dividend * divisor
    if dividend.static is not None and divisor.static is not None:
        return index(dividend.static // divisor.static)
    whole, rest = _divide_terms(dividend, divisor)
    if divisor.static is not None:
        whole, rest = whole + rest.offset // divisor.static, rest - rest.offset + rest.offset % divisor.static
    if is_within(rest, divisor):
        return whole
    if rest.static == -1:
        return whole - 1
    if isinstance(inner := rest.atom, Quotient):
        return whole + inner.dividend // (inner.divisor * divisor)
    # With 0 <= low < g, (g*high + low) // (g*d) is high // d. So a vector's lanes agree on a quotient.
    common = math.gcd(*(factor for _, factor in divisor.terms))
    for step in sorted({math.gcd(common, factor) for _, factor in rest.terms} - {1}, reverse=True):
        high, low = _divide_terms(rest, index(step))
        if is_within(low, step):
            return whole + high // _divide_terms(divisor, index(step))[0]
    return whole + Quotient(rest, divisor)
