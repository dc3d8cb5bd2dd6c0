"""Einsum, as one batched matrix product for each operand after the first."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from quantir.errors import InvalidModelError, ShapeError
from quantir.frontend.calls import Call, OnnxBuilder, Operator
from quantir.graph import Value
from quantir.graph.contractions import matmul
from quantir.graph.movement import along, transpose
from quantir.graph.reductions import reduce
from quantir.shape_library.symbolic import product

Term = tuple[Value, list[str]]
"""A tensor and the label of each of its axes."""


def _labels(subscripts: str, rank: int) -> list[str]:
    """The axes that an ellipsis covers are labelled ".0", ".1" and so on, from the right."""
    before, dots, after = subscripts.partition("...")
    covered = rank - len(before + after)
    if covered < 0 or (covered and not dots):
        raise ShapeError(f"the subscripts {subscripts!r} do not fit rank {rank}")
    return [*before, *(f".{i}" for i in reversed(range(covered))), *after]


def _keep(g: OnnxBuilder, term: Term, wanted: Collection[str]) -> Term:
    """Take the diagonal where a label repeats, and sum over the labels that are not wanted."""
    x, labels = term
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            positions = g.iota(g.same(x.shape[first], x.shape[axis], f"the axes {label!r} differ"))
            x = g.where(g.map("equal", *(along(g, positions, i, x.rank) for i in (first, axis))), x, 0)
    kept = [axis for axis, label in enumerate(labels) if label in wanted and labels.index(label) == axis]
    total = reduce(g, "add", x, [i for i in range(x.rank) if i not in kept], keep=False)
    return total, [labels[i] for i in kept]


def _contract(g: OnnxBuilder, left: Term, right: Term, wanted: Collection[str]) -> Term:
    left, right = _keep(g, left, {*wanted, *right[1]}), _keep(g, right, {*wanted, *left[1]})
    sizes = {label: size for x, labels in (left, right) for label, size in zip(labels, x.shape, strict=True)}
    shared = [label for label in left[1] if label in right[1]]
    for label in shared:
        (sizes[label],) = g.common_shape((left[0].shape[left[1].index(label)],), (sizes[label],))
    batch = [label for label in shared if label in wanted]
    summed = [label for label in shared if label not in wanted]
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))

    def matrices(term: Term, *groups: list[str]) -> Value:
        order = [*batch, *groups[0], *groups[1]]
        x = transpose(g, term[0], [term[1].index(label) for label in order])
        x = g.broadcast(x, [sizes[label] for label in order])
        merged = [product([sizes[label] for label in group]) for group in groups]
        return g.reshape(x, [*x.shape[: len(batch)], *merged])

    labels = [*batch, *rows, *columns]
    result = matmul(g, matrices(left, rows, summed), matrices(right, summed, columns))
    return g.reshape(result, [sizes[label] for label in labels]), labels


def _einsum(g: OnnxBuilder, call: Call) -> Value:
    equation, subscripts = call.need("equation").replace(" ", ""), r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
    inputs, arrow, output = equation.partition("->")
    parts = inputs.split(",")
    if len(parts) != len(call.inputs) or not all(re.fullmatch(subscripts, part) for part in (*parts, output)):
        raise InvalidModelError(f"{equation!r} is not an equation for {len(call.inputs)} operands")
    terms = [(call[i], _labels(part, call[i].rank)) for i, part in enumerate(parts)]
    uses = Counter(label for _, labels in terms for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label in uses if uses[label] == 1 and label.isalpha()))
    covered = sum(not label.isalpha() for label in uses) if "..." in output else 0
    wanted = _labels(output, len(output.replace("...", "")) + covered)
    result = terms[0]
    for index, term in enumerate(terms[1:], 2):
        result = _contract(
            g, result, term, {*wanted, *(label for _, labels in terms[index:] for label in labels)}
        )
    x, labels = _keep(g, result, wanted)
    return transpose(g, x, [labels.index(label) for label in wanted])


OPERATORS: dict[str, Operator] = {"Einsum": _einsum}
