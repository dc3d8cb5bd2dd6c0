"""The symbols of one graph: where each gets its value at run time, and what is required of them."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from quantir.errors import ShapeError
from quantir.graph.op import Op, Value
from quantir.shape_library.dims import meet
from quantir.shape_library.symbolic import Extent, Size, at_most, symbol, symbols_in

Relation = Literal["eq", "ne", "sge"]
"""How a size must compare with zero."""

_LONGEST_SIZE = 120  # Characters. A longer expression gets a name, so that no graph can make them explode.


@dataclass(frozen=True)
class Origin:
    """Where a symbol gets its value at run time: an axis's size, or an element of an integer tensor."""

    value: Value
    kind: Literal["axis", "element"]
    position: int


class Body(NamedTuple):
    """A region of a branch or a loop, with the values that it is given and those that it gives."""

    region: Any
    arguments: Sequence[Value]
    results: Sequence[Value]


class Emitter:
    """Receives what a builder builds. This one keeps nothing, which is all that shape inference needs."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin | Extent] = {}

    def at(self, node: str) -> AbstractContextManager[Any]:
        """A context whose ops belong to the model's node of this name."""
        return nullcontext()

    def declare(self, value: Value, name: str) -> None:
        """Add an input to the graph, or to the region that is being built."""

    def declare_counter(self, value: Value) -> None:
        """Add the first input of a loop's region: the number of the iteration, of rank 0."""

    def emit(self, op: Op, operands: Sequence[Value], result: Value) -> None: ...

    def check(self, relation: Relation, size: Extent, problem: str) -> None: ...

    def new_region(self) -> AbstractContextManager[Any]:
        """A context that gives an empty region. What no branch or loop has taken is dropped at its end."""
        return nullcontext()

    def inside(self, region: Any) -> AbstractContextManager[Any]:
        """A context whose ops go to the end of `region`."""
        return nullcontext()

    def branch(self, condition: Value, arms: Sequence[Body], results: Sequence[Value]) -> None:
        """Run the first of two arms if `condition` holds, and else the second."""

    def loop(
        self, count: Extent | None, initial: Sequence[Value], test: Body, step: Body, results: Sequence[Value]
    ) -> None:
        """Run `step` at most `count` times, while `test` gives true. The first result is the counter."""


class Sizes:
    """With `checks`, what is required of sizes is checked at run time. Without, the caller vouches for it."""

    def __init__(self, emitter: Emitter, checks: bool) -> None:
        self.emitter, self.checks = emitter, checks
        self._abbreviations: dict[Size, Size] = {}
        self._checked: set[tuple[str, Extent]] = set()
        self._local: set[str] = set()
        self.iterations: tuple[Value, ...] = ()
        """The counters of the loops around what is being built, from the outermost."""

    def new_symbol(self, name: str, origin: Origin | Extent, *, signed: bool = False) -> Size:
        """A symbol with an unused name that is an identifier, and as close to `name` as that allows."""
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:60]
        name = stem = stem if stem.isidentifier() else f"size{stem}"
        origins = self.emitter.origins
        number = len(origins)
        while name in origins or name in ("size", "min", "max") or keyword.iskeyword(name):
            name, number = f"{stem}{number}", number + 1
        origins[name] = origin
        return symbol(name, signed=signed)

    def abbreviated(self, size: Extent, *, signed: bool = False) -> Extent:
        """`size`, or a new symbol for it if it is long or is a dimension made from a tensor's contents."""
        if not isinstance(size, Size):
            return size
        if len(str(size)) <= _LONGEST_SIZE and (signed or not any(s.signed for s in symbols_in(size))):
            return size
        if size not in self._abbreviations:
            self._abbreviations[size] = self.new_symbol("", size, signed=signed)
            if not signed:
                self.require_at_most(0, size, "a size is negative")
        return self._abbreviations[size]

    @contextmanager
    def inside(self, region: Any) -> Iterator[None]:
        """Build into `region`. What it checks is not known to hold after it, and its symbols end with it."""
        outer = dict(self._abbreviations), set(self._checked)
        first = len(self.emitter.origins)
        try:
            with self.emitter.inside(region):
                yield
        finally:
            self._abbreviations, self._checked = outer
            origins = self.emitter.origins
            self._local.update(itertools.islice(reversed(origins), len(origins) - first))

    def in_scope(self, size: Extent) -> bool:
        """Whether `size` has no symbol of a region that has ended."""
        return not any(each.name in self._local for each in symbols_in(size))

    @contextmanager
    def iterating(self, counter: Value) -> Iterator[None]:
        outer, self.iterations = self.iterations, (*self.iterations, counter)
        try:
            yield
        finally:
            self.iterations = outer

    # What must hold: refused now if provably false, and otherwise checked at run time unless provably true.

    def same(self, a: Extent, b: Extent, problem: str) -> Extent:
        """Require two sizes to be equal, and return the better description of them."""
        if a == b:
            return a
        self.require_zero(a - b, f"{problem}: {a} and {b}")
        better: Extent = meet(*sorted((a, b), key=lambda size: len(str(size))))
        return better

    def require_zero(self, size: Extent, problem: str) -> None:
        if size != 0 and (at_most(1, size) or at_most(size, -1)):
            raise ShapeError(problem)
        if size != 0 and self.checks:
            self.check("eq", size, problem)

    def require_at_most(self, a: Extent, b: Extent, problem: str) -> None:
        if at_most(b + 1, a):
            raise ShapeError(problem)
        if not at_most(a, b) and self.checks:
            self.check("sge", b - a, problem)

    def check(self, relation: Relation, size: Extent, problem: str) -> None:
        """Check it at run time, once."""
        if (relation, size) not in self._checked:
            self._checked.add((relation, size))
            self.emitter.check(relation, size, problem)
