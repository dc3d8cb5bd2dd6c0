"""If, Loop and Scan. A sequence crosses a branch or an iteration as the vectors that it is packed in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.frontend.dimensions import TRY_FIXED_SIZES
from quantir.frontend.onnx.ops.sequences import packed
from quantir.graph import Value, control_flow
from quantir.graph.control_flow import MismatchError, row_of
from quantir.graph.movement import move_axis, reverse
from quantir.graph.sequences import Packed
from quantir.shape_library.symbolic import Extent

_ENDLESS = 2**62
"""Exporters write a while loop as a Loop with the largest trip count."""

Item = Value | Packed


def _items(g: OnnxBuilder, values: Sequence[Any]) -> list[Item]:
    if not all(isinstance(each, Value | Packed | list) for each in values):
        raise UnsupportedError("only tensors and sequences can leave a branch or be carried by a loop")
    return [each if isinstance(each, Value) else packed(g, each) for each in values]


def _flattened(items: Sequence[Item]) -> list[Value]:
    return [x for item in items for x in (item.vectors if isinstance(item, Packed) else [item])]


def _rebuilt(like: Sequence[Item], values: Sequence[Value]) -> list[Item]:
    """The inverse of `_flattened`. Any values that are left over follow."""
    rest = iter(values)
    items = [
        replace(item, data=next(rest), shapes=next(rest), ends=next(rest))
        if isinstance(item, Packed)
        else next(rest)
        for item in like
    ]
    return [*items, *rest]


def _joined(g: OnnxBuilder, items: Sequence[Item], *others: Sequence[Item]) -> list[Item]:
    """`items`, in which each sequence knows only what also holds for its counterparts."""
    joined: list[Item] = []
    for item, *counterparts in zip(items, *others, strict=False):
        sequences = [each for each in counterparts if isinstance(each, Packed)]
        if len(sequences) != (len(others) if isinstance(item, Packed) else 0):
            raise InvalidModelError("one of its values is both a tensor and a sequence")
        joined.append(item.joined(g, *sequences) if isinstance(item, Packed) else item)
    return joined


def _if(g: OnnxBuilder, call: Call) -> list[Any]:
    graphs, condition = [call.need("then_branch"), call.need("else_branch")], g.reshape(call[0], ())
    if (known := condition.scalar()) is not None:
        return list(graphs[not known]())
    given: dict[int, list[Item]] = {}

    def arm(number: int) -> list[Value]:
        given[number] = _items(g, graphs[number]())
        return _flattened(given[number])

    try:
        results = control_flow.branch(g, condition, *(functools.partial(arm, number) for number in (0, 1)))
    except MismatchError as error:
        # PyTorch exports `squeeze(axis)` so, where it does not know that the axis has size 1.
        ranks = [sum(x.rank for x in _flattened(given.get(number, ()))) for number in (0, 1)]
        if len(given) < 2 or ranks[0] == ranks[1]:
            raise
        taken = ranks.index(min(ranks))
        name = ("then_branch", "else_branch")[taken]
        problem = f"{error}. So only its {name} is compiled, and this call needs the other. {TRY_FIXED_SIZES}"
        control_flow.require(g, ~condition if taken else condition, problem)
        return list(graphs[taken]())
    return _rebuilt(_joined(g, *given.values()), results)


def _iterate(
    g: OnnxBuilder, initial: Sequence[Item], step: Callable[..., Sequence[Any]], **limits: Any
) -> list[Item]:
    """`control_flow.loop`, which may also carry sequences."""
    marks = [frozenset([object()]) for _ in initial]
    inside = [
        replace(item, loops=item.loops | mark) if isinstance(item, Packed) else item
        for item, mark in zip(initial, marks, strict=True)
    ]
    following: list[Item] = []

    def flat_step(number: Extent, *values: Value) -> list[Value]:
        following[:] = _items(g, step(number, *_rebuilt(inside, values)))
        if len(following) < len(initial) or any(isinstance(row, Packed) for row in following[len(initial) :]):
            raise InvalidModelError("its body must give each carried value, and after them only tensors")
        _joined(g, inside, following)
        return _flattened(following)

    if any(isinstance(item, Packed) and item.rank is None for item in initial):
        with g.emitter.new_region() as trial, g.inside(trial):  # Only to learn the ranks of the tensors.
            control_flow.loop(g, _flattened(initial), flat_step, **limits)
        inside = _joined(g, inside, following)
    results = control_flow.loop(g, _flattened(initial), flat_step, **limits)
    last = [
        replace(item, loops=item.loops - mark) if isinstance(item, Packed) else item
        for item, mark in zip(_joined(g, initial, following), marks, strict=True)
    ]
    return _rebuilt(last, results)


def _loop(g: OnnxBuilder, call: Call) -> list[Item]:
    """As in ONNX Runtime and `onnx.reference`, the body's condition counts even if the node is given none."""
    body, trips, first = call.need("body"), call.optional(0), call.optional(1)
    count = None if trips is None else g.extents(g.reshape(trips, ()))[0]
    if isinstance(count, int) and count >= _ENDLESS:
        count = None
    true = g.constant(True)
    initial = _items(g, [call.operand(index) for index in range(2, len(call.inputs))])

    flags = [true if first is None else g.reshape(first, ()), true]  # The first, and what the body gives.

    def step(number: Extent, _: Value, *carried: Item) -> list[Any]:
        flags[1], *results = body(g.holding(number), true, *carried)
        return [g.reshape(flags[1], ()), *results]

    results = _iterate(g, [flags[0], *initial], step, count=count, condition=lambda more, *_: more)
    if count is None and all(flag.scalar() for flag in flags):
        raise InvalidModelError("it never ends: it has no trip count, and its condition is always true")
    return results[1:]


def _scan_rows(
    g: OnnxBuilder, body: Callable[..., Sequence[Any]], states: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    length = functools.reduce(
        lambda a, b: g.same(a, b, "its scan inputs differ in length"), (x.shape[0] for x in inputs)
    )

    def step(number: Extent, *carried: Value) -> Sequence[Value]:
        return body(*carried, *(row_of(g, x, number) for x in inputs))

    return control_flow.repeat(g, length, states, step)


def _scan(g: OnnxBuilder, call: Call) -> list[Value]:
    """Before opset 9 every tensor has a batch axis first, and an input with the lengths comes before them."""
    is_batched, count = call.opset < 9, call.need("num_scan_inputs")
    values = [call[index] for index in range(is_batched, len(call.inputs))]
    own = len(values) - count
    if not 0 < count <= len(values):
        raise InvalidModelError(f"its num_scan_inputs is {count}, but it has {len(values)} inputs")

    def along(prefix: str, tensors: Sequence[Value]) -> Any:
        directions = call.get(
            "directions" if is_batched and prefix == "input" else f"scan_{prefix}_directions"
        )
        axes = call.get(f"scan_{prefix}_axes")
        return zip(tensors, axes or [0] * len(tensors), directions or [0] * len(tensors), strict=True)

    def run(*tensors: Value) -> list[Value]:
        inputs = [
            reverse(g, move_axis(g, x, axis, 0), [0] * backwards)
            for x, axis, backwards in along("input", tensors[own:])
        ]
        results = _scan_rows(g, call.need("body"), tensors[:own], inputs)
        stacks = [
            move_axis(g, reverse(g, x, [0] * backwards), 0, axis)
            for x, axis, backwards in along("output", results[own:])
        ]
        return [*results[:own], *stacks]

    return _scan_rows(g, run, [], values) if is_batched else run(*values)


OPERATORS: dict[str, Operator] = {"If": _if, "Loop": _loop, "Scan": _scan}
