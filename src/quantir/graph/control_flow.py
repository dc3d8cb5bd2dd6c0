"""Branches and loops over tensors. Their bodies are regions, which may use any value from outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeAlias

import numpy as np

from quantir.errors import ShapeError, UnsupportedError
from quantir.graph.builder import Builder
from quantir.graph.casts import cast
from quantir.graph.movement import concatenate, narrow, unsqueeze
from quantir.graph.op import Value
from quantir.graph.sizes import Body
from quantir.graph.views import Slice
from quantir.shape_library import show
from quantir.shape_library.symbolic import Extent, maximum

Step: TypeAlias = Callable[..., Sequence[Value]]
"""From the number of an iteration, as a size, and the carried values, to the next carried values."""

_Sizes: TypeAlias = "list[Extent | None]"
"""A shape, with None for each size that differs between branches or iterations."""

_DEEPEST_GUESS = 5
"""A loop inside this many others leaves all sizes open. A wrong guess builds all inner loops again."""


class MismatchError(UnsupportedError):
    """A value would have two ranks or two dtypes."""


def require(g: Builder, condition: Value, problem: str) -> None:
    """Fail unless the one element of `condition` is true."""
    g.require_zero(g.extents(cast(g, g.reshape(condition, ()), np.int64))[0] - 1, problem)


def branch(g: Builder, condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
    """The results of the first of two `arms` if `condition` holds, and else of the second.

    They have the sizes on which both agree. An arm that cannot work for the sizes that are known is an error
    only for a call that takes it.
    """
    condition = g.reshape(condition, ())
    if (known := condition.scalar()) is not None:
        return list(arms[not known]())
    with ExitStack() as regions:
        bodies = []
        for number, arm in enumerate(arms):
            region = regions.enter_context(g.emitter.new_region())
            try:
                with g.inside(region):
                    bodies.append(Body(region, (), arm()))
            except ShapeError as error:
                require(g, condition if number else ~condition, str(error))
                return list(arms[not number]())
        pairs = zip(*(body.results for body in bodies), strict=True)
        results = [g.unknown(a.dtype, _agreed(a.shape, a, b, "its branches give")) for a, b in pairs]
        with g.emitting(results):
            g.emitter.branch(condition, bodies, results)
    return results


def _agreed(sizes: Sequence[Extent | None], a: Value, b: Value, subject: str) -> _Sizes:
    """Those of `sizes` that `a` and `b` share."""
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        types = " and ".join(x.dtype.name + show(x.shape) for x in (a, b))
        raise MismatchError(f"{subject} {types}, but a value must have one rank and one dtype")
    return [size if m == n else None for size, m, n in zip(sizes, a.shape, b.shape, strict=True)]


def repeat(g: Builder, count: Extent, initial: Sequence[Value], step: Step) -> list[Value]:
    """`loop`, for a number of iterations."""
    return loop(g, initial, step, count=count)


def loop(
    g: Builder,
    initial: Sequence[Value],
    step: Step,
    *,
    count: Extent | None = None,
    condition: Callable[..., Value] | None = None,
) -> list[Value]:
    """The last carried values, after at most `count` steps, and once `condition` of them is false.

    Whatever `step` returns after the carried values is stacked along a new first axis, and follows them in
    the result. A carried value may change its sizes. `step` is then called again with those left open, so it
    must do nothing but build.
    """
    if count == 1 and condition is None:
        results = step(0, *initial)
        return [*results[: len(initial)], *(unsqueeze(g, row, [0]) for row in results[len(initial) :])]
    guesses = len(g.iterations) < _DEEPEST_GUESS
    shapes: list[_Sizes] = [[size if guesses else None for size in x.shape] for x in initial]
    while True:
        with g.emitter.new_region() as region:
            with g.inside(region):
                counter, *carried = arguments = _declare(g, initial, shapes)
                with g.iterating(counter):
                    following = list(step(g.size_in(counter), *carried))
            triples = zip(shapes, carried, following, strict=False)
            assumed, shapes = shapes, [_agreed(*triple, "one of its variables is") for triple in triples]
            if shapes == assumed:
                body = Body(region, arguments, following)
                return _close(g, initial, shapes, body, count, condition)


def _declare(g: Builder, values: Sequence[Value], shapes: Sequence[_Sizes]) -> list[Value]:
    """The arguments of one of a loop's regions: the counter, and a variable for each of `values`."""
    counter = g.unknown(np.int64, ())
    g.emitter.declare_counter(counter)
    return [counter, *(_variable(g, x, shape) for x, shape in zip(values, shapes, strict=True))]


def _variable(g: Builder, like: Value, shape: _Sizes) -> Value:
    variable = g.unknown(like.dtype, shape)
    g.emitter.declare(variable, "carried")
    return variable


class _Stack:
    """The variables that collect a row from each iteration.

    A row whose sizes only the iteration knows is appended flat, and its shape is carried along.
    """

    def __init__(self, g: Builder, row: Value) -> None:
        self._g, self._row = g, row
        self._is_flat = not all(map(g.in_scope, row.shape))
        first = (0,) if self._is_flat else (0, *row.shape)
        self.initial = [g.broadcast(g.constant(0, row.dtype), first)]
        self.shapes: list[_Sizes] = [[None, *first[1:]]]
        if self._is_flat:
            self.initial.append(g.holding([size if g.in_scope(size) else 0 for size in row.shape]))
            self.shapes.append([row.rank])

    def push(self, counter: Value, rows: Value, sizes: Value | None = None) -> list[Value]:
        g, row = self._g, self._row
        if sizes is None:
            return [concatenate(g, [rows, unsqueeze(g, row, [0])], 0)]
        for old, new in zip(g.extents(sizes), row.shape, strict=True):
            g.require_zero(g.size_in(counter) * (old - new), "a stacked output changes its shape")
        return [concatenate(g, [rows, g.reshape(row, [row.count])], 0), g.holding(row.shape)]

    def finish(self, trips: Extent, rows: Value, sizes: Value | None = None) -> Value:
        g = self._g
        if sizes is None:  # The slice takes everything, and tells later stages how much that is.
            return g.apply(Slice((trips, *rows.shape[1:]), (0,) * rows.rank, (1,) * rows.rank), rows)
        pairs = zip(self._row.shape, g.extents(sizes), strict=True)
        return g.reshape(rows, [trips, *(size if g.in_scope(size) else found for size, found in pairs)])


def _close(
    g: Builder,
    initial: Sequence[Value],
    shapes: Sequence[_Sizes],
    body: Body,
    count: Extent | None,
    condition: Callable[..., Value] | None,
) -> list[Value]:
    """Add the stacks and the test to a body whose carried values keep their `shapes`, and emit the loop."""
    own = len(initial)
    stacks = [_Stack(g, row) for row in body.results[own:]]
    arguments, following = list(body.arguments), list(body.results[:own])
    with g.inside(body.region):
        for stack in stacks:
            variables = [_variable(g, *pair) for pair in zip(stack.initial, stack.shapes, strict=True)]
            arguments += variables
            following += stack.push(arguments[0], *variables)
    initial = [*initial, *(x for stack in stacks for x in stack.initial)]
    shapes = [*shapes, *(shape for stack in stacks for shape in stack.shapes)]
    with g.emitter.new_region() as region:
        with g.inside(region):
            tested = _declare(g, initial, shapes)
            with g.iterating(tested[0]):
                flags = [g.reshape(condition(*tested[1 : own + 1]), ())] if condition else []
        counter = g.unknown(np.int64, ())
        last = [g.unknown(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        with g.emitting([counter, *last]):
            test, step = Body(region, tested, flags), Body(body.region, arguments, following)
            g.emitter.loop(count, initial, test, step, [counter, *last])
    trips = g.size_in(counter) if condition or count is None else g.abbreviated(maximum(count, 0))
    rest = iter(last[own:])
    return [*last[:own], *(stack.finish(trips, *(next(rest) for _ in stack.initial)) for stack in stacks)]


def row_of(g: Builder, x: Value, number: Extent, axis: int = 0) -> Value:
    """The elements at one position of an axis, which the caller knows to be there, without that axis."""
    row = narrow(g, x, axis, number, 1)
    return g.reshape(row, [size for i, size in enumerate(row.shape) if i != axis % x.rank])
